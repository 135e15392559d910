// Products of matrices that fit the nearer caches: attention's tiles, and the blocks of gemm.cc.

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

// Highway includes this file once for each instruction set, and flips the guard in between.
#if defined(TROUPE_RUNTIME_CPU_SMALL_MATMUL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TROUPE_RUNTIME_CPU_SMALL_MATMUL_INL_H
#undef TROUPE_RUNTIME_CPU_SMALL_MATMUL_INL_H
#else
#define TROUPE_RUNTIME_CPU_SMALL_MATMUL_INL_H
#endif

#include "hwy/highway.h"
#include "runtime/cpu/loops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE {

// y[rows, columns] = a[rows, depth] b[depth, columns], or that added to y. Each row of b and y is
// contiguous; a has two strides, so that it can be read transposed.
struct SmallMatmul {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  const float* a;
  int64_t a_row_stride;
  int64_t a_depth_stride;
  const float* b;
  int64_t b_row_stride;
  float* y;
  int64_t y_row_stride;
  bool accumulate;
};

// The sums of two vectors of this many rows fill the registers: 32 in AVX-512, and otherwise 16.
// SSE2 also needs some for its products. It is never more than a vector's lanes.
inline constexpr int kTileRows = HWY_TARGET <= HWY_AVX3 ? 12 : HWY_TARGET == HWY_AVX2 ? 6 : 4;
inline constexpr int64_t kTileColumns = 2 * kLanes<float>;

// Calls visit.operator()<count>(first) for runs of at most kRows that cover [first, end).
template <int kRows = kTileRows, typename Visit>
HWY_INLINE void ForEachRunOfRows(int64_t first, int64_t end, const Visit& visit) {
  for (; first + kRows <= end; first += kRows) visit.template operator()<kRows>(first);
  if constexpr (kRows > 1) ForEachRunOfRows<std::bit_floor(kRows - 1U)>(first, end, visit);
}

// For BF16 arithmetic, each float of a and b is a pair of BF16 numbers of neighbouring depth.
template <bool kPaired>
HWY_INLINE Floats AddProducts(Floats a, Floats b, Floats sum) {
  if constexpr (!kPaired) return hn::MulAdd(a, b, sum);
#if HWY_TARGET == HWY_AVX3
  // Highway has it only in a further instruction set, for which every kernel would be compiled.
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  return sum;
#else
  const hn::Repartition<hwy::bfloat16_t, FloatTag> halves;
  return hn::Add(
      sum, hn::WidenMulPairwiseAdd(FloatTag(), hn::BitCast(halves, a), hn::BitCast(halves, b)));
#endif
}

// Makes a row of pairs from each two of `depth` rows. It may write over them.
inline void PairRows(const float* from, int64_t stride, int64_t depth, int64_t width, float* to,
                     int64_t to_stride) {
  for (int64_t k = 0; k < depth; k += 2, from += 2 * stride, to += to_stride) {
    ForEachVector(0, width, [&](auto lanes) {
      const Floats second = k + 1 < depth ? lanes.Load(from + stride) : Splat(0.0F);
      const auto pairs =
          hn::Or(RoundedBits(lanes.Load(from)), hn::ShiftLeft<16>(RoundedBits(second)));
      lanes.Store(hn::BitCast(FloatTag(), pairs), to);
    });
  }
}

// Makes a pair from each two of a row's `depth` elements.
inline void PairNeighbours(FloatPointer from, int64_t depth, float* to) {
  to[(depth - 1) / 2] = 0;
  CopyFloats(from, depth, {to, true});
}

// Computes kRows rows of kVectors vectors from `lanes`, with every sum in a register.
template <int kRows, int kVectors, bool kPaired>
HWY_INLINE void MultiplyTile(const SmallMatmul& product, int64_t first_row, auto lanes) {
  constexpr int64_t kStep = kLanes<float>;
  const float* a = product.a + first_row * product.a_row_stride;
  const float* b = product.b;
  float* y = product.y + first_row * product.y_row_stride;
  Floats sums[kRows * kVectors];  // NOLINT(modernize-avoid-c-arrays): keeps vector alignment.
#pragma GCC unroll 32
  for (Floats& sum : sums) sum = Splat(0.0F);
#pragma GCC unroll 2
  for (int64_t k = 0; k < product.depth;
       ++k, a += product.a_depth_stride, b += product.b_row_stride) {
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i] = AddProducts<kPaired>(Splat(a[i / kVectors * product.a_row_stride]),
                                     lanes.Load(b + i % kVectors * kStep), sums[i]);
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) {
    float* to = y + i / kVectors * product.y_row_stride + i % kVectors * kStep;
    lanes.Store(product.accumulate ? hn::Add(lanes.Load(to), sums[i]) : sums[i], to);
  }
}

template <int kVectors, bool kPaired>
HWY_INLINE void MultiplyColumns(const SmallMatmul& product, auto lanes) {
  ForEachRunOfRows(0, product.rows, [&]<int kRows>(int64_t row) {
    MultiplyTile<kRows, kVectors, kPaired>(product, row, lanes);
  });
}

template <bool kPaired = false>
HWY_FLATTEN void Multiply(const SmallMatmul& arguments) {
  const SmallMatmul product = arguments;  // A copy, which stores through y cannot change.
  int64_t column = 0;
  for (; column + kTileColumns <= product.columns; column += kTileColumns) {
    MultiplyColumns<2, kPaired>(product, Lanes<float, true>{column, kLanes<float>});
  }
  ForEachVector(column, product.columns,
                [&](auto lanes) { MultiplyColumns<1, kPaired>(product, lanes); });
}

inline constexpr int64_t kMostRoundedRows = 64;

// With the factors rounded to BF16. One of a's strides is 1.
inline void MultiplyRounded(const SmallMatmul& product) {
  constexpr int64_t kSide = kMostRoundedRows;
  if (product.depth == 0) return Multiply(product);
  HWY_ALIGN std::array<float, kSide * kSide / 2> a;
  HWY_ALIGN std::array<float, kSide * kSide / 2> b;
  const bool by_rows = product.a_depth_stride == 1;
  for (int64_t k = 0; k < product.depth; k += kSide) {
    const int64_t depth = std::min(kSide, product.depth - k);
    float* from = const_cast<float*>(product.a) + k * product.a_depth_stride;
    if (!by_rows) PairRows(from, product.a_depth_stride, depth, product.rows, a.data(), kSide);
    for (int64_t row = 0; by_rows && row < product.rows; ++row)
      PairNeighbours({from + row * product.a_row_stride}, depth, &a[row * kSide / 2]);
    for (int64_t column = 0; column < product.columns; column += kSide) {
      const int64_t columns = std::min(kSide, product.columns - column);
      PairRows(product.b + k * product.b_row_stride + column, product.b_row_stride, depth, columns,
               b.data(), kSide);
      Multiply<true>({product.rows, columns, DivideRoundingUp(depth, 2), a.data(),
                      by_rows ? kSide / 2 : 1, by_rows ? 1 : kSide, b.data(), kSide,
                      product.y + column, product.y_row_stride, product.accumulate || k > 0});
    }
  }
}

}  // namespace troupe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
