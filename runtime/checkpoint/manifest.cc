#include "runtime/checkpoint/manifest.h"

#include <map>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/shape.h"
#include "google/protobuf/util/message_differencer.h"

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

proto::Manifest ManifestOf(const proto::Job& job, const proto::Plan& plan, int ranks,
                           int64_t batches_per_epoch) {
  proto::Manifest manifest;
  manifest.set_format_version(kCheckpointFormat);
  manifest.set_ranks(ranks);
  Describe(plan.variable(), *manifest.mutable_variable());
  Describe(plan.optimizer_state(), *manifest.mutable_optimizer_state());
  manifest.mutable_data()->set_batches_per_epoch(batches_per_epoch);

  proto::Job& settings = *manifest.mutable_settings();
  settings.set_name(job.name());
  settings.set_seed(job.seed());
  *settings.mutable_train() = job.train();
  settings.mutable_train()->clear_loss();
  *settings.mutable_evaluation() = job.evaluation();
  *settings.mutable_input() = job.input();
  for (proto::Input& input : *settings.mutable_input()) {
    input.clear_placement();
    input.clear_sbp();
  }
  const google::protobuf::OneofDescriptor* kinds = proto::Op::descriptor()->FindOneofByName("kind");
  for (const proto::Op& op : job.op()) {
    if (op.has_identity()) continue;  // Those come and go with the layout.
    const auto* kind = op.GetReflection()->GetOneofFieldDescriptor(op, kinds);
    ++(*manifest.mutable_op_counts())[kind->name()];
  }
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

std::string DescribeChanges(const proto::Manifest& stored, const proto::Manifest& current) {
  std::string report;
  {
    google::protobuf::util::MessageDifferencer differencer;
    differencer.set_message_field_comparison(decltype(differencer)::EQUIVALENT);
    differencer.ReportDifferencesToString(&report);
    differencer.Compare(stored.settings(), current.settings());
  }
  std::vector<std::string> changes;
  for (std::string_view line : absl::StrSplit(report, '\n', absl::SkipEmpty())) {
    changes.emplace_back(absl::StripPrefix(line, "modified: "));
  }
  const auto counts = [](const proto::Manifest& manifest) {
    return std::map<std::string, int64_t>(manifest.op_counts().begin(), manifest.op_counts().end());
  };
  if (counts(stored) != counts(current)) changes.emplace_back("the ops differ");
  if (const auto& data = current.data();
      data.batches_per_epoch() != stored.data().batches_per_epoch()) {
    changes.push_back(absl::StrCat("batches in an epoch: ", stored.data().batches_per_epoch(),
                                   " -> ", data.batches_per_epoch(), ", so it goes on at batch ",
                                   data.batch() + 1, " of epoch ", data.epoch() + 1));
  }
  if (stored.ranks() != current.ranks()) {
    changes.push_back(absl::StrCat("ranks: ", stored.ranks(), " -> ", current.ranks()));
  }
  return absl::StrJoin(changes, "; ");
}

}  // namespace troupe
