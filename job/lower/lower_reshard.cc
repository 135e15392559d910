#include "job/lower/lower_reshard.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "job/kinds/movement.h"
#include "job/layout/reshard.h"
#include "job/lower/regions.h"
#include "job/plan/plan.h"

namespace troupe {
namespace {

using Kind = ReshardStep::Kind;
using Collective = proto::Collective;

class StepLowering {
 public:
  StepLowering(Emitter& emitter, const ReshardStep& step, int index, std::optional<Shard> source,
               std::optional<Shard> destination)
      : emitter_(emitter),
        value_(emitter.graph().values[emitter.node().outputs[0]]),
        step_(step),
        index_(index),
        source_(source),
        result_(destination) {}

  std::optional<Shard> Run() && {
    if (step_.kind == Kind::kLocal || step_.kind == Kind::kAllToAll || step_.kind == Kind::kSend) {
      const Movement movement = MovementOf(value_.type.shape, step_, emitter_.rank());
      if (source_ && CopiesBecomeTerms()) {
        KeepOrZero(movement);
      } else {
        Move(movement);
      }
    } else if (source_) {
      RunCollective(step_.from.placement->GroupOf(emitter_.rank(), step_.mesh_axes));
    }
    return result_;
  }

 private:
  Region ResultRegion() const { return ShardOf(value_.type.shape, step_.to, emitter_.rank()); }

  // `region` of a shard where it lies, if it lies in one run.
  std::optional<Shard> ViewOf(const Shard& shard, const Region& region) {
    const std::optional<int64_t> first = StartOfRun(shard, region);
    if (!first) return std::nullopt;
    return Shard{shard.buffer, shard.offset + *first * SizeOf(shard.dtype()),
                 emitter_.PartOf(shard.part->logical, region)};
  }

  void AllocateResult() {
    if (!result_) result_ = emitter_.NewShard(value_, emitter_.PartOf(value_.type, ResultRegion()));
  }

  void CopyOverlaps(std::span<const Shard> from, std::span<const Shard> to, bool zero = false) {
    EmitCopyOfOverlaps(emitter_, from, to, zero);
  }

  // A new buffer that holds the regions one after another.
  std::vector<Shard> NewStagingBuffer(const std::vector<Region>& regions) {
    std::vector<Shard> pieces;
    int64_t bytes = 0;
    for (const Region& region : regions) {
      bytes += pieces.emplace_back(0, bytes, emitter_.PartOf(value_.type, region)).bytes();
    }
    const int buffer = emitter_.NewBuffer(value_.name + "/staged", bytes, value_.per_micro_batch);
    for (Shard& piece : pieces) piece.buffer = buffer;
    return pieces;
  }

  static bool AllAreRuns(const Shard& shard, const std::vector<Region>& regions) {
    return std::ranges::all_of(
        regions, [&](const Region& part) { return StartOfRun(shard, part).has_value(); });
  }

  void RunCollective(const std::vector<int>& group) {
    AllocateResult();
    if (step_.kind == Kind::kAllReduce) {
      EmitAllReduce(emitter_, index_, group, *source_, *result_);
      return;
    }
    // The transport wants the members' pieces one after another, as only a split of the first axis
    // leaves them.
    const bool gathers = step_.kind == Kind::kAllGather;
    std::vector<Region> regions;
    regions.reserve(group.size());
    for (const int member : group) {
      regions.push_back(ShardOf(value_.type.shape, gathers ? step_.from : step_.to, member));
    }
    const Shard& own = gathers ? *source_ : *result_;
    Shard whole = gathers ? *result_ : *source_;
    std::vector<Shard> staged;
    std::optional<Shape> grid;
    if (!LieInOrder(whole, regions)) {
      grid = GridOfEqualPieces(whole, regions);
      staged = NewStagingBuffer(grid ? std::vector{whole.region()} : regions);
      whole.buffer = staged[0].buffer;
      whole.offset = 0;
    }
    if (!gathers && grid) SwapFirstAxes(*source_, whole, *grid);
    if (!gathers && !grid) CopyOverlaps({&*source_, 1}, staged);
    Collective& collective =
        gathers
            ? emitter_.AddCollective(Collective::ALL_GATHER, index_, {&own, 1}, {&whole, 1})
            : emitter_.AddCollective(Collective::REDUCE_SCATTER, index_, {&whole, 1}, {&own, 1});
    collective.set_group(emitter_.GroupIndex(group));
    for (const Region& region : regions) collective.add_count(ElementCount(region.shape));
    collective.set_bytes(whole.bytes());
    collective.set_sent_bytes(whole.bytes() - own.bytes());
    if (gathers && grid) SwapFirstAxes(whole, *result_, {(*grid)[1], (*grid)[0], (*grid)[2]});
    if (gathers && !grid) CopyOverlaps(staged, {&*result_, 1});
  }

  // One copy, where a box for each member would be as many launches. `from` is seen as `shape`.
  void SwapFirstAxes(Shard from, Shard to, const Shape& shape) {
    const Shape swapped = {shape[1], shape[0], shape[2]};
    from.part = emitter_.PartOf({from.dtype(), shape}, Region::Whole(shape));
    to.part = emitter_.PartOf({from.dtype(), swapped}, Region::Whole(swapped));
    emitter_.AddKernel(ops::kTranspose({{1, 0, 2}}), {&from, 1}, {&to, 1});
  }

  // Dense operands for pieces of `shard`: views where all can be, and otherwise staged.
  std::vector<Shard> OperandsFor(const std::vector<Piece>& pieces, const Shard& shard) {
    std::vector<Region> regions;
    regions.reserve(pieces.size());
    for (const Piece& piece : pieces) regions.push_back(piece.region);
    if (!AllAreRuns(shard, regions)) return NewStagingBuffer(regions);
    std::vector<Shard> views;
    views.reserve(regions.size());
    for (const Region& region : regions) views.push_back(*ViewOf(shard, region));
    return views;
  }

  bool CopiesBecomeTerms() const {
    if (step_.kind != Kind::kLocal) return false;
    if (step_.from.placement != step_.to.placement)
      return std::ranges::any_of(step_.from.sbp, &Sbp::is_broadcast);
    const int axis = step_.mesh_axes[0];
    return step_.from.sbp[axis].is_broadcast() && step_.to.sbp[axis].is_partial();
  }

  // The first copy keeps its value and the others give zeros. A view would do for the first, but
  // with the same operands on all, the ranks need the same memory and one forecast stands for them.
  void KeepOrZero(const Movement& movement) {
    AllocateResult();
    if (movement.kept.empty()) {
      emitter_.AddKernel(ops::kCopyBoxes({{}, true}), {&*source_, 1}, {&*result_, 1});
    } else {
      CopyOverlaps({&*source_, 1}, {&*result_, 1}, movement.kept[0] != ResultRegion());
    }
  }

  void Move(const Movement& movement) {
    const bool holds_result = step_.to.placement->Contains(emitter_.rank());
    const bool keeps_all = !movement.kept.empty() && movement.kept[0] == ResultRegion();
    if (keeps_all && !result_) result_ = ViewOf(*source_, movement.kept[0]);
    const bool is_view = result_ && source_ && result_->buffer == source_->buffer;
    if (holds_result) AllocateResult();

    std::vector<Shard> inputs;
    std::vector<Shard> outputs;
    if (!movement.sent.empty()) inputs = OperandsFor(movement.sent, *source_);
    if (!movement.received.empty()) outputs = OperandsFor(movement.received, *result_);
    if (!inputs.empty() && inputs[0].buffer != source_->buffer)
      CopyOverlaps({&*source_, 1}, inputs);

    if (holds_result && !is_view) {
      int64_t covered = movement.kept.empty() ? 0 : ElementCount(movement.kept[0].shape);
      for (const Shard& output : outputs) covered += output.elements();
      const std::span<const Shard> kept(source_ ? &*source_ : nullptr, movement.kept.size());
      CopyOverlaps(kept, {&*result_, 1}, covered < result_->elements());
    }
    if (inputs.empty() && outputs.empty()) return;
    Exchange(movement, inputs, outputs);
    if (!outputs.empty() && outputs[0].buffer != result_->buffer)
      CopyOverlaps(outputs, {&*result_, 1});
  }

  void Exchange(const Movement& movement, const std::vector<Shard>& inputs,
                const std::vector<Shard>& outputs) {
    const bool all_to_all = step_.kind == Kind::kAllToAll;
    Collective& collective = emitter_.AddCollective(
        all_to_all ? Collective::ALL_TO_ALL : Collective::SEND_RECEIVE, index_, inputs, outputs);
    for (const Piece& piece : movement.sent) collective.add_send_to(piece.peer);
    for (const Piece& piece : movement.received) collective.add_receive_from(piece.peer);
    int64_t sent = 0;
    int64_t received = 0;
    for (const Shard& input : inputs) sent += input.bytes();
    for (const Shard& output : outputs) received += output.bytes();
    collective.set_sent_bytes(sent);
    collective.set_bytes(all_to_all ? source_->bytes() : sent + received);
  }

  Emitter& emitter_;
  const Value& value_;
  const ReshardStep& step_;
  const int index_;
  const std::optional<Shard> source_;
  std::optional<Shard> result_;
};

}  // namespace

void EmitAllReduce(Emitter& emitter, int step, const std::vector<int>& group, const Shard& input,
                   const Shard& output) {
  Collective& collective =
      emitter.AddCollective(Collective::ALL_REDUCE, step, {&input, 1}, {&output, 1});
  collective.set_group(emitter.GroupIndex(group));
  collective.add_count(input.elements());
  collective.set_bytes(input.bytes());
  collective.set_sent_bytes(2 * (input.bytes() - input.bytes() / std::ssize(group)));
}

std::optional<Shard> LowerReshard(Emitter& emitter, std::optional<Shard> source,
                                  const std::optional<Shard>& destination) {
  const Graph& graph = emitter.graph();
  const Node& node = emitter.node();
  const std::vector<ReshardStep> steps = PlanReshard(
      graph.shape(node.inputs[0]), graph.layout(node.inputs[0]), graph.layout(node.outputs[0]));
  const size_t first_task = emitter.tasks().size();
  for (int index = 0; index < steps.size(); ++index) {
    const bool last = index + 1 == steps.size();
    source =
        StepLowering(emitter, steps[index], index, source, last ? destination : std::nullopt).Run();
  }
  const auto tasks = emitter.tasks() | std::views::drop(first_task);
  if (std::ranges::any_of(tasks, Communicates, &Task::stream))
    emitter.GiveToCollectiveStream(first_task);
  return source;
}

}  // namespace troupe
