// Vector loops that deal with an array's tail, so that a kernel states its arithmetic once.

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>

#include "base/shape.h"
#include "runtime/cpu/parallel.h"
#include "runtime/kernels/float_pointer.h"

// Highway includes this file once for each instruction set, and flips the guard in between.
#if defined(TROUPE_RUNTIME_CPU_LOOPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TROUPE_RUNTIME_CPU_LOOPS_INL_H
#undef TROUPE_RUNTIME_CPU_LOOPS_INL_H
#else
#define TROUPE_RUNTIME_CPU_LOOPS_INL_H
#endif

#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using Floats = hn::Vec<FloatTag>;

// A constant, because the build leaves out the instruction sets whose vectors have no fixed size.
template <typename T>
inline constexpr int64_t kLanes = hn::MaxLanes(hn::ScalableTag<T>());
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <typename T>
HWY_INLINE auto Splat(T value) {
  return hn::Set(hn::ScalableTag<T>(), value);
}

using HalfTag = hn::Rebind<uint16_t, FloatTag>;
using WordTag = hn::RebindToUnsigned<FloatTag>;

// As FromBF16 and ToBF16 in runtime/kernels/float_pointer.h.
HWY_INLINE Floats WidenLanes(hn::Vec<HalfTag> halves) {
  return hn::BitCast(FloatTag(), hn::ShiftLeft<16>(hn::PromoteTo(WordTag(), halves)));
}
HWY_INLINE hn::Vec<WordTag> RoundedBits(Floats values) {
  const auto bits = hn::BitCast(WordTag(), values);
  const auto bias = hn::Add(hn::And(hn::ShiftRight<16>(bits), Splat(1U)), Splat(0x7FFFU));
  const auto is_nan = hn::RebindMask(WordTag(), hn::IsNaN(values));
  return hn::IfThenElse(is_nan, Splat(uint32_t{kBF16Nan}), hn::ShiftRight<16>(hn::Add(bits, bias)));
}
HWY_INLINE hn::Vec<HalfTag> NarrowLanes(Floats values) {
  return hn::TruncateTo(HalfTag(), RoundedBits(values));
}

// Tails are rare, and inlining these would double the kernels' code.
HWY_NOINLINE inline Floats LoadTail(FloatPointer from, int64_t count) {
  return from.is_bf16 ? WidenLanes(hn::LoadN(HalfTag(), from.halves(), count))
                      : hn::LoadN(FloatTag(), from.floats(), count);
}
HWY_NOINLINE inline void StoreTail(Floats values, FloatPointer to, int64_t count) {
  if (to.is_bf16) {
    hn::StoreN(NarrowLanes(values), HalfTag(), to.halves(), count);
  } else {
    hn::StoreN(values, FloatTag(), to.floats(), count);
  }
}

// One vector's worth of positions in arrays of T: `count` of them, from `first`.
template <typename T, bool kWhole>
struct Lanes {
  using Tag = hn::ScalableTag<T>;
  using Vector = hn::Vec<Tag>;

  int64_t first;
  int64_t count;

  // Lanes past the end read as zero.
  HWY_INLINE Vector Load(const T* array) const {
    return kWhole ? hn::LoadU(Tag(), array + first) : hn::LoadN(Tag(), array + first, count);
  }
  HWY_INLINE void Store(Vector values, T* array) const {
    if constexpr (kWhole) {
      hn::StoreU(values, Tag(), array + first);
    } else {
      hn::StoreN(values, Tag(), array + first, count);
    }
  }
  HWY_INLINE Floats Load(FloatPointer array) const {
    if constexpr (!kWhole) return LoadTail(array + first, count);
    return array.is_bf16 ? WidenLanes(hn::LoadU(HalfTag(), array.halves() + first))
                         : hn::LoadU(FloatTag(), array.floats() + first);
  }
  HWY_INLINE void Store(Floats values, FloatPointer array) const {
    if constexpr (!kWhole) {
      StoreTail(values, array + first, count);
    } else if (array.is_bf16) {
      hn::StoreU(NarrowLanes(values), HalfTag(), array.halves() + first);
    } else {
      hn::StoreU(values, FloatTag(), array.floats() + first);
    }
  }
  // Replaces the lanes past the end.
  HWY_INLINE Vector Fill(Vector values, T filler) const {
    return kWhole ? values : hn::IfThenElse(hn::FirstN(Tag(), count), values, Splat(filler));
  }
};

// Calls visit(lanes) for each vector of positions in [begin, end).
template <typename T = float, typename Visit>
HWY_INLINE HWY_FLATTEN void ForEachVector(int64_t begin, int64_t end, Visit visit) {
  for (; begin + kLanes<T> <= end; begin += kLanes<T>) visit(Lanes<T, true>{begin, kLanes<T>});
  if (begin < end) visit(Lanes<T, false>{begin, end - begin});
}

// As ForEachVector over [0, count), on the whole team.
template <typename T = float, typename Visit>
void ParallelForEachVector(int64_t count, Visit visit) {
  ParallelFor(DivideRoundingUp(count, kLanes<T>), kLanes<T>, [&](int64_t begin, int64_t end) {
    ForEachVector<T>(begin * kLanes<T>, std::min(end * kLanes<T>, count), visit);
  });
}

inline void CopyFloats(FloatPointer from, int64_t count, FloatPointer to) {
  ForEachVector(0, count, [=](auto lanes) { lanes.Store(lanes.Load(from), to); });
}

// The sum of term(lanes) over [begin, end). Short blocks add up in float, and the blocks in double.
template <typename Term>
HWY_INLINE double SumOver(int64_t begin, int64_t end, Term term) {
  constexpr int64_t kBlock = 64 * kLanes<float>;
  double total = 0;
  for (; begin < end; begin += kBlock) {
    Floats sum = Splat(0.0F);
    ForEachVector(begin, std::min(begin + kBlock, end),
                  [&](auto lanes) { sum = hn::Add(sum, lanes.Fill(term(lanes), 0)); });
    total += hn::ReduceSum(FloatTag(), sum);
  }
  return total;
}

struct Addition {
  template <typename T>
  static constexpr T kIdentity = 0;

  template <typename Vector>
  static HWY_INLINE Vector Apply(Vector a, Vector b) {
    return hn::Add(a, b);
  }
};

inline constexpr int64_t kColumnTile = 128;

// Reduces rows [begin, end) of at most kColumnTile columns, which load(row, lanes) reads. Halving
// the rows keeps the rounding error of a long sum small.
template <typename Operation, typename T, typename Load>
void ReduceColumns(int64_t begin, int64_t end, int64_t columns, const Load& load, T* result) {
  constexpr int64_t kRowsAtOnce = 32;
  if (end - begin <= kRowsAtOnce) {
    ForEachVector<T>(0, columns, [&](auto lanes) {
      auto total = Splat(Operation::template kIdentity<T>);
      for (int64_t row = begin; row < end; ++row) total = Operation::Apply(total, load(row, lanes));
      lanes.Store(total, result);
    });
    return;
  }
  const int64_t middle = begin + RoundUp((end - begin) / 2, kRowsAtOnce);
  std::array<T, kColumnTile> rest;
  ReduceColumns<Operation>(begin, middle, columns, load, result);
  ReduceColumns<Operation>(middle, end, columns, load, rest.data());
  ForEachVector<T>(0, columns, [&](auto lanes) {
    lanes.Store(Operation::Apply(lanes.Load(result), lanes.Load(rest.data())), result);
  });
}

}  // namespace troupe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
