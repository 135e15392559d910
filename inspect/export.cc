#include "inspect/export.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "absl/strings/str_replace.h"
#include "inspect/causes.h"

namespace troupe::inspect {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_ONLY_SERIALIZE(StepParts, step_ms, compute_ms, communication_ms,
                                                  data_ms, bubble_ms, late_peer_ms)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_ONLY_SERIALIZE(RankReport, rank, stage, device, flops, mean,
                                                  median)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_ONLY_SERIALIZE(RegisterWait, name, slots, is_output, wait_ms)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_ONLY_SERIALIZE(ActorReport, rank, name, stream, role, firings,
                                                  busy_ms, critical_ms, flops_per_second,
                                                  bytes_per_second, starved_ms, blocked_ms, waits,
                                                  ops)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_ONLY_SERIALIZE(OpReport, rank, name, kind, actor, calls, busy_ms,
                                                  flops_per_second, bytes_per_second)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_ONLY_SERIALIZE(CollectiveReport, rank, kind, cause, calls, bytes,
                                                  waiting_ms, transfer_ms)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_ONLY_SERIALIZE(GradientReport, name, synchronizations, kinds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_ONLY_SERIALIZE(PathEntry, rank, actor, stream, micro_batch,
                                                  start_ms, duration_ms)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_ONLY_SERIALIZE(Finding, kind, ranks, cost_ms, text, advice)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_ONLY_SERIALIZE(Report, first_step, last_step, steps, step_ms,
                                                  between_steps_ms, clock_error_ms, stages,
                                                  micro_batches, schedule, chunks, findings, ranks,
                                                  actors, ops, collectives, gradients,
                                                  critical_step, critical_path)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_ONLY_SERIALIZE(Change, name, before, after)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_ONLY_SERIALIZE(Comparison, step_ms, actor_ms, op_ms,
                                                  collective_bytes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_ONLY_SERIALIZE(Table, title, note, headings, rows)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_ONLY_SERIALIZE(Document, title, summary, verdict, tables)

namespace {

using Json = nlohmann::json;

// The files in page/, joined.
constexpr std::string_view kPage =
#include "inspect/page.inc"
    ;

std::string Dump(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

// A row of whole numbers, which keeps the page small.
void AppendRow(Json& rows, std::initializer_list<int64_t> row) {
  for (const int64_t value : row) rows.push_back(value);
}

int64_t Nanoseconds(double microseconds) { return std::llround(microseconds * 1000); }

// page/model.js reads this.
Json PageData(const Timeline& timeline, const Causes& causes, int position) {
  const RankTimeline& rank = timeline[position];
  Json data = {{"rank", rank.rank}, {"stage", rank.stage}};
  for (const char* list : {"actors", "registers", "firings", "ops"}) data[list] = Json::array();
  for (const Register& entry : rank.registers) data["registers"].push_back(entry.name);
  for (const Actor& actor : rank.actors) {
    Json ops = Json::array();
    for (const Op& op : actor.ops) {
      ops.push_back({{"name", op.name},
                     {"kind", op.kind},
                     {"flops", op.flops},
                     {"bytes", op.bytes},
                     {"collective", op.is_collective()},
                     {"cause", op.cause},
                     {"peers", op.peers}});
    }
    data["actors"].push_back({{"name", actor.name},
                              {"stream", actor.stream},
                              {"role", actor.role},
                              {"repeats", actor.per_micro_batch},
                              {"ops", std::move(ops)}});
  }
  const Links& links = causes.links(position);
  Json& firings = data["firings"];
  Json& ops = data["ops"];
  for (int index = 0; index < rank.firings.size(); ++index) {
    const Span& span = rank.firings[index];
    const Message& message = links.Of(index).last_message;
    double late = 0;
    for (const int op : links.Of(index).ops) {
      const Span& inner = rank.ops[op];
      AppendRow(ops, {Nanoseconds(inner.start), Nanoseconds(inner.duration()), index, inner.op});
      late += causes.TransferStart(position, op) - inner.start;
    }
    AppendRow(firings, {Nanoseconds(span.start), Nanoseconds(span.duration()), Nanoseconds(late),
                        span.actor, span.step, span.micro_batch, span.unfinished, message.from,
                        message.register_index, message.releases});
  }
  return data;
}

}  // namespace

std::string FormatJson(const Report& report) { return Dump(report, 1) + "\n"; }

std::string FormatJson(const Comparison& comparison, const Report& before, const Report& after) {
  return Dump({{"changes", comparison}, {"before", before}, {"after", after}}, 1) + "\n";
}

std::string FormatPage(const Document& document, const Timeline& timeline, const Report& report) {
  Json data = {{"document", document},
               {"streams", kStreamNames},
               {"stages", report.stages},
               {"typicalStep", report.critical_step},
               {"path", Json::array()}};
  const Causes causes(timeline);
  for (int rank = 0; rank < timeline.size(); ++rank)
    data["ranks"].push_back(PageData(timeline, causes, rank));
  for (const Leg& leg : report.critical_legs) {
    AppendRow(data["path"],
              {Nanoseconds(leg.start), Nanoseconds(leg.end - leg.start), leg.rank, leg.firing});
  }
  // With no '<' in the data, no name can end its element.
  const std::string inert = absl::StrReplaceAll(Dump(data, -1), {{"<", "\\u003c"}});
  return absl::StrReplaceAll(kPage, {{"TRACE_DATA", inert}});
}

}  // namespace troupe::inspect
