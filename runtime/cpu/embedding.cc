// Looks up rows in one shard of a table, and adds up their gradients.

#include <algorithm>

#include "job/kinds/indexing.h"
#include "runtime/cpu/families.h"
#include "runtime/cpu/kernel_body.h"
#include "runtime/cpu/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/embedding.cc"
#include "hwy/foreach_target.h"
#include "runtime/cpu/loops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE {
namespace {

struct Lookup {
  DType id_dtype;
  int64_t ids;
  int64_t width;
  int64_t first_row;
  int64_t rows;

  Lookup(const Operand& table, const Operand& id_operand)
      : id_dtype(id_operand.dtype),
        ids(ElementCount(id_operand.shape)),
        width(table.shape[1]),
        first_row(table.start[0]),
        rows(table.shape[0]) {}

  int64_t Id(const Launch& launch, int64_t index) const {
    return IntegerAt(launch.inputs[1], id_dtype, index);
  }
  // The id's row in the shard, or -1.
  int64_t Row(const Launch& launch, int64_t index) const {
    const int64_t id = Id(launch, index);
    return id >= first_row && id < first_row + rows ? id - first_row : -1;
  }
};

Body Embedding(const KernelSpec& spec) {
  const Lookup lookup(spec.inputs[0], spec.inputs[1]);
  const int64_t all_rows = spec.inputs[0].logical_shape[0];
  return [=, kernel = spec.id, float_operands = FloatOperands(spec)](const Launch& launch) {
    for (int64_t i = 0; i < lookup.ids; ++i) {
      const int64_t id = lookup.Id(launch, i);
      if (id < 0 || id >= all_rows) RecordFault(launch, kernel, id);
    }
    ParallelFor(lookup.ids, lookup.width, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        float* y = launch.Output<float>(0) + i * lookup.width;
        if (const int64_t row = lookup.Row(launch, i); row >= 0) {
          CopyFloats(float_operands.Input(launch, 0) + row * lookup.width, lookup.width, {y});
        } else {
          std::fill_n(y, lookup.width, 0.0F);
        }
      }
    });
  };
}

// Each thread owns some rows of the table and reads all the ids, so sums keep the ids' order.
Body EmbeddingBackward(const KernelSpec& spec) {
  const Lookup lookup(spec.outputs[0], spec.inputs[1]);
  const int64_t padding_row =
      spec.op.As<ops::Embedding>().padding_index.value_or(-1) - lookup.first_row;
  const Addend addend(spec.op.As<ops::Embedding>(), spec.outputs[0]);
  return [=](const Launch& launch) {
    const bool adds = addend.Load(launch);
    ParallelFor(lookup.rows, lookup.width, [&](int64_t begin, int64_t end) {
      auto* dtable = launch.Output<float>(0);
      if (!adds) std::fill(dtable + begin * lookup.width, dtable + end * lookup.width, 0.0F);
      for (int64_t i = 0; i < lookup.ids; ++i) {
        const int64_t row = lookup.Row(launch, i);
        if (row < begin || row >= end || row == padding_row) continue;
        const float* dy = launch.Input<float>(0) + i * lookup.width;
        float* sum = dtable + row * lookup.width;
        ForEachVector(0, lookup.width, [=](auto lanes) {
          lanes.Store(hn::Add(lanes.Load(sum), lanes.Load(dy)), sum);
        });
      }
    });
  };
}

void AddKernels(KernelTable& table) {
  AddKernel(table, ops::kEmbedding, Embedding, {{kF32OrBF16, kIntegers}});
  AddKernel(table, ops::kEmbeddingBackward, EmbeddingBackward, {{kFloats, kIntegers, kFloats}});
}

}  // namespace
}  // namespace troupe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe {
HWY_EXPORT(AddKernels);
void AddEmbeddingKernels(KernelTable& table) { HWY_DYNAMIC_DISPATCH(AddKernels)(table); }
}  // namespace troupe
#endif
