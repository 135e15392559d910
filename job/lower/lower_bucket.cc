#include "job/lower/lower_bucket.h"

#include <algorithm>
#include <utility>

#include "base/buffer.h"
#include "job/kinds/movement.h"
#include "job/layout/reshard.h"
#include "job/lower/lower_reshard.h"

namespace troupe {
namespace {

// Kernels read a piece in vectors of this many bytes.
constexpr int64_t kPieceAlignment = 16;

class Matrix {
 public:
  Matrix(Emitter& emitter, int buffer) : emitter_(emitter), node_(emitter.node()), buffer_(buffer) {
    const Graph& graph = emitter.graph();
    dtype_ = graph.type(node_.inputs[0]).dtype;
    for (size_t tensor = 0; tensor < node_.inputs.size(); ++tensor) {
      const Shape& shape = graph.shape(node_.inputs[tensor]);
      steps_ = PlanReshard(shape, graph.layout(node_.inputs[tensor]),
                           graph.layout(node_.outputs[tensor]));
      if (tensor == 0) group_ = node_.placement->GroupOf(emitter.rank(), steps_[0].mesh_axes);
      Column& column = columns_.emplace_back(width_);
      for (const int member : group_) {
        column.sizes.push_back(
            ElementCount(ShardOf(shape, gathers() ? steps_[0].from : steps_[0].to, member).shape));
      }
      width_ += RoundUp(std::ranges::max(column.sizes), kPieceAlignment / SizeOf(dtype_));
    }
  }

  bool gathers() const { return steps_[0].kind == ReshardStep::Kind::kAllGather; }
  int64_t bytes() const { return std::ssize(group_) * RowBytes(); }

  std::vector<Shard> Gather(std::span<const Shard> inputs) {
    const int64_t own = std::ranges::find(group_, emitter_.rank()) - group_.begin();
    const Shard row = Dense(buffer_, own * RowBytes(), {width_});
    std::vector<Shard> flat;
    std::vector<ops::Box> boxes;
    for (int tensor = 0; tensor < inputs.size(); ++tensor) {
      const Shard& input = inputs[tensor];
      flat.push_back(Dense(input.buffer, input.offset, {input.elements()}));
      boxes.push_back({tensor, 0, {0}, {columns_[tensor].start}, {input.elements()}});
    }
    emitter_.AddKernel(ops::kCopyBoxes({std::move(boxes)}), flat, {&row, 1});
    AddCollective(proto::Collective::ALL_GATHER, row, Whole());
    std::vector<Shard> outputs;
    outputs.reserve(inputs.size());
    for (size_t tensor = 0; tensor < inputs.size(); ++tensor) {
      outputs.push_back(emitter_.NewShard(emitter_.graph().values[node_.outputs[tensor]]));
      CopyColumn(columns_[tensor], outputs.back());
    }
    return outputs;
  }

  std::vector<Shard> Scatter(std::span<const Shard> inputs) {
    for (size_t tensor = 0; tensor < inputs.size(); ++tensor)
      CopyColumn(columns_[tensor], inputs[tensor]);
    const int kept = emitter_.NewBuffer("gradient shards", RowBytes(), node_.per_micro_batch);
    const Shard row = Dense(kept, 0, {width_});
    AddCollective(proto::Collective::REDUCE_SCATTER, Whole(), row);
    if (steps_.size() > 1) {
      EmitAllReduce(emitter_, 1, node_.placement->GroupOf(emitter_.rank(), steps_[1].mesh_axes),
                    row, row);
    }
    std::vector<Shard> outputs;
    outputs.reserve(inputs.size());
    for (size_t tensor = 0; tensor < inputs.size(); ++tensor) {
      outputs.push_back({kept, columns_[tensor].start * SizeOf(dtype_),
                         emitter_.PartOf(emitter_.graph().values[node_.outputs[tensor]])});
    }
    return outputs;
  }

 private:
  // Where one tensor's pieces lie in the rows.
  struct Column {
    int64_t start = 0;
    std::vector<int64_t> sizes;  // By member. They lie one after another in the tensor.
  };

  int64_t RowBytes() const { return width_ * SizeOf(dtype_); }
  Shard Dense(int buffer, int64_t offset, const Shape& shape) const {
    return {buffer, offset, emitter_.PartOf({dtype_, shape}, Region::Whole(shape))};
  }
  Shard Whole() const { return Dense(buffer_, 0, {std::ssize(group_), width_}); }

  // Out of the matrix in a gather, and otherwise into it.
  void CopyColumn(const Column& column, const Shard& tensor) {
    const int64_t members = std::ssize(group_);
    // Neighbours with equal pieces take one strided copy, however many they are.
    const Shard matrix = Whole();
    int64_t offset = tensor.offset;
    for (int64_t first = 0, end = 0; first < members; first = end) {
      const int64_t size = column.sizes[first];
      while (end < members && column.sizes[end] == size) ++end;
      const Shard rows = Dense(tensor.buffer, offset, {end - first, size});
      offset += rows.bytes();
      ops::Box box = {0, 0, {0, 0}, {first, column.start}, {end - first, size}};
      if (gathers()) std::swap(box.input_start, box.output_start);
      emitter_.AddKernel(ops::kCopyBoxes({{std::move(box)}}), {gathers() ? &matrix : &rows, 1},
                         {gathers() ? &rows : &matrix, 1});
    }
  }

  void AddCollective(proto::Collective::Kind kind, const Shard& input, const Shard& output) {
    proto::Collective& collective = emitter_.AddCollective(kind, 0, {&input, 1}, {&output, 1});
    collective.set_group(emitter_.GroupIndex(group_));
    collective.mutable_count()->Resize(static_cast<int>(group_.size()), width_);
    collective.set_bytes(bytes());
    collective.set_sent_bytes(bytes() - RowBytes());
  }

  Emitter& emitter_;
  const Node& node_;
  const int buffer_;
  DType dtype_ = DType::kF32;
  std::vector<ReshardStep> steps_;  // All tensors' have the same kinds and groups.
  std::vector<int> group_;
  std::vector<Column> columns_;
  int64_t width_ = 0;
};

}  // namespace

std::vector<Shard> BucketPacker::Lower(std::span<const Shard> inputs) {
  if (!buffer_) buffer_ = emitter_.NewBuffer("bucket", 0, false);
  Matrix matrix(emitter_, *buffer_);
  proto::PlannedBuffer& buffer = *emitter_.plan().mutable_buffer(*buffer_);
  buffer.set_bytes(std::max(buffer.bytes(), RoundUp(matrix.bytes(), kBufferAlignment)));
  const size_t first_task = emitter_.tasks().size();
  std::vector<Shard> outputs = matrix.gathers() ? matrix.Gather(inputs) : matrix.Scatter(inputs);
  emitter_.GiveToCollectiveStream(first_task);
  return outputs;
}

}  // namespace troupe
