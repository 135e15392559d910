#include "runtime/drivers/generate.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <span>
#include <utility>

#include "comm/host_collectives.h"
#include "job/compile.h"
#include "job/lower/lower.h"
#include "job/plan/plan.h"
#include "runtime/drivers/preflight.h"
#include "runtime/session/session.h"

namespace troupe {
namespace {

// The decoder's tokens are a batch of one row. Where the layout splits the batch, some ranks hold
// none of it, but all must feed the same tokens to the next step.
absl::Status ReadWindow(const Session& session, PlanId decoder, Transport& host,
                        std::vector<int64_t>& window) {
  const proto::StoredTensor& tokens = session.plan(decoder).output(0);
  std::string mine(BytesOf(tokens.shard()), '\0');
  TROUPE_RETURN_IF_ERROR(
      AgreeOn(host, session.Read(decoder, tokens, std::as_writable_bytes(std::span(mine)))));
  TROUPE_ASSIGN_OR_RETURN(const std::vector<std::string> shards, AllGatherStrings(host, mine));
  const auto whole = std::ranges::find(shards, window.size() * sizeof(int64_t), &std::string::size);
  if (whole == shards.end()) return absl::InternalError("no rank holds all the drawn tokens");
  std::memcpy(window.data(), whole->data(), whole->size());
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<int64_t>> Generate(const JobFile& file, const proto::RunOptions& options,
                                              const Sampling& sampling,
                                              const std::vector<int64_t>& prompt, int64_t count,
                                              const Process& process, Transport& host) {
  TROUPE_ASSIGN_OR_RETURN(const std::unique_ptr<Rank> rank,
                          Rank::Open(host, process.cuda, options));
  const Target& target = rank->target;
  const absl::StatusOr<Graph> graph = CompileDecoder(file, host.size(), sampling, target);
  absl::StatusOr<proto::Plan> plan = graph.ok() ? Lower(*graph, file.job, target) : graph.status();
  TROUPE_RETURN_IF_ERROR(AgreeOn(host, plan.status()));
  TROUPE_RETURN_IF_ERROR(AgreeOn(host, plan->output(0).has_shard()
                                           ? absl::OkStatus()
                                           : Refusal("generating needs the model on every rank")));
  Session session({rank.get(), [&](const std::string& notice) { process.Notify(notice); }});
  TROUPE_ASSIGN_OR_RETURN(const PlanId decoder, session.AddPlan(*std::move(plan)));
  const auto weights = OpenWeights(options.load());
  TROUPE_RETURN_IF_ERROR(AgreeOn(host, weights.status()));
  TROUPE_RETURN_IF_ERROR(CheckSameWeights(host, weights->get()));
  TROUPE_RETURN_IF_ERROR(session.InitializeVariables(decoder, {file.job.seed(), weights->get()}));
  TROUPE_RETURN_IF_ERROR(session.Prepare(decoder));
  TROUPE_RETURN_IF_ERROR(session.ReportNotices());
  const proto::StoredTensor& result = session.plan(decoder).output(0);

  // One step fills the window from `given` tokens up to `length`.
  std::vector<int64_t> window(result.shape(1));
  int64_t given = 0;
  int64_t length = 0;
  const auto feed = [&](int input, int64_t /*step*/, Region& /*region*/, void* out) {
    auto* values = static_cast<int64_t*>(out);
    if (input == kTokens) {
      std::ranges::copy(window, values);
    } else {
      *values = input == kPromptLength ? given : length;
    }
    return absl::OkStatus();
  };

  const int64_t context = std::ssize(window) - 1;
  std::vector<int64_t> tokens = prompt;
  for (int64_t step = 0; tokens.size() - prompt.size() < count; ++step) {
    given = tokens.size() == prompt.size() ? std::min(std::ssize(tokens), context) : context / 2;
    length = given + std::min(context + 1 - given, count - std::ssize(tokens) + std::ssize(prompt));
    std::copy(tokens.end() - given, tokens.end(), window.begin());
    TROUPE_RETURN_IF_ERROR(session.Step(decoder, {step}, feed).status());
    TROUPE_RETURN_IF_ERROR(ReadWindow(session, decoder, host, window));
    tokens.insert(tokens.end(), window.begin() + given, window.begin() + length);
  }
  tokens.erase(tokens.begin(), tokens.begin() + std::ssize(prompt));
  return tokens;
}

}  // namespace troupe
