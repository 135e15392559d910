#include "job/schedule/timetable.h"

#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

#include "job/report/hardware.h"
#include "job/schedule/phases.h"
#include "job/schedule/pipeline_model.h"
#include "job/schedule/weight_gradients.h"

namespace troupe {
namespace {

ScheduleChoice Choose(const PipelineModel& model, const proto::Pipeline& asked) {
  // The model's sizes leave out gaps between buffers.
  constexpr double kMargin = 0.95;
  const bool has_limit = asked.memory_limit() > 0 && asked.schedule() != proto::Pipeline::DEFAULT;
  const double limit = kMargin * static_cast<double>(asked.memory_limit());
  if (asked.schedule() == proto::Pipeline::ZERO_BUBBLE)
    return ZeroBubble(model, has_limit ? limit : std::numeric_limits<double>::infinity());
  ScheduleChoice plain = OneForwardOneBackward(model);
  if (asked.schedule() == proto::Pipeline::ONE_F_ONE_B || model.fixed_bytes.size() == 1)
    return plain;
  ScheduleChoice deferring =
      ZeroBubble(model, has_limit ? limit : kMargin * OneForwardOneBackwardBytes(model));
  return deferring.order.seconds < plain.order.seconds ? std::move(deferring) : std::move(plain);
}

void Describe(const PipelineModel& model, const ScheduleChoice& choice, Timetable& timetable) {
  if (model.fixed_bytes.size() == 1) return;
  std::vector<int> chunks(model.fixed_bytes.size());
  std::vector<double> busy(chunks.size());
  for (const PipelineModel::Chunk& chunk : model.chunks) ++chunks[model.works[chunk.forward].stage];
  for (const Work& work : model.works) {
    if (work.kind == Work::Kind::kTransfer) continue;
    busy[work.stage] += work.seconds * static_cast<double>(work.once ? 1 : model.micro_batches);
  }
  timetable.chunks = std::ranges::max(chunks);
  timetable.schedule = std::ranges::count(choice.defers, true) > 0 ? "zero_bubble"
                       : timetable.chunks > 1                      ? "interleaved"
                                                                   : "1f1b";
  timetable.bubble = std::max(0.0, 1 - std::ranges::max(busy) / choice.order.seconds);
}

}  // namespace

bool MakeTimetable(Graph& graph, const proto::Job& job, DeviceKind device) {
  if (graph.micro_batches == 1) return false;
  const auto [model, work_of_node] = ModelPipeline(graph, HardwareOf(job, device), device);
  const ScheduleChoice choice = Choose(model, job.train().pipeline());

  // Lowering takes the order of the nodes for that of the last micro-batch.
  Timetable timetable = {.turns = {}, .transfers = {}};
  std::vector<int> phases(model.works.size());
  for (const auto [work, micro_batch] : choice.order.turns) {
    if (micro_batch != graph.micro_batches - 1) continue;
    phases[work] = static_cast<int>(timetable.transfers.size());
    timetable.transfers.push_back(model.works[work].kind == Work::Kind::kTransfer);
  }
  for (const auto [work, micro_batch] : choice.order.turns)
    timetable.turns.push_back({phases[work], micro_batch});
  const auto update = static_cast<int>(timetable.transfers.size());
  timetable.turns.push_back({update, graph.micro_batches - 1});
  timetable.transfers.push_back(false);

  std::vector<bool> is_deferred(model.works.size());
  for (size_t index = 0; index < model.chunks.size(); ++index) {
    const PipelineModel::Chunk& chunk = model.chunks[index];
    if (!chunk.weights || !chunk.backward) continue;
    is_deferred[*chunk.weights] = choice.defers[index];
    if (!choice.defers[index]) phases[*chunk.weights] = phases[*chunk.backward];
  }
  std::vector<bool> waits(graph.nodes.size());
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    Node& node = graph.nodes[index];
    const int work = work_of_node[index];
    if (node.role == Role::kUpdate) node.phase = update;
    if (work == ModelledPipeline::kNoWork) continue;
    node.phase = phases[work];
    waits[index] = is_deferred[work];
  }
  KeepInputsOfWaiting(graph, waits);
  SortByPhase(graph);
  Describe(model, choice, timetable);
  graph.timetable = std::move(timetable);
  return true;
}

}  // namespace troupe
