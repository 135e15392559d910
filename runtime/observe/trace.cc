#include "runtime/observe/trace.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "comm/host_collectives.h"
#include "job/plan.h"

namespace troupe {
namespace {

using Json = nlohmann::json;

// Bounds a long run's memory, and the file to what a viewer can open.
constexpr size_t kMostSpansOnAStream = 500'000;

Json Name(std::string_view what, int rank, int stream, const std::string& name) {
  return {{"ph", "M"}, {"name", what}, {"pid", rank}, {"tid", stream}, {"args", {{"name", name}}}};
}

Json Describe(const proto::Actor& actor, const Trace::Span& span) {
  Json event = {{"ph", "X"}, {"tid", actor.stream()}, {"args", {{"step", span.firing.step + 1}}}};
  Json& arguments = event["args"];
  if (actor.per_micro_batch()) arguments["micro_batch"] = span.firing.index;
  if (span.collective == nullptr) {
    arguments["role"] = absl::AsciiStrToLower(proto::Actor::Role_Name(actor.role()));
    event["cat"] = "actor";
    event["name"] = actor.name();
    return event;
  }
  const proto::Collective& collective = *span.collective;
  arguments["kind"] = KindName(collective);
  arguments["bytes"] = collective.bytes();
  arguments["cause"] = collective.cause();
  arguments["gradients"] =
      std::vector<std::string>(collective.gradients().begin(), collective.gradients().end());
  event["cat"] = "collective";
  event["name"] = KindName(collective);
  return event;
}

}  // namespace

void Trace::Record(Span span) {
  span.end = Clock::now();
  span.firing.step += first_step_;
  auto& spans = spans_[plan_.actor(span.firing.actor).stream()];
  if (spans.size() < kMostSpansOnAStream) spans.push_back(span);
}

absl::StatusOr<std::unique_ptr<Trace>> Trace::Open(const proto::Plan& plan,
                                                   const proto::RunOptions& options, Rank& rank,
                                                   int64_t first_step) {
  if (options.trace().empty()) return nullptr;
  absl::StatusOr<std::unique_ptr<AtomicFile>> file =
      rank.index() == 0 ? AtomicFile::Create(options.trace()) : nullptr;
  TROUPE_RETURN_IF_ERROR(AgreeOn(*rank.host, file.status()));
  return std::unique_ptr<Trace>(new Trace(plan, *rank.host, first_step, *std::move(file)));
}

absl::StatusOr<std::string> Trace::Finish(const absl::Status& run) {
  if (!run.ok()) return "";
  TROUPE_RETURN_IF_ERROR(AgreeOn(host_, Write()));
  const auto full = [](const auto& spans) { return spans.size() == kMostSpansOnAStream; };
  return file_ != nullptr && std::ranges::any_of(spans_, full)
             ? "the trace is full, and lacks the later steps"
             : "";
}

std::string Trace::Events() const {
  using Microseconds = std::chrono::duration<double, std::micro>;
  const int rank = plan_.rank();
  std::string text = Name("process_name", rank, 0, absl::StrCat("rank ", rank)).dump();
  const auto append = [&](const Json& event) {
    absl::StrAppend(&text, ",\n", event.dump(-1, ' ', false, Json::error_handler_t::replace));
  };
  for (int stream = 0; stream < spans_.size(); ++stream) {
    if (spans_[stream].empty()) continue;
    append(Name("thread_name", rank, stream,
                absl::AsciiStrToLower(proto::Actor::Stream_Name(stream))));
    for (const Span& span : spans_[stream]) {
      Json event = Describe(plan_.actor(span.firing.actor), span);
      event["pid"] = rank;
      event["ts"] = Microseconds(span.start - origin_).count();
      event["dur"] = Microseconds(span.end - span.start).count();
      append(event);
    }
  }
  return text;
}

absl::Status Trace::Write() const {
  AtomicFile* file = file_.get();
  TROUPE_ASSIGN_OR_RETURN(const std::vector<std::string> ranks, GatherStrings(host_, Events()));
  if (file == nullptr) return absl::OkStatus();
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    TROUPE_RETURN_IF_ERROR(file->Append(rank == 0 ? "{\"traceEvents\": [\n" : ",\n"));
    TROUPE_RETURN_IF_ERROR(file->Append(ranks[rank]));
  }
  TROUPE_RETURN_IF_ERROR(file->Append("\n]}\n"));
  return file->Commit();
}

}  // namespace troupe
