#include "runtime/cuda/fallbacks.h"

#include <cstdlib>
#include <utility>

namespace troupe::cuda {
namespace {

bool AreForbidden() {
  const char* setting = std::getenv("TROUPE_FORBID_FALLBACKS");
  return setting != nullptr && std::string_view(setting) == "1";
}

}  // namespace

Fallbacks::Fallbacks() : forbidden_(AreForbidden()) {}

absl::Status Fallbacks::Note(std::string_view what) {
  if (forbidden_) return Refusal(what, ", and TROUPE_FORBID_FALLBACKS is set");
  const std::scoped_lock lock(mutex_);
  if (!noted_.contains(what)) unreported_.push_back(*noted_.emplace(what).first);
  return absl::OkStatus();
}

std::vector<std::string> Fallbacks::Take() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(unreported_, {});
}

}  // namespace troupe::cuda
