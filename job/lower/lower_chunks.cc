#include "job/lower/lower_chunks.h"

#include <algorithm>
#include <array>
#include <map>
#include <vector>

#include "job/kinds/elementwise.h"
#include "job/kinds/head_chunks.h"
#include "job/kinds/losses.h"
#include "job/kinds/products.h"
#include "job/kinds/reductions.h"

namespace troupe {
namespace {

class ChunkLowering {
 public:
  ChunkLowering(Emitter& emitter, absl::FunctionRef<Shard(const Node&, ValueId)> whole,
                KernelEmitter emit, int64_t first_row, int64_t rows)
      : emitter_(emitter), whole_(whole), emit_(emit), first_row_(first_row), rows_(rows) {}

  void Run(std::span<const Node> nodes) {
    NewChunk(nodes[0].outputs[0]);
    for (const Node& node : nodes) {
      if (node.Is(ops::kCrossEntropyAndGradient)) {
        LowerLoss(node);
      } else if (node.Is(ops::kMatmul)) {
        LowerProduct(node);
      } else if (node.Is(ops::kSum)) {
        LowerSum(node);
      } else {
        chunks_[node.outputs[0]] = chunks_.at(node.inputs[0]);
      }
    }
  }

 private:
  const Part* PartOf(DType dtype, const Shape& shape) const {
    return emitter_.PartOf({dtype, shape}, Region::Whole(shape));
  }

  void NewChunk(ValueId id) {
    const Value& value = emitter_.graph().values[id];
    chunks_[id] =
        emitter_.NewShard(value, PartOf(value.type.dtype, {rows_, value.type.shape.back()}));
  }

  // The chunk's rows of an operand: as a matrix, or as a vector if it has a number for each row.
  Shard RowsOf(const Node& node, ValueId value, bool is_vector = false) const {
    if (chunks_.contains(value)) return chunks_.at(value);
    const Shard all = whole_(node, value);
    const int64_t width = is_vector ? 1 : all.region().shape.back();
    return {all.buffer, all.offset + first_row_ * width * SizeOf(all.dtype()),
            PartOf(all.dtype(), is_vector ? Shape{rows_} : Shape{rows_, width})};
  }

  void LowerLoss(const Node& node) {
    const ValueId dy = node.inputs[0];
    const Shard logits = chunks_.at(node.inputs[1]);
    if (logits.dtype() == emitter_.graph().type(node.outputs[0]).dtype) {
      chunks_[node.outputs[0]] = logits;
    } else {
      NewChunk(node.outputs[0]);
    }
    const bool per_token = !emitter_.graph().shape(dy).empty();
    emit_(node, node.op,
          std::array{per_token ? RowsOf(node, dy, true) : whole_(node, dy), logits,
                     RowsOf(node, node.inputs[2], true)},
          std::array{chunks_.at(node.outputs[0]), RowsOf(node, node.outputs[1], true)});
  }

  void LowerProduct(const Node& node) {
    ops::Matmul matmul = node.op.As<ops::Matmul>();
    matmul.leading_axes.reset();
    const bool sums_rows = matmul.transpose_a;
    std::vector<Shard> inputs;
    for (int index = 0; index < node.inputs.size(); ++index) {
      const bool has_rows = index == 0 || index == (sums_rows ? 1 : matmul.addend.index);
      inputs.push_back(has_rows ? RowsOf(node, node.inputs[index])
                                : whole_(node, node.inputs[index]));
    }
    const Shard y = sums_rows ? whole_(node, node.outputs[0]) : RowsOf(node, node.outputs[0]);
    if (sums_rows && first_row_ > 0) {
      matmul.addend = {2};
      matmul.accumulates = false;
      inputs = {inputs[0], inputs[1], y};
    }
    emit_(node, ops::kMatmul(matmul), inputs, {&y, 1});
  }

  void LowerSum(const Node& node) {
    const Shard x = chunks_.at(node.inputs[0]);
    Shard total = whole_(node, node.outputs[0]);
    total.part = PartOf(total.dtype(), {1, x.region().shape[1]});
    const Shard term =
        first_row_ == 0 ? total
                        : emitter_.NewShard(emitter_.graph().values[node.outputs[0]], total.part);
    emit_(node, ops::kSum({{0}}), {&x, 1}, {&term, 1});
    if (first_row_ > 0) emit_(node, ops::kAdd, std::array{total, term}, {&total, 1});
  }

  Emitter& emitter_;
  const absl::FunctionRef<Shard(const Node&, ValueId)> whole_;
  const KernelEmitter emit_;
  const int64_t first_row_;
  const int64_t rows_;
  std::map<ValueId, Shard> chunks_;
};

}  // namespace

void LowerInChunks(Emitter& emitter, std::span<const Node> nodes,
                   absl::FunctionRef<Shard(const Node&, ValueId)> whole, KernelEmitter emit) {
  constexpr int64_t kTileRows = 128;  // Of a GPU's products. It also keeps every chunk aligned.
  const Shard logits = {.part = emitter.PartOf(emitter.graph().values[nodes[0].outputs[0]])};
  const int64_t rows = logits.elements() / logits.region().shape.back();
  const int64_t chunk =
      RoundUp(DivideRoundingUp(rows, HeadChunks(rows, logits.bytes())), kTileRows);
  // A rank with no rows still has gradients to write.
  int64_t first = 0;
  do {
    ChunkLowering(emitter, whole, emit, first, std::min(chunk, rows - first)).Run(nodes);
    first += chunk;
  } while (first < rows);
}

}  // namespace troupe
