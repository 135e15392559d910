#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

namespace troupe {

// What a rank can say about itself when its run stalls or fails. Callable from any thread.
class Diagnostics {
 public:
  // Returns some lines, or nothing. It runs while the rank's other threads are stuck, or are not.
  using Source = std::function<std::string()>;
  using Registration = std::shared_ptr<void>;

  // The source is asked for as long as the result lives.
  [[nodiscard]] Registration Add(Source source) {
    const std::scoped_lock lock(mutex_);
    const auto place = sources_.insert(sources_.end(), std::move(source));
    return {nullptr, [this, place](void* /*nothing*/) {
              const std::scoped_lock inner(mutex_);
              sources_.erase(place);
            }};
  }

  std::string Collect() {
    const std::scoped_lock lock(mutex_);
    std::string text;
    for (const Source& source : sources_) {
      const std::string lines = source();
      text += text.empty() || lines.empty() ? lines : "\n" + lines;
    }
    return text;
  }

 private:
  std::mutex mutex_;
  std::list<Source> sources_;
};

}  // namespace troupe
