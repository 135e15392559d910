#pragma once

#include <functional>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace troupe::cuda {

// The slow paths that one device's kernels have taken. Any thread may use it.
class Fallbacks {
 public:
  // Reads TROUPE_FORBID_FALLBACKS.
  Fallbacks();

  // `what` is a sentence that names the slow path and its reason. It should leave out sizes that
  // differ between layers or ranks, since each distinct sentence is reported. Fails if fallbacks
  // are forbidden.
  absl::Status Note(std::string_view what);
  // Those that are new since the last call.
  std::vector<std::string> Take();

 private:
  const bool forbidden_;
  std::mutex mutex_;
  std::set<std::string, std::less<>> noted_;
  std::vector<std::string> unreported_;
};

}  // namespace troupe::cuda
