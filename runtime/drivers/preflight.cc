#include "runtime/drivers/preflight.h"

#include <xxhash.h>

#include <array>
#include <string>
#include <utility>
#include <vector>

#include "comm/host_collectives.h"
#include "job/kinds/indexing.h"

namespace troupe {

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

absl::Status CheckVocabularies(const Graph& graph, const proto::Job& job, const Dataset& dataset) {
  for (int input = 0; input < job.input_size(); ++input) {
    const int64_t characters = dataset.vocabulary(input).value_or(0);
    for (const Node& node : graph.nodes) {
      if (!node.Is(ops::kEmbedding) || graph.values[node.inputs[1]].name != job.input(input).name())
        continue;
      const Value& table = graph.values[node.inputs[0]];
      if (table.type.shape[0] >= characters) continue;
      return Refusal(graph.origins[node.origin].description, ": the text has ", characters,
                     " distinct characters, but '", table.name, "' has shape ",
                     ToString(table.type.shape), "; give it ", characters, " rows");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckRanksAgree(Transport& host, const proto::Job& job,
                             const proto::RunOptions& options, const Dataset& dataset) {
  // Hosts may differ in cores, and in where they keep the data.
  proto::RunOptions shared = options;
  shared.clear_threads();
  shared.clear_data_dir();
  const std::array<std::pair<std::string_view, std::string>, 3> facts = {{
      {"jobs or layouts", job.SerializeAsString()},
      {"flags", shared.SerializeAsString()},
      {"amounts of data", absl::StrCat(dataset.batches(), " ", dataset.held_out_rows())},
  }};
  for (const auto& [what, value] : facts) {
    TROUPE_ASSIGN_OR_RETURN(
        const std::vector<std::string> hashes,
        AllGatherStrings(host, absl::StrCat(XXH64(value.data(), value.size(), 0))));
    for (int rank = 1; rank < hashes.size(); ++rank) {
      if (hashes[rank] != hashes[0]) return Refusal("ranks 0 and ", rank, " have different ", what);
    }
  }
  return absl::OkStatus();
}

}  // namespace troupe
