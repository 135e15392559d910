#pragma once

#include <string>

#include "base/status.h"
#include "runtime/session/session.h"
#include "runtime/session/tensor_file.h"

namespace troupe {

// The file of --save_average: that of --save, with each trained variable's moving average in its
// place.
class AverageFile {
 public:
  // The plan outlives it.
  explicit AverageFile(const proto::Plan& plan);
  AverageFile(const AverageFile&) = delete;
  AverageFile& operator=(const AverageFile&) = delete;

  absl::Status Open(const std::string& path, const Metadata& metadata);
  // Every rank calls it. It refuses an average that no update has gone into.
  absl::Status Write(Rank& rank, const Session& session, PlanId id);

 private:
  const proto::Plan& plan_;
  TensorFile::Tensors tensors_;
  const proto::StoredTensor* averaged_steps_ = nullptr;  // Of any one: a plan updates all or none.
  TensorFile file_;
};

}  // namespace troupe
