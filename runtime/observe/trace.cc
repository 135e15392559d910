#include "runtime/observe/trace.h"

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <limits>
#include <map>
#include <mutex>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "comm/host_collectives.h"
#include "inspect/links.h"
#include "inspect/rank_arrows.h"
#include "inspect/trace_file.h"
#include "runtime/data/atomic_file.h"
#include "runtime/observe/clock.h"
#include "runtime/observe/describe_rank.h"
#include "runtime/observe/span_log.h"

namespace troupe {
namespace {

// A trace takes as many steps as fit in this many spans on a rank, which a viewer can still open.
constexpr int64_t kSpanBudget = 200'000;
constexpr int64_t kFewestSteps = 3;
// No plan says how often a loop goes round, so a stream has a limit too.
constexpr size_t kMostSpansOnAStream = 500'000;

int64_t SpansInAStep(const inspect::RankTimeline& rank, bool times_ops) {
  // A firing's event lists its ops, and this many names are as long as an event.
  constexpr int64_t kNamesInASpan = 16;
  int64_t spans = 0;
  for (const inspect::Actor& actor : rank.actors) {
    const int64_t ops = std::ssize(actor.ops);
    const int64_t timed =
        times_ops ? ops : std::ranges::count_if(actor.ops, &inspect::Op::is_collective);
    spans += rank.FiringsInAStep(actor) * (1 + timed + ops / kNamesInASpan);
  }
  return spans;
}

// Ranks that hold parts of the same variables are a pipeline stage.
int64_t StageKey(const proto::Plan& plan) {
  std::string held;
  for (const proto::StoredTensor& variable : plan.variable())
    held += variable.has_shard() ? 'x' : ' ';
  return static_cast<int64_t>(std::hash<std::string>()(held));
}

absl::StatusOr<std::vector<int64_t>> AllGatherNumber(Transport& host, int64_t mine) {
  TROUPE_ASSIGN_OR_RETURN(const auto words, AllGatherStrings(host, absl::StrCat(mine)));
  std::vector<int64_t> numbers;
  numbers.reserve(words.size());
  for (const std::string& word : words) numbers.push_back(std::stoll(word));
  return numbers;
}

absl::Status WriteEvents(std::span<const std::string> parts, AtomicFile& file) {
  for (size_t part = 0; part < parts.size(); ++part) {
    TROUPE_RETURN_IF_ERROR(
        file.Append(part == 0 ? inspect::kTraceHeader : inspect::kTraceSeparator));
    TROUPE_RETURN_IF_ERROR(file.Append(parts[part]));
  }
  TROUPE_RETURN_IF_ERROR(file.Append(inspect::kTraceFooter));
  return file.Commit();
}

}  // namespace

absl::StatusOr<TraceWindow> TraceWindowOf(const proto::RunOptions& options) {
  const std::string& text = options.trace_steps();
  if (options.trace().empty()) {
    if (text.empty() && !options.trace_ops()) return TraceWindow{.last = 0};
    return Refusal(text.empty() ? "--trace_ops" : "--trace_steps", " needs --trace=FILE");
  }
  const std::vector<std::string_view> ends = absl::StrSplit(text, ':');
  TraceWindow window;
  const auto read = [](std::string_view word, int64_t& end) {
    return word.empty() || absl::SimpleAtoi(word, &end);
  };
  if (ends.size() <= 2 && read(ends.front(), window.first) && read(ends.back(), window.last) &&
      1 <= window.first && window.first <= window.last) {
    return window;
  }
  return Refusal("--trace_steps takes A:B, the first and last step from 1, not '", text, "'");
}

class Trace::Recorder {
 public:
  Recorder(const proto::Plan& plan, const proto::RunOptions& options, Rank& rank,
           int64_t first_step)
      : host_(*rank.host),
        first_step_(first_step),
        traces_(!options.trace().empty()),
        times_ops_(options.trace_ops()),
        described_(DescribeRank(plan, rank)),
        crash_folder_(options.crash_dir()) {
    for (Stream* stream : StreamsFor(plan, rank))
      logs_.push_back(std::make_unique<SpanLog>(*stream));
  }

  absl::Status Start(const proto::Plan& plan, const proto::RunOptions& options, Rank& rank) {
    TROUPE_RETURN_IF_ERROR(AgreeOn(host_, Prepare(options)));
    TROUPE_RETURN_IF_ERROR(MeetOtherRanks(plan));
    TROUPE_ASSIGN_OR_RETURN(first_reading_, ReadClocks(host_));
    diagnostics_ = rank.diagnostics.Add([this] { return WriteLastFirings(absl::OkStatus()); });
    return absl::OkStatus();
  }

  void Begin(const Firing& firing, int op) {
    const inspect::Actor& actor = described_.actors[firing.actor];
    const std::string& name = op == SpanLog::kWholeFiring ? actor.name : actor.ops[op].name;
    logs_[actor.stream]->Begin(firing, op, Traces(firing), name.c_str());
  }
  void End(int actor) { logs_[described_.actors[actor].stream]->End(); }
  bool TimesOps(const Firing& firing) const { return times_ops_ && Traces(firing); }
  void DiscardFrom(int64_t step) {
    for (const auto& log : logs_) log->DiscardFrom(step);
  }

  void NoteWaitForBatch(int64_t step, std::chrono::nanoseconds wait) {
    if (step < window_.last) waits_[step + 1] = wait;
  }

  std::string WriteLastFirings(const absl::Status& cause) {
    const std::scoped_lock lock(last_firings_mutex_);
    // The first cause counts, unless the run got over it.
    const int64_t step = LatestStep();
    if (std::exchange(last_firings_step_, step) == step) return last_firings_line_;
    const absl::Status status = WriteRing(cause);
    last_firings_line_ =
        status.ok()
            ? absl::StrCat("see the last firings with: troupe trace ", crash_folder_.string())
            : absl::StrCat("the last firings are lost: ", status.message());
    return last_firings_line_;
  }

  absl::StatusOr<std::string> Finish(const absl::Status& run) {
    const bool leads = host_.rank() == 0;
    if (!run.ok()) {
      const std::string line = WriteLastFirings(run);
      return leads ? line : "";
    }
    if (!traces_) return "";
    TROUPE_ASSIGN_OR_RETURN(const ClockReading last_reading, ReadClocks(host_));
    inspect::RankTimeline timeline = described_;
    TROUPE_RETURN_IF_ERROR(AgreeOn(host_, TakeTrace(last_reading, timeline)));
    const bool full = std::ranges::any_of(logs_, [](const auto& log) { return log->overflowed(); });
    TROUPE_ASSIGN_OR_RETURN(const auto overflows, AllGatherNumber(host_, full ? 1 : 0));
    TROUPE_ASSIGN_OR_RETURN(auto events, GatherStrings(host_, FormatEvents(timeline)));
    TROUPE_ASSIGN_OR_RETURN(const auto arrivals, GatherStrings(host_, EncodeArrivals(timeline)));
    events.push_back(inspect::FormatArrowsBetweenRanks(arrivals));
    std::erase(events, "");
    TROUPE_RETURN_IF_ERROR(AgreeOn(host_, leads ? WriteEvents(events, *file_) : absl::OkStatus()));
    if (!leads) return "";
    if (std::ranges::max(overflows) > 0) return "the trace is full, and lacks the later steps";
    if (timeline.firings.empty()) return "the trace is empty: none of its steps ran";
    if (window_.last == asked_.last || LatestStep() <= window_.last) return "";
    return absl::StrCat("the trace is full after step ", window_.last,
                        "; --trace_steps=A:B picks other steps");
  }

 private:
  static int64_t StepOf(const Firing& firing) { return firing.step + 1; }
  bool Traces(const Firing& firing) const {
    return window_.first <= StepOf(firing) && StepOf(firing) <= window_.last;
  }
  int64_t LatestStep() const {
    const auto spans = logs_[inspect::kCompute]->LastSpans();
    return spans.empty() ? first_step_ : StepOf(spans.back().firing);
  }

  absl::Status Prepare(const proto::RunOptions& options) {
    TROUPE_ASSIGN_OR_RETURN(asked_, TraceWindowOf(options));
    std::error_code error;
    if (!crash_folder_.empty()) std::filesystem::create_directories(crash_folder_, error);
    if (error) return Refusal("--crash_dir: ", crash_folder_.string(), ": ", error.message());
    if (!traces_) return absl::OkStatus();
    if (host_.rank() == 0) {
      TROUPE_ASSIGN_OR_RETURN(file_, AtomicFile::Create(options.trace()));
    }
    for (const auto& log : logs_) TROUPE_RETURN_IF_ERROR(log->PrepareTrace(kMostSpansOnAStream));
    return absl::OkStatus();
  }

  absl::Status MeetOtherRanks(const proto::Plan& plan) {
    const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
    TROUPE_ASSIGN_OR_RETURN(const auto starts, AllGatherNumber(host_, now.count()));
    described_.run = starts[0];
    if (crash_folder_.empty()) {
      std::error_code ignored;
      crash_folder_ = std::filesystem::temp_directory_path(ignored) /
                      absl::StrCat("troupe-crash-", described_.run);
    }

    TROUPE_ASSIGN_OR_RETURN(const auto keys, AllGatherNumber(host_, StageKey(plan)));
    const std::set<int64_t> earlier(keys.begin(), std::ranges::find(keys, keys[host_.rank()]));
    described_.stage = static_cast<int>(earlier.size());

    TROUPE_ASSIGN_OR_RETURN(const auto spans,
                            AllGatherNumber(host_, SpansInAStep(described_, times_ops_)));
    const int64_t steps = std::max(kFewestSteps, kSpanBudget / (std::ranges::max(spans) + 1));
    window_ = {std::max(asked_.first, first_step_ + 1), asked_.last};
    if (window_.last - window_.first >= steps) window_.last = window_.first + steps - 1;
    return absl::OkStatus();
  }

  void AddSpans(std::span<const SpanLog::Span> spans, const ClockReading& last_reading,
                inspect::RankTimeline& timeline) const {
    const auto time = [&](int64_t own) {
      const int64_t reference = ReferenceTime(own, first_reading_, last_reading);
      return static_cast<double>(reference - first_reading_.reference) / 1000;
    };
    for (const SpanLog::Span& span : spans) {
      const bool whole = span.op == SpanLog::kWholeFiring;
      (whole ? timeline.firings : timeline.ops)
          .push_back({span.firing.actor, whole ? inspect::kNone : span.op, StepOf(span.firing),
                      span.firing.index, time(span.start), time(span.end), span.unfinished});
    }
    inspect::SortSpans(timeline);
    timeline.clock_error =
        static_cast<double>(std::max(first_reading_.error, last_reading.error)) / 1000;
  }

  absl::Status TakeTrace(const ClockReading& last_reading, inspect::RankTimeline& timeline) {
    for (const auto& log : logs_) {
      TROUPE_ASSIGN_OR_RETURN(const std::vector<SpanLog::Span> spans, log->TakeTrace());
      AddSpans(spans, last_reading, timeline);
    }
    for (inspect::Span& firing : timeline.firings) {
      if (timeline.ActorOf(firing).stream != proto::Actor::LOADER) continue;
      if (const auto wait = waits_.extract(firing.step)) firing.start -= wait.mapped().count();
    }
    inspect::SortSpans(timeline);
    return absl::OkStatus();
  }

  absl::Status WriteRing(const absl::Status& cause) const {
    std::vector<SpanLog::Span> spans;
    // A quiet stream's ring reaches further back than the others', and would mislead there.
    int64_t horizon = std::numeric_limits<int64_t>::min();
    for (const auto& log : logs_) {
      const std::vector<SpanLog::Span> last = log->LastSpans();
      if (last.size() >= SpanLog::kRingSpans) horizon = std::max(horizon, last.front().end);
      spans.insert(spans.end(), last.begin(), last.end());
    }
    std::erase_if(spans, [&](const SpanLog::Span& span) { return span.end < horizon; });
    inspect::RankTimeline timeline = described_;
    timeline.failed = true;
    timeline.queued = logs_[inspect::kCompute]->is_on_device();
    // A rank that was only aborted does not know why.
    if (!absl::IsAborted(cause)) timeline.failure = cause.message();
    AddSpans(spans, first_reading_, timeline);

    std::error_code ignored;  // Creating the file tells.
    std::filesystem::create_directories(crash_folder_, ignored);
    TROUPE_ASSIGN_OR_RETURN(
        const std::unique_ptr<AtomicFile> file,
        AtomicFile::Create(crash_folder_ / inspect::LastFiringsName(timeline.rank)));
    const std::string events = FormatEvents(timeline);
    return WriteEvents({&events, 1}, *file);
  }

  Transport& host_;
  const int64_t first_step_;
  const bool traces_;
  const bool times_ops_;
  inspect::RankTimeline described_;
  std::vector<std::unique_ptr<SpanLog>> logs_;  // By stream.
  ClockReading first_reading_;

  TraceWindow asked_;
  TraceWindow window_;
  std::map<int64_t, std::chrono::duration<double, std::micro>> waits_;  // By step, from 1.
  std::unique_ptr<AtomicFile> file_;                                    // Rank 0's.

  std::filesystem::path crash_folder_;
  std::mutex last_firings_mutex_;
  std::optional<int64_t> last_firings_step_;
  std::string last_firings_line_;
  Diagnostics::Registration diagnostics_;  // Last, so that it goes first.
};

Trace::Scope::Scope(Trace* trace, const Firing& firing)
    : Scope(trace, firing, SpanLog::kWholeFiring) {}

Trace::Scope::Scope(Trace* trace, const Firing& firing, int op)
    : trace_(trace), actor_(firing.actor) {
  if (trace_ != nullptr) trace_->recorder_->Begin(firing, op);
}

Trace::Scope::~Scope() {
  if (trace_ != nullptr) trace_->recorder_->End(actor_);
}

absl::StatusOr<std::unique_ptr<Trace>> Trace::Open(const proto::Plan& plan,
                                                   const proto::RunOptions& options, Rank& rank,
                                                   int64_t first_step) {
  auto recorder = std::make_unique<Recorder>(plan, options, rank, first_step);
  TROUPE_RETURN_IF_ERROR(recorder->Start(plan, options, rank));
  return std::unique_ptr<Trace>(new Trace(std::move(recorder)));
}

Trace::Trace(std::unique_ptr<Recorder> recorder) : recorder_(std::move(recorder)) {}
Trace::~Trace() = default;

bool Trace::TimesOps(const Firing& firing) const { return recorder_->TimesOps(firing); }

void Trace::DiscardFrom(int64_t step) { recorder_->DiscardFrom(step); }

void Trace::NoteWaitForBatch(int64_t step, std::chrono::nanoseconds wait) {
  recorder_->NoteWaitForBatch(step, wait);
}

std::string Trace::WriteLastFirings(const absl::Status& cause) {
  return recorder_->WriteLastFirings(cause);
}

absl::StatusOr<std::string> Trace::Finish(const absl::Status& run) {
  return recorder_->Finish(run);
}

}  // namespace troupe
