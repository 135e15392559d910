#include "runtime/drivers/preflight.h"

#include <xxhash.h>

#include <cmath>

#include "absl/strings/str_join.h"
#include "comm/host_collectives.h"
#include "job/kinds/indexing.h"

namespace troupe {
namespace {

namespace protobuf = google::protobuf;

std::optional<double> FindOverflow(const protobuf::Message& message) {
  const protobuf::Reflection& reflection = *message.GetReflection();
  std::vector<const protobuf::FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const protobuf::FieldDescriptor* field : fields) {
    const bool is_list = field->is_repeated();
    for (int index = 0; index < (is_list ? reflection.FieldSize(message, field) : 1); ++index) {
      if (field->cpp_type() == protobuf::FieldDescriptor::CPPTYPE_MESSAGE) {
        const std::optional<double> found =
            FindOverflow(is_list ? reflection.GetRepeatedMessage(message, field, index)
                                 : reflection.GetMessage(message, field));
        if (found) return found;
      } else if (field->cpp_type() == protobuf::FieldDescriptor::CPPTYPE_DOUBLE) {
        const double value = is_list ? reflection.GetRepeatedDouble(message, field, index)
                                     : reflection.GetDouble(message, field);
        if (std::isfinite(value) && std::isinf(static_cast<float>(value))) return value;
      }
    }
  }
  return std::nullopt;
}

// With `shows_values`, the refusal ends with the two that differ.
absl::Status CheckSame(Transport& host, std::string_view what, const std::string& mine,
                       bool shows_values = false) {
  TROUPE_ASSIGN_OR_RETURN(
      const std::vector<std::string> all,
      AllGatherStrings(host,
                       shows_values ? mine : absl::StrCat(XXH64(mine.data(), mine.size(), 0))));
  for (int rank = 1; rank < all.size(); ++rank) {
    if (all[rank] == all[0]) continue;
    return Refusal("ranks 0 and ", rank, " have different ", what,
                   shows_values ? absl::StrCat(": ", all[0], " and ", all[rank]) : "");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<int64_t> StepsToRun(const JobFile& file, const proto::RunOptions& options) {
  const proto::Job& job = file.job;
  if (!options.has_steps() && job.has_train() && job.train().steps() == 0) {
    return Refusal(file.name, ": train: needs steps, or the run needs --steps");
  }
  const int64_t steps = options.has_steps() ? options.steps()
                        : job.has_train()   ? job.train().steps()
                                            : 1;
  if (steps < 0) return Refusal("--steps must be 0 or more, not ", steps);
  if (options.checkpoint_every() < 0 || options.checkpoint_keep() < 0 ||
      options.most_skipped_steps() < 0) {
    return Refusal(
        "--checkpoint_every, --checkpoint_keep and --most_skipped_steps must be 0 or more");
  }
  if (options.checkpoint_dir().empty() && options.checkpoint_every() > 0) {
    return Refusal("--checkpoint_every needs --checkpoint_dir");
  }
  if (!options.outputs().empty() && (job.output().empty() || steps == 0)) {
    return Refusal("--outputs has nothing to write: ",
                   steps == 0 ? "no step runs" : "the job names no `output`");
  }
  return steps;
}

std::string OverflowNotice(const proto::Job& job) {
  const auto notice = [](std::string_view kind, const std::string& name, double value) {
    return absl::StrCat("warning: ", kind, " '", name, "' has the number ", value,
                        ", which is infinite in float32");
  };
  for (const proto::Variable& variable : job.variable()) {
    if (const auto value = FindOverflow(variable))
      return notice("variable", variable.name(), *value);
  }
  for (const proto::Op& op : job.op()) {
    if (const auto value = FindOverflow(op)) return notice("op", op.output(0), *value);
  }
  return "";
}

absl::StatusOr<std::unique_ptr<SafetensorsReader>> OpenWeights(const std::string& load) {
  if (load.empty()) return nullptr;
  return SafetensorsReader::OpenModel(load);
}

std::vector<std::optional<Lookup>> FindLookups(const Graph& graph, const proto::Job& job) {
  std::vector<std::optional<Lookup>> lookups(job.input_size());
  for (const Node& node : graph.nodes) {
    if (!node.Is(ops::kEmbedding)) continue;
    const Value& table = graph.values[node.inputs[0]];
    for (int input = 0; input < job.input_size(); ++input) {
      std::optional<Lookup>& smallest = lookups[input];
      if (graph.values[node.inputs[1]].name != job.input(input).name()) continue;
      if (smallest && smallest->shape[0] <= table.type.shape[0]) continue;
      smallest = Lookup{graph.origins[node.origin].description, table.name, table.type.shape};
    }
  }
  return lookups;
}

absl::Status CheckVocabularies(const std::vector<std::optional<Lookup>>& lookups,
                               const Dataset& dataset) {
  for (int input = 0; input < std::ssize(lookups); ++input) {
    const int64_t characters = dataset.vocabulary(input).value_or(0);
    const std::optional<Lookup>& lookup = lookups[input];
    if (!lookup || lookup->shape[0] >= characters) continue;
    return Refusal(lookup->op, ": the text has ", characters, " distinct characters, but '",
                   lookup->table, "' has shape ", ToString(lookup->shape), "; give it ", characters,
                   " rows");
  }
  return absl::OkStatus();
}

absl::Status CheckSameJob(Transport& host, const proto::Job& job,
                          const proto::RunOptions& options) {
  // Hosts may differ in cores, and in where they keep the data.
  proto::RunOptions shared = options;
  shared.clear_threads();
  shared.clear_data_dir();
  TROUPE_RETURN_IF_ERROR(CheckSame(host, "jobs or layouts", job.SerializeAsString()));
  return CheckSame(host, "flags", shared.SerializeAsString());
}

absl::Status CheckSameData(Transport& host, const proto::Job& job, const Dataset& dataset) {
  if (host.size() == 1) return absl::OkStatus();
  const absl::StatusOr<std::vector<uint64_t>> fingerprints = dataset.Fingerprints();
  TROUPE_RETURN_IF_ERROR(AgreeOn(host, fingerprints.status()));
  for (int input = 0; input < job.input_size(); ++input) {
    const std::string which = absl::StrCat(" for input '", job.input(input).name(), "'");
    const std::string rows = absl::StrCat(
        dataset.training_rows(input), " rows",
        job.has_evaluation() ? absl::StrCat(" (", dataset.held_out_rows(), " held out)") : "");
    TROUPE_RETURN_IF_ERROR(CheckSame(host, "amounts of data" + which, rows, true));
    TROUPE_RETURN_IF_ERROR(CheckSame(host, "data" + which, absl::StrCat((*fingerprints)[input])));
  }
  // A character that the fingerprints have not sampled would still change the others' ids.
  return CheckSame(host, "characters in their text",
                   absl::StrJoin(dataset.numbering().characters, ""));
}

absl::Status CheckSameWeights(Transport& host, const SafetensorsReader* weights) {
  if (host.size() == 1) return absl::OkStatus();
  const absl::StatusOr<uint64_t> fingerprint = weights != nullptr ? weights->Fingerprint() : 0;
  TROUPE_RETURN_IF_ERROR(AgreeOn(host, fingerprint.status()));
  const Metadata metadata = weights != nullptr ? weights->metadata() : Metadata();
  return CheckSame(
      host, "weights in the file that --load names",
      absl::StrCat(*fingerprint, absl::StrJoin(metadata, "", absl::PairFormatter(""))));
}

}  // namespace troupe
