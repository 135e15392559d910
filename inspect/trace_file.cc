#include "inspect/trace_file.h"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <system_error>
#include <utility>

#include "absl/strings/str_join.h"
#include "inspect/links.h"
#include "inspect/trace_events.h"

namespace troupe::inspect {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Op, name, kind, flops, bytes, in_loop, id, peers, cause,
                                   gradients)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Actor, name, stream, role, per_micro_batch, inputs, outputs, ops)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Register, name, slots, per_micro_batch, holds_data)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankTimeline, run, rank, ranks, stage, micro_batches, device,
                                   failed, failure, queued, clock_error, threads, actors, registers)

namespace {

using Json = nlohmann::json;

// Viewers skip this metadata event, which describes a rank before its first span.
constexpr std::string_view kDescription = "troupe_rank";
constexpr int kVersion = 1;
constexpr std::string_view kLastFirings = "last-firings-rank-";

std::string Dump(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

// There are many events, so they are pieced together from text that is quoted once.
class EventWriter {
 public:
  explicit EventWriter(const RankTimeline& rank) : rank_(rank), links_(rank) {
    for (const Register& entry : rank.registers) registers_.push_back(Dump(entry.name));
  }

  std::string Write() && {
    AddMetadata(kDescription, 0,
                {{"version", kVersion},
                 {"rank", rank_},
                 {"schedule", rank_.schedule},
                 {"chunks", rank_.chunks},
                 {"planned_bubble", rank_.planned_bubble}});
    AddMetadata("process_name", 0, {{"name", absl::StrCat("rank ", rank_.rank)}});
    std::set<int> streams;
    for (const Actor& actor : rank_.actors) streams.insert(actor.stream);
    for (const int stream : streams) {
      AddMetadata("thread_name", stream, {{"name", kStreamNames[stream]}});
    }
    for (int firing = 0; firing < rank_.firings.size(); ++firing) {
      AddSpan(rank_.firings[firing], ReadyArguments(firing));
      for (const int op : links_.Of(firing).ops) AddSpan(rank_.ops[op], "");
      AddArrows(firing);
    }
    AddCounters();
    return std::move(text_);
  }

 private:
  template <typename... Fields>
  void Add(char phase, int stream, const Fields&... fields) {
    absl::StrAppend(&text_, text_.empty() ? "" : kTraceSeparator, R"({"ph":")",
                    std::string_view(&phase, 1), R"(","pid":)", rank_.rank, R"(,"tid":)",
                    TrackOf(rank_.rank, stream), fields..., "}");
  }

  void AddMetadata(std::string_view name, int stream, const Json& arguments) {
    Add('M', stream, R"(,"name":")", name, R"(","args":)", Dump(arguments));
  }

  // The fields that all spans of an actor or op share, with "args" left open.
  const std::string& SharedFields(const Span& span) {
    std::string& fields = shared_fields_[{span.actor, span.op}];
    if (!fields.empty()) return fields;
    const Actor& actor = rank_.ActorOf(span);
    Json event = {{"cat", "actor"}, {"name", actor.name}, {"actor", span.actor}};
    Json arguments;
    if (span.op == kNone) {
      std::vector<std::string_view> names;
      for (const Op& op : actor.ops) {
        if (names.empty() || names.back() != op.name) names.push_back(op.name);
      }
      arguments = {{"role", actor.role}, {"ops", absl::StrJoin(names, ", ")}};
    } else {
      const Op& op = rank_.OpOf(span);
      event["op"] = span.op;
      event["cat"] = op.is_collective() ? "collective" : "op";
      event["name"] = op.is_collective() ? op.kind : op.name;
      arguments = {{"kind", op.kind}, {"bytes", op.bytes}};
      if (op.is_collective()) {
        arguments["cause"] = op.cause;
        arguments["gradients"] = op.gradients;
      }
    }
    fields = Dump(event);
    fields.front() = fields.back() = ',';
    absl::StrAppend(&fields, R"("args":)", Dump(arguments));
    fields.pop_back();
    return fields;
  }

  std::string ReadyArguments(int firing) const {
    const std::optional<double> ready = links_.ReadyTime(firing);
    if (!ready) return "";
    const Message& message = links_.Of(firing).last_message;
    return absl::StrCat(R"(,"ready":)", FormatTimestamp(*ready), R"(,"register":)",
                        registers_[message.register_index], R"(,"awaited":")",
                        message.releases ? "release" : "arrival", "\"");
  }

  void AddSpan(const Span& span, std::string_view more_arguments) {
    const Actor& actor = rank_.ActorOf(span);
    Add('X', actor.stream, R"(,"ts":)", FormatTimestamp(span.start), R"(,"dur":)",
        FormatTimestamp(span.duration()), SharedFields(span), R"(,"step":)", span.step,
        actor.per_micro_batch ? absl::StrCat(R"(,"micro_batch":)", span.micro_batch) : "",
        span.unfinished ? R"(,"unfinished":true)" : "", more_arguments, "}");
  }

  // Within a stream the order says it all, and a release matters only when it came last.
  void AddArrows(int firing) {
    const Span& to = rank_.firings[firing];
    const int stream = rank_.ActorOf(to).stream;
    for (const Message& message : links_.MessagesTo(firing)) {
      const Span& from = rank_.firings[message.from];
      if (rank_.ActorOf(from).stream == stream) continue;
      if (message.releases && message.from != links_.Of(firing).last_message.from) continue;
      const std::string fields =
          absl::StrCat(R"(,"cat":")", message.releases ? "release" : "arrival", R"(","name":)",
                       registers_[message.register_index], R"(,"id":)",
                       arrows_++ * rank_.ranks + rank_.rank, R"(,"ts":)");
      // Each end binds to the span that is open at its time.
      Add('s', rank_.ActorOf(from).stream, fields, FormatTimestamp(from.start));
      Add('f', stream, fields, FormatTimestamp(to.start), R"(,"bp":"e")");
    }
  }

  // A register with one slot is plain from its arrows.
  void AddCounters() {
    std::map<int, std::map<double, int>> changes;
    for (const SlotUse& use : links_.SlotUses()) {
      const Register& entry = rank_.registers[use.register_index];
      if (entry.slots == 1 || !entry.holds_data) continue;
      ++changes[use.register_index][use.start];
      if (use.end) --changes[use.register_index][*use.end];
    }
    for (const auto& [index, times] : changes) {
      // Names may repeat, and a viewer would merge their tracks.
      const std::string name = Dump(absl::StrCat(rank_.registers[index].name, " #", index));
      int occupied = 0;
      for (const auto& [time, change] : times) {
        occupied += change;
        Add('C', 0, R"(,"cat":"register","name":)", name, R"(,"ts":)", FormatTimestamp(time),
            R"(,"args":{"occupied slots":)", occupied, "}");
      }
    }
  }

  const RankTimeline& rank_;
  const Links links_;
  std::vector<std::string> registers_;
  std::map<std::pair<int, int>, std::string> shared_fields_;
  int64_t arrows_ = 0;
  std::string text_;
};

bool Within(int64_t index, int64_t size) { return 0 <= index && index < size; }

// Far beyond any run, and small enough that firings' numbers and sums of times cannot overflow.
constexpr int64_t kMostRanks = 1 << 20;
constexpr int64_t kMostMicroBatches = 1 << 20;
constexpr int64_t kMostSteps = int64_t{1} << 40;
constexpr double kLatestTime = 1e15;

bool IsSound(const RankTimeline& rank) {
  const auto is_stream = [](int stream) { return Within(stream, kStreamNames.size()); };
  const auto is_register = [&](int index) { return Within(index, std::ssize(rank.registers)); };
  const auto has_slots = [](const Register& entry) { return entry.slots >= 1; };
  return std::ranges::all_of(rank.registers, has_slots) && Within(rank.ranks, kMostRanks) &&
         Within(rank.rank, rank.ranks) && Within(rank.stage, rank.ranks) &&
         rank.micro_batches >= 1 && rank.micro_batches <= kMostMicroBatches && rank.chunks >= 1 &&
         rank.planned_bubble >= 0 && rank.planned_bubble <= 1 &&
         std::ranges::all_of(rank.threads, is_stream) &&
         std::ranges::all_of(rank.actors, [&](const Actor& actor) {
           return is_stream(actor.stream) && actor.stream < rank.threads.size() &&
                  std::ranges::all_of(actor.inputs, is_register) &&
                  std::ranges::all_of(actor.outputs, is_register);
         });
}

bool IsSound(const Span& span, const RankTimeline& rank) {
  if (!Within(span.actor, std::ssize(rank.actors))) return false;
  const Actor& actor = rank.ActorOf(span);
  return (span.op == kNone || Within(span.op, std::ssize(actor.ops))) &&
         Within(span.step, kMostSteps) && Within(span.micro_batch, rank.FiringsInAStep(actor)) &&
         -kLatestTime < span.start && span.start <= span.end && span.end < kLatestTime;
}

class EventReader {
 public:
  absl::Status Read(const std::filesystem::path& path, Timeline& timeline) && {
    std::ifstream file(path, std::ios::binary);
    if (!file) return Refusal("cannot read it: ", std::generic_category().message(errno));
    if (file.peek() == EOF) return Refusal("the file is empty");
    absl::Status status;
    // Each event is dropped once it is read, so that a large file needs little memory.
    const auto on_value = [&](int depth, Json::parse_event_t what, const Json& value) {
      if (depth != 2 || what != Json::parse_event_t::object_end) return true;
      if (status.ok()) status = Annotate(Add(value), absl::StrCat("event ", ++events_));
      return false;
    };
    const bool is_json = !Json::parse(file, on_value, /*allow_exceptions=*/false).is_discarded();
    TROUPE_RETURN_IF_ERROR(status);
    const bool is_ours = !ranks_.empty();
    if (is_json) {
      for (auto& [index, rank] : ranks_) SortSpans(timeline.emplace_back(std::move(rank)));
      return is_ours ? absl::OkStatus()
                     : Refusal("this is JSON, but not a trace that 'troupe run --trace' wrote");
    }
    if (file.eof() && (is_ours || BeginsAsATrace(path))) {
      return Refusal("the trace is truncated: it stops after event ", events_);
    }
    return is_ours ? Refusal("the trace is damaged: what follows event ", events_, " is not JSON")
                   : Refusal("this is not a trace; 'troupe run --trace=FILE' writes one");
  }

 private:
  static bool BeginsAsATrace(const std::filesystem::path& path) {
    std::string line;
    return std::filesystem::is_regular_file(path) && std::getline(std::ifstream(path), line) &&
           kTraceHeader.starts_with(line);
  }

  absl::Status Add(const Json& event) {
    try {
      if (event.contains("name") && event["name"] == kDescription && event.at("ph") == "M") {
        return AddRank(event.at("args"));
      }
      return !ranks_.empty() && event.contains("actor") ? AddSpan(event) : absl::OkStatus();
    } catch (const Json::exception& error) {
      const std::string_view what = error.what();  // Starts with the library's code in brackets.
      return Refusal("the trace is damaged:", what.substr(what.find(']') + 1));
    }
  }

  absl::Status AddRank(const Json& description) {
    if (const int version = description.at("version"); version != kVersion) {
      return Refusal("the trace has format ", version, ", but this Troupe reads ", kVersion);
    }
    auto rank = description.at("rank").get<RankTimeline>();
    rank.schedule = description.value("schedule", "");
    rank.chunks = description.value("chunks", 1);
    rank.planned_bubble = description.value("planned_bubble", 0.0);
    if (!IsSound(rank)) return Refusal("the trace is damaged: a rank's description is invalid");
    const int index = rank.rank;
    if (ranks_.emplace(index, std::move(rank)).second) return absl::OkStatus();
    return Refusal("rank ", index, " appears twice");
  }

  absl::Status AddSpan(const Json& event) {
    const Json& arguments = event.at("args");
    const double start = event.at("ts");
    const Span span{.actor = event.at("actor"),
                    .op = event.value("op", kNone),
                    .step = arguments.at("step"),
                    .micro_batch = arguments.value("micro_batch", int64_t{0}),
                    .start = start,
                    .end = start + event.at("dur").get<double>(),
                    .unfinished = arguments.value("unfinished", false)};
    const auto rank = ranks_.find(event.at("pid").get<int>());
    if (rank == ranks_.end() || !IsSound(span, rank->second)) {
      return Refusal("the trace is damaged: the event does not fit its rank's plan");
    }
    (span.op == kNone ? rank->second.firings : rank->second.ops).push_back(span);
    return absl::OkStatus();
  }

  std::map<int, RankTimeline> ranks_;
  int64_t events_ = 0;
};

}  // namespace

std::string FormatEvents(const RankTimeline& rank) { return EventWriter(rank).Write(); }

std::string LastFiringsName(int rank) { return absl::StrCat(kLastFirings, rank, ".json"); }

absl::StatusOr<Timeline> ReadTrace(const std::filesystem::path& path) {
  std::set<std::filesystem::path> files;
  std::error_code error;
  if (!std::filesystem::is_directory(path, error)) files.insert(path);
  for (const auto& entry : std::filesystem::directory_iterator(path, error)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(kLastFirings) && name.ends_with(".json") && entry.is_regular_file(error)) {
      files.insert(entry.path());
    }
  }
  if (files.empty()) {
    return Refusal(path.string(), ": this folder has no file such as ", LastFiringsName(0));
  }
  Timeline timeline;
  for (const std::filesystem::path& file : files) {
    TROUPE_RETURN_IF_ERROR(Annotate(EventReader().Read(file, timeline), file.string()));
  }
  // A rank that was killed leaves no file, and so may leave that of an earlier run in place.
  const int64_t latest = std::ranges::max_element(timeline, {}, &RankTimeline::run)->run;
  std::erase_if(timeline, [&](const RankTimeline& rank) { return rank.run != latest; });
  std::ranges::sort(timeline, {}, &RankTimeline::rank);
  return timeline;
}

}  // namespace troupe::inspect
