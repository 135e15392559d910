#pragma once

#include <functional>
#include <memory>
#include <string>

namespace troupe {

// What a transport also is, when a control plane watches the rank that uses it.
class Watched {
 public:
  virtual ~Watched() = default;

  // For as long as the result lives, the rank counts as working, and stall reports hold the lines
  // of `describe`, which is called from another thread.
  [[nodiscard]] virtual std::shared_ptr<void> Attach(std::function<std::string()> describe) = 0;
};

}  // namespace troupe
