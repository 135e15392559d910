// The sizes that a job's inputs name, and the formulas of them that its ops hold.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "base/shape.h"
#include "base/status.h"
#include "job/job.pb.h"

namespace troupe {

class NamedSizes {
 public:
  // `shape` is the input's in this plan.
  absl::Status Add(const proto::Input& input, const Shape& shape);

  absl::StatusOr<int64_t> Evaluate(std::string_view formula) const;
  absl::Status Check(std::string_view condition) const;
  // The op with each of its formulas' values in the field that the formula names.
  absl::StatusOr<proto::Op> Resolve(proto::Op op) const;

 private:
  std::map<std::string, int64_t, std::less<>> sizes_;
};

}  // namespace troupe
