#include "runtime/checkpoint/manifest.h"

#include <map>

#include "base/shape.h"

namespace troupe {
namespace {

using google::protobuf::RepeatedPtrField;
using Tensors = RepeatedPtrField<proto::Manifest::Tensor>;

void Describe(const RepeatedPtrField<proto::StoredTensor>& planned, Tensors& tensors) {
  for (const proto::StoredTensor& source : planned) {
    proto::Manifest::Tensor& tensor = *tensors.Add();
    *tensor.mutable_name() = source.name();
    tensor.set_dtype(source.dtype());
    *tensor.mutable_shape() = source.shape();
  }
}

std::map<std::string, std::string> TypesOf(const Tensors& tensors) {
  std::map<std::string, std::string> types;
  for (const proto::Manifest::Tensor& tensor : tensors) {
    types[tensor.name(0)] =
        absl::StrCat(proto::DType_Name(tensor.dtype()), " ", ToString(tensor.shape()));
  }
  return types;
}

// The first, or nothing.
std::string Difference(const Tensors& stored, const Tensors& current) {
  std::map<std::string, std::string> there = TypesOf(stored);
  for (const auto& [name, type] : TypesOf(current)) {
    const auto found = there.extract(name);
    if (found.empty()) return absl::StrCat("it lacks '", name, "'");
    if (found.mapped() != type) {
      return absl::StrCat("'", name, "' is ", found.mapped(), " there, but ", type, " in the job");
    }
  }
  return there.empty() ? "" : absl::StrCat("the job lacks '", there.begin()->first, "'");
}

}  // namespace

proto::Manifest ManifestOf(const proto::Plan& plan, int ranks, int64_t batches_per_epoch) {
  proto::Manifest manifest;
  manifest.set_format_version(kCheckpointFormat);
  manifest.set_ranks(ranks);
  Describe(plan.variable(), *manifest.mutable_variable());
  Describe(plan.optimizer_state(), *manifest.mutable_optimizer_state());
  manifest.mutable_data()->set_batches_per_epoch(batches_per_epoch);
  return manifest;
}

void SetStep(proto::Manifest& manifest, int64_t step) {
  manifest.set_step(step);
  proto::Manifest::DataPosition& data = *manifest.mutable_data();
  data.set_epoch(step / data.batches_per_epoch());
  data.set_batch(step % data.batches_per_epoch());
}

absl::Status CheckSameModel(const proto::Manifest& stored, const proto::Manifest& current) {
  if (const std::string what = Difference(stored.variable(), current.variable()); !what.empty()) {
    return Refusal("belongs to another model: ", what, ". Give this job a folder of its own");
  }
  const std::string what = Difference(stored.optimizer_state(), current.optimizer_state());
  if (what.empty()) return absl::OkStatus();
  return Refusal("was trained with another optimiser, or other frozen variables: ", what,
                 ". To start from its weights, use 'troupe export' and --load");
}

}  // namespace troupe
