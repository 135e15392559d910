#pragma once

#include <cstddef>
#include <map>

#include "absl/functional/function_ref.h"
#include "base/status.h"

namespace troupe::cuda {

// A library's plans by geometry. Building one can take a second, and a model's layers repeat the
// same few. Failures are kept too, as they cost as much. Copies of a Plan share what it owns.
template <typename Key, typename Plan>
class PlanCache {
 public:
  absl::StatusOr<Plan> Get(const Key& key, absl::FunctionRef<absl::StatusOr<Plan>()> build) {
    if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
    // Eager code whose shapes never repeat must not fill the memory.
    constexpr size_t kMostPlans = 4096;
    if (plans_.size() == kMostPlans) plans_.clear();
    return plans_.emplace(key, build()).first->second;
  }

 private:
  std::map<Key, absl::StatusOr<Plan>> plans_;
};

}  // namespace troupe::cuda
