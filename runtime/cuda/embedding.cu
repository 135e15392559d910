#include <algorithm>

#include "job/kinds/indexing.h"
#include "runtime/cuda/addend.h"
#include "runtime/cuda/families.h"
#include "runtime/cuda/ids.cuh"
#include "runtime/cuda/packet.cuh"
#include "runtime/kernels/float_pointer.h"

namespace troupe::cuda {
namespace {

__global__ void LookUp(Teams teams, IdRange rows, int64_t width, FloatPointer table, Ids ids,
                       float* __restrict__ y) {
  teams.ForEachTask([&](const Team& team) {
    const int64_t id = ids[team.task];
    const bool held = rows.Holds(id);
    ForEachPacket(team, width, [&](Lanes lanes) {
      lanes.Store(held ? lanes.Load(table + (id - rows.first) * width) : Packet(),
                  {y + team.task * width});
    });
  });
}

// The backward pass gives each block a patch of the table: a few rows, and a column for each
// thread. The block scans all ids and adds the gradients of its own in token order, which needs
// neither atomics nor a sort. Ids are few beside the table, and stay in the cache.
constexpr int kMostPatchRows = 32;
constexpr int kWarps = kBlockThreads / kWarpThreads;
constexpr int kWarpTokens = kBlockElements / kWarps;

struct Patches {
  IdRange rows;
  int64_t width;
  int64_t patch_rows;
  IdRange padding;
  bool adds;  // To what the table holds, so that rows with no token stay as they are.

  constexpr int64_t across() const { return DivideRoundingUp(width, kBlockThreads); }
  constexpr int64_t count() const { return DivideRoundingUp(rows.count, patch_rows) * across(); }
};

// Among kBlockElements tokens, those that a patch holds: a list for each warp, in token order.
struct Matches {
  int count[kWarps];
  int16_t token[kWarps][kWarpTokens];
  int16_t row[kWarps][kWarpTokens];
};

__device__ __forceinline__ void FindMatches(Ids ids, int64_t first_token, int64_t tokens,
                                            IdRange rows, IdRange padding, Matches& matches) {
  const int warp = ThreadIndex() / kWarpThreads;
  const int lane = ThreadIndex() % kWarpThreads;
  const auto token = [&](int round) { return warp * kWarpTokens + round * kWarpThreads + lane; };
  int64_t id[kThreadElements];
#pragma unroll
  for (int round = 0; round < kThreadElements; ++round) {
    id[round] = first_token + token(round) < tokens ? ids[first_token + token(round)] : -1;
  }
  int count = 0;
#pragma unroll
  for (int round = 0; round < kThreadElements; ++round) {
    const bool held = rows.Holds(id[round]) && !padding.Holds(id[round]);
    const unsigned lanes = __ballot_sync(kWholeWarp, held);
    if (held) {
      const int place = count + __popc(lanes & ((1U << lane) - 1));
      matches.token[warp][place] = static_cast<int16_t>(token(round));
      matches.row[warp][place] = static_cast<int16_t>(id[round] - rows.first);
    }
    count += __popc(lanes);
  }
  if (lane == 0) matches.count[warp] = count;
}

__global__ void TableGradient(Patches patches, int64_t tokens, const float* __restrict__ dy,
                              Ids ids, float* __restrict__ dtable) {
  __shared__ float sums[kMostPatchRows][kBlockThreads];
  __shared__ Matches matches;
  ForEachBlock(patches.count(), [&](int64_t patch) {
    const int64_t first_row = patch / patches.across() * patches.patch_rows;
    const IdRange rows = {patches.rows.first + first_row,
                          std::min(patches.patch_rows, patches.rows.count - first_row)};
    const int64_t column = patch % patches.across() * kBlockThreads + ThreadIndex();
    for (int row = 0; row < rows.count; ++row) sums[row][ThreadIndex()] = 0;
    unsigned touched = patches.adds ? 0 : ~0U;  // A bit for each row.

    for (int64_t first_token = 0; first_token < tokens; first_token += kBlockElements) {
      __syncthreads();  // The last matches are used up.
      FindMatches(ids, first_token, tokens, rows, patches.padding, matches);
      __syncthreads();
      if (column >= patches.width) continue;
      for (int warp = 0; warp < kWarps; ++warp) {
#pragma unroll 4
        for (int i = 0; i < matches.count[warp]; ++i) {
          touched |= 1U << matches.row[warp][i];
          sums[matches.row[warp][i]][ThreadIndex()] +=
              dy[(first_token + matches.token[warp][i]) * patches.width + column];
        }
      }
    }

    if (column >= patches.width) return;
    for (int row = 0; row < rows.count; ++row) {
      if ((touched >> row & 1) == 0) continue;
      float& total = dtable[(first_row + row) * patches.width + column];
      total = (patches.adds ? total : 0) + sums[row][ThreadIndex()];
    }
  });
}

KernelOrError NewEmbedding(const KernelSpec& spec) {
  const GpuFunction look_up(LookUp);
  const Operand& table = spec.inputs[0];
  const IdRange rows = {table.start[0], table.shape[0]};
  const int64_t width = table.shape[1];
  const DType id_dtype = spec.inputs[1].dtype;
  const Teams teams = Teams::ForRows(ElementCount(spec.inputs[1].shape), width);
  const IdCheck check(spec, 1, table.logical_shape[0]);
  return KernelFrom([=, float_operands = FloatOperands(spec)](const Launch& launch) {
    TROUPE_RETURN_IF_ERROR(check.Run(launch));
    return look_up.Start(*launch.stream, teams.blocks(), teams, rows, width,
                         float_operands.Input(launch, 0), {launch.inputs[1], id_dtype},
                         launch.Output<float>(0));
  });
}

KernelOrError NewEmbeddingBackward(const KernelSpec& spec) {
  // A small table gets thin patches, so that there are still enough to fill the GPU.
  constexpr int64_t kEnoughPatches = 512;
  const GpuFunction table_gradient(TableGradient);
  const Operand& table = spec.outputs[0];
  const auto& op = spec.op.As<ops::Embedding>();
  const Addend addend(op.addend, op.accumulates, table);
  const Patches patches = {{table.start[0], table.shape[0]},
                           table.shape[1],
                           std::clamp<int64_t>(table.shape[0] / kEnoughPatches, 1, kMostPatchRows),
                           IdRange::Of(op.padding_index),
                           addend.exists()};
  const int64_t tokens = ElementCount(spec.inputs[1].shape);
  const DType id_dtype = spec.inputs[1].dtype;
  return KernelFrom([=](const Launch& launch) {
    TROUPE_RETURN_IF_ERROR(addend.Load(launch));
    return table_gradient.Start(*launch.stream, patches.count(), patches, tokens,
                                launch.Input<float>(0), {launch.inputs[1], id_dtype},
                                launch.Output<float>(0));
  });
}

}  // namespace

void AddEmbeddingKernels(KernelTable& table) {
  table.Add(ops::kEmbedding, {.inputs = {kF32OrBF16, kIntegers}}, NewEmbedding);
  table.Add(ops::kEmbeddingBackward, {.inputs = {kFloats, kIntegers, kFloats}},
            NewEmbeddingBackward);
}

}  // namespace troupe::cuda
