#include "runtime/checkpoint/changes.h"

#include <xxhash.h>

#include <algorithm>
#include <map>
#include <unordered_map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/list_of.h"
#include "google/protobuf/util/message_differencer.h"

namespace troupe {
namespace {

// An identity op comes and goes with the layout, so its output stands for its input.
class Aliases {
 public:
  // Returns whether the op is an identity.
  bool Add(const proto::Op& op) {
    if (!op.has_identity()) return false;
    sources_[op.output(0)] = SourceOf(op.input(0));
    return true;
  }
  std::string SourceOf(const std::string& name) const {
    const auto found = sources_.find(name);
    return found == sources_.end() ? name : found->second;
  }

 private:
  std::unordered_map<std::string, std::string> sources_;
};

void RemoveLayout(proto::Op& op, const Aliases& aliases) {
  op.clear_placement();
  op.clear_sbp();
  op.clear_recompute();
  for (std::string& input : *op.mutable_input()) input = aliases.SourceOf(input);
  if (!op.has_while_loop()) return;
  proto::While& loop = *op.mutable_while_loop();
  for (proto::Block* block : {loop.mutable_condition(), loop.mutable_body()}) {
    for (proto::Op& inner : *block->mutable_op()) RemoveLayout(inner, aliases);
  }
}

uint64_t Hash(const std::string& bytes) { return XXH64(bytes.data(), bytes.size(), 0); }

std::string SettingsOf(const proto::Variable& variable) {
  std::vector<std::string> settings;
  if (variable.frozen()) settings.emplace_back("frozen");
  if (variable.has_lr_scale()) settings.push_back(absl::StrCat("lr_scale ", variable.lr_scale()));
  if (variable.has_weight_decay()) {
    settings.push_back(absl::StrCat("weight_decay ", variable.weight_decay()));
  }
  if (!variable.group().empty()) settings.push_back(absl::StrCat("group ", variable.group()));
  if (!variable.tied_to().empty()) settings.push_back(absl::StrCat("tied_to ", variable.tied_to()));
  return absl::StrJoin(settings, " and ");
}

using Changes = std::vector<std::string>;

void CompareSettings(const proto::Job& stored, const proto::Job& current, Changes& changes) {
  std::string report;
  {
    google::protobuf::util::MessageDifferencer differencer;
    differencer.set_message_field_comparison(decltype(differencer)::EQUIVALENT);
    differencer.ReportDifferencesToString(&report);
    differencer.Compare(stored, current);
  }
  for (const std::string_view line : absl::StrSplit(report, '\n', absl::SkipEmpty())) {
    changes.emplace_back(absl::StripPrefix(line, "modified: "));
  }
}

void CompareVariables(const proto::Manifest& stored, const proto::Manifest& current,
                      Changes& changes) {
  std::map<std::string, std::pair<std::string, std::string>> both;
  for (const auto& [name, settings] : stored.variable_settings()) both[name].first = settings;
  for (const auto& [name, settings] : current.variable_settings()) both[name].second = settings;
  const auto show = [](const std::string& text) { return text.empty() ? "the defaults" : text; };
  std::vector<std::string> changed;
  for (const auto& [name, pair] : both) {
    if (pair.first == pair.second) continue;
    changed.push_back(absl::StrCat("'", name, "': ", show(pair.first), " -> ", show(pair.second)));
  }
  if (!changed.empty()) changes.push_back(ListOf(changed));
}

void CompareOps(const proto::Manifest& stored, const proto::Manifest& current,
                const std::vector<std::string>& ops, Changes& changes) {
  if (stored.format_version() == 1) {
    using Counts = std::map<std::string, int64_t>;
    if (Counts(stored.op_counts().begin(), stored.op_counts().end()) !=
        Counts(current.op_counts().begin(), current.op_counts().end())) {
      changes.emplace_back("the ops differ");
    }
    return;
  }
  const auto& now = current.op_fingerprint();
  const auto first = std::ranges::mismatch(now, stored.op_fingerprint()).in1;
  if (first == now.end()) return;
  changes.push_back(absl::StrCat("the ops differ, first at ", ops[first - now.begin()]));
}

void CompareData(const proto::Manifest& stored, const proto::Manifest& current, Changes& changes) {
  const int inputs = std::min(stored.input_fingerprint_size(), current.input_fingerprint_size());
  for (int input = 0; input < inputs; ++input) {
    if (stored.input_fingerprint(input) == current.input_fingerprint(input)) continue;
    changes.push_back(
        absl::StrCat("the data of input '", current.settings().input(input).name(), "' differs"));
  }
  const proto::Manifest::DataPosition& data = current.data();
  if (data.batches_per_epoch() == stored.data().batches_per_epoch()) return;
  changes.push_back(absl::StrCat("batches in an epoch: ", stored.data().batches_per_epoch(), " -> ",
                                 data.batches_per_epoch(), ", so it goes on at batch ",
                                 data.batch() + 1, " of epoch ", data.epoch() + 1));
}

}  // namespace

void DescribeJob(const proto::Job& job, proto::Manifest& manifest) {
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
  for (const proto::Variable& variable : job.variable()) {
    const std::string text = SettingsOf(variable);
    if (!text.empty()) (*manifest.mutable_variable_settings())[variable.name()] = text;
  }
  const google::protobuf::OneofDescriptor* kinds = proto::Op::descriptor()->FindOneofByName("kind");
  Aliases aliases;
  for (proto::Op op : job.op()) {
    if (aliases.Add(op)) continue;
    const auto* kind = proto::Op::GetReflection()->GetOneofFieldDescriptor(op, kinds);
    ++(*manifest.mutable_op_counts())[kind->name()];
    RemoveLayout(op, aliases);
    manifest.add_op_fingerprint(Hash(op.SerializeAsString()));
  }
  manifest.add_op_fingerprint(Hash(aliases.SourceOf(job.train().loss())));
}

std::vector<std::string> FingerprintedOps(const proto::Job& job) {
  std::vector<std::string> names;
  for (const proto::Op& op : job.op()) {
    if (!op.has_identity()) names.push_back(absl::StrCat("'", op.output(0), "'"));
  }
  names.emplace_back("the loss");
  return names;
}

std::string DescribeChanges(const proto::Manifest& stored, const proto::Manifest& current,
                            const std::vector<std::string>& ops) {
  Changes changes;
  CompareSettings(stored.settings(), current.settings(), changes);
  if (stored.format_version() > 1) CompareVariables(stored, current, changes);
  CompareOps(stored, current, ops, changes);
  CompareData(stored, current, changes);
  if (stored.ranks() != current.ranks()) {
    changes.push_back(absl::StrCat("ranks: ", stored.ranks(), " -> ", current.ranks()));
  }
  return absl::StrJoin(changes, "; ");
}

}  // namespace troupe
