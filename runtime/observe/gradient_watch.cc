#include "runtime/observe/gradient_watch.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "job/passes/results.h"

namespace troupe {

std::vector<GradientWatch::Gradient> GradientWatch::GradientsOf(const proto::Plan& plan) {
  std::vector<Gradient> gradients;
  std::map<std::string, size_t> metrics;
  for (const std::string& name : plan.metric()) metrics.emplace(name, metrics.size());
  for (const proto::StoredTensor& variable : plan.variable()) {
    const auto found = metrics.find(absl::StrCat(kSquaredNormOf, variable.name(0)));
    if (found != metrics.end()) gradients.push_back({variable.name(0), found->second});
  }
  return gradients;
}

GradientWatch::Verdict GradientWatch::Observe(int64_t step, std::span<const Gradient> gradients,
                                              std::span<const float> metrics) {
  double total = 0;
  for (const Gradient& gradient : gradients) total += metrics[gradient.metric];
  Verdict verdict{std::sqrt(total)};
  // The device has the total as a float.
  if (std::isfinite(static_cast<float>(total))) {
    skipped_ = 0;
    return verdict;
  }
  const auto is_bad = [&](const Gradient& each) { return !std::isfinite(metrics[each.metric]); };
  std::string cause = "the gradients' norm is too large for float32";
  if (const auto first = std::ranges::find_if(gradients, is_bad); first != gradients.end()) {
    const int64_t others = std::ranges::count_if(gradients, is_bad) - 1;
    cause = absl::StrCat("the gradient of '", first->variable, "' is ",
                         std::isnan(metrics[first->metric]) ? "NaN" : "infinite",
                         others > 0 ? absl::StrCat(", and ", others, " more are not finite") : "");
  }
  verdict.notice = absl::StrCat("step ", step, ": skipped the update, because ", cause);
  if (skipped_ == 0) first_cause_ = absl::StrCat("in step ", step, " ", cause);
  ++skipped_;
  if (limit_.steps > 0 && skipped_ >= limit_.steps) {
    verdict.status = absl::OutOfRangeError(
        absl::StrCat("skipped ", skipped_, " updates in a row (", limit_.setting,
                     "): ", first_cause_, ". Check the data, or lower the learning rate"));
  }
  return verdict;
}

}  // namespace troupe
