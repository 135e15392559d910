#pragma once

#include <memory>
#include <string>

#include "base/status.h"
#include "job/plan/plan.pb.h"
#include "runtime/data/safetensors.h"
#include "runtime/execute/rank.h"
#include "runtime/execute/state_view.h"

namespace troupe {

// A safetensors file of whole tensors, which rank 0 writes from every rank's shards. It is opened
// before the run, so that a bad path costs no training.
class TensorFile {
 public:
  using Tensors = google::protobuf::RepeatedPtrField<proto::StoredTensor>;

  // `tensors` are among the plan's state, and outlive the file.
  static absl::StatusOr<TensorFile> Open(const std::string& path, const proto::Plan& plan,
                                         const Tensors& tensors, const Metadata& metadata = {});

  // Every rank calls it, with its streams idle. Rank 0 holds one shard at a time.
  absl::Status Write(Rank& rank, const StateView& state);

 private:
  const Tensors* tensors_ = nullptr;
  std::unique_ptr<SafetensorsWriter> writer_;  // On rank 0.
};

}  // namespace troupe
