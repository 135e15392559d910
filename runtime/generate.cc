#include "runtime/generate.h"

#include <algorithm>
#include <memory>

#include "comm/host_collectives.h"
#include "job/compile.h"
#include "job/lower/lower.h"
#include "runtime/executor.h"
#include "runtime/first_values.h"

namespace troupe {

absl::StatusOr<std::vector<int64_t>> Generate(const JobFile& file, const proto::RunOptions& options,
                                              const Sampling& sampling,
                                              const std::vector<int64_t>& prompt, int64_t count,
                                              const Process& process, Transport& host) {
  TROUPE_ASSIGN_OR_RETURN(const std::unique_ptr<Rank> rank,
                          Rank::Open(host, process.cuda, options));
  const Target& target = rank->target;
  const absl::StatusOr<Graph> graph = CompileDecoder(file, host.size(), sampling, target);
  const absl::StatusOr<proto::Plan> plan =
      graph.ok() ? Lower(*graph, file.job, target) : graph.status();
  TROUPE_RETURN_IF_ERROR(AgreeOn(host, plan.status()));
  const proto::StoredTensor& result = plan->output(0);
  TROUPE_RETURN_IF_ERROR(AgreeOn(host, result.has_shard()
                                           ? absl::OkStatus()
                                           : Refusal("generating needs the model on every rank")));
  TROUPE_ASSIGN_OR_RETURN(const Arena arena, Arena::Allocate(*rank, {&*plan, 1}));
  Stream& stream = *rank->streams[proto::Actor::COMPUTE];
  const absl::StatusOr<std::string> notice =
      SetFirstValues(*plan, file.job.seed(), options.load(), arena, stream);
  TROUPE_RETURN_IF_ERROR(AgreeOn(host, notice.status()));
  if (host.rank() == 0) process.Notify(*notice);

  // One step fills the window from `given` tokens up to `length`.
  std::vector<int64_t> window(result.shape(1));
  int64_t given = 0;
  int64_t length = 0;
  const auto read = [&](int input, int64_t /*step*/, Region& /*region*/, void* out) {
    auto* values = static_cast<int64_t*>(out);
    if (input == kTokens) {
      std::ranges::copy(window, values);
    } else {
      *values = input == kPromptLength ? given : length;
    }
    return absl::OkStatus();
  };
  TROUPE_ASSIGN_OR_RETURN(const std::unique_ptr<Executor> executor,
                          Executor::Create({&*plan, rank.get(), &arena, read}));
  TROUPE_RETURN_IF_ERROR(process.PassOnNotices(*rank));

  const int64_t context = std::ssize(window) - 1;
  std::vector<int64_t> tokens = prompt;
  while (tokens.size() - prompt.size() < count) {
    given = tokens.size() == prompt.size() ? std::min(std::ssize(tokens), context) : context / 2;
    length = given + std::min(context + 1 - given, count - std::ssize(tokens) + std::ssize(prompt));
    std::copy(tokens.end() - given, tokens.end(), window.begin());
    TROUPE_RETURN_IF_ERROR(executor->Run(1, [](int64_t /*step*/) {}));
    absl::Status status = stream.Copy(window.data(), arena.AddressOf(*plan, result.shard()),
                                      length * SizeOf(DType::kI64));
    status.Update(stream.Synchronize());
    TROUPE_RETURN_IF_ERROR(AgreeOn(host, status));
    tokens.insert(tokens.end(), window.begin() + given, window.begin() + length);
  }
  tokens.erase(tokens.begin(), tokens.begin() + std::ssize(prompt));
  return tokens;
}

}  // namespace troupe
