// After Goto and van de Geijn, "Anatomy of high-performance matrix multiplication", 2008. A block
// of b is packed into panels that stay in the second-level cache, and a few rows of a at a time
// pass over them. Training has products with few rows or a transposed a, on which oneDNN's float32
// code waits for memory; here the next blocks are prefetched during the arithmetic.

#include "runtime/cpu/gemm.h"

#include <algorithm>
#include <array>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/gemm.cc"
#include "hwy/foreach_target.h"
#include "runtime/cpu/small_matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace troupe::HWY_NAMESPACE {
namespace {

constexpr int64_t kBlockDepth = 256;
constexpr int64_t kBlockColumns = 256;
constexpr int64_t kBlockRows = 48;  // Of a. It is a multiple of every kTileRows.
constexpr int64_t kLineBytes = 64;
// The extra row keeps the panels out of one another's cache sets.
constexpr int64_t kPanelFloats = (kBlockDepth + 1) * kTileColumns;
constexpr int64_t kResultFloats = 192 * kBlockColumns;

struct Scratch {
  std::array<float, kBlockColumns / kTileColumns * kPanelFloats> b;
  std::array<float, (kBlockRows + 1) * kBlockDepth> a;
  std::array<float, kResultFloats> y;  // For sums that cannot be made where they belong.
};
static_assert(sizeof(Scratch) <= kProductThreadBytes);

struct Matrix {
  FloatPointer data;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  // At most so many rows and columns, from these on. It may be empty.
  Matrix Block(int64_t row, int64_t column, int64_t most_rows, int64_t most_columns) const {
    if (row >= rows || column >= columns) return {};
    return {data + (row * row_stride + column * column_stride), std::min(most_rows, rows - row),
            std::min(most_columns, columns - column), row_stride, column_stride};
  }
};

// Asks for a block's cache lines, a few at a time.
class Prefetcher {
 public:
  Prefetcher() = default;
  // It takes about `turns` calls of Next to ask for all.
  Prefetcher(const Matrix& block, int64_t turns) {
    const int64_t element = block.data.is_bf16 ? 2 : 4;
    const bool by_rows = block.column_stride == 1;
    run_ = static_cast<const std::byte*>(block.data.data);
    runs_ = by_rows ? block.rows : block.columns;
    run_bytes_ = (by_rows ? block.columns : block.rows) * element;
    stride_ = (by_rows ? block.row_stride : block.column_stride) * element;
    lines_ = DivideRoundingUp(runs_ * DivideRoundingUp(run_bytes_, kLineBytes), turns);
  }

  HWY_INLINE void Next() {
    for (int64_t line = 0; line < lines_ && runs_ > 0; ++line) {
      __builtin_prefetch(run_ + offset_, 0, 2);
      if ((offset_ += kLineBytes) < run_bytes_) continue;
      offset_ = 0;
      run_ += stride_;
      --runs_;
    }
  }

 private:
  const std::byte* run_ = nullptr;
  int64_t runs_ = 0;
  int64_t run_bytes_ = 0;
  int64_t stride_ = 0;
  int64_t lines_ = 0;
  int64_t offset_ = 0;
};

// Four elements into each 128 bits of a vector, from places that are `stride` apart.
template <typename Tag, typename T>
HWY_INLINE hn::Vec<Tag> LoadFours(Tag tag, const T* from, int64_t stride) {
  if constexpr (hn::MaxLanes(Tag()) > 4) {
    const hn::Half<Tag> half;
    const T* upper = from + static_cast<int64_t>(hn::MaxLanes(half) / 4) * stride;
    return hn::Combine(tag, LoadFours(half, upper, stride), LoadFours(half, from, stride));
  } else if constexpr (std::is_same_v<T, float>) {
    return hn::LoadU(tag, from);
  } else {
    const auto halves = hn::LoadU(hn::Rebind<uint16_t, Tag>(), from);
    return hn::BitCast(tag, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<Tag>(), halves)));
  }
}

// Writes `depth` rows of a panel, a multiple of 4, for a vector's worth of b's columns.
template <typename T>
void TransposeIntoPanel(const T* from, int64_t column_stride, int64_t depth, float* panel) {
  const FloatTag tag;
  for (int64_t k = 0; k < depth; k += 4, panel += 4 * kTileColumns) {
    const auto load = [&](int column) {
      return LoadFours(tag, from + column * column_stride + k, 4 * column_stride);
    };
    const Floats low_even = hn::InterleaveLower(tag, load(0), load(2));
    const Floats low_odd = hn::InterleaveLower(tag, load(1), load(3));
    const Floats high_even = hn::InterleaveUpper(tag, load(0), load(2));
    const Floats high_odd = hn::InterleaveUpper(tag, load(1), load(3));
    hn::StoreU(hn::InterleaveLower(tag, low_even, low_odd), tag, panel);
    hn::StoreU(hn::InterleaveUpper(tag, low_even, low_odd), tag, panel + kTileColumns);
    hn::StoreU(hn::InterleaveLower(tag, high_even, high_odd), tag, panel + 2 * kTileColumns);
    hn::StoreU(hn::InterleaveUpper(tag, high_even, high_odd), tag, panel + 3 * kTileColumns);
  }
}

// Each panel is [depth, kTileColumns].
void PackB(const Matrix b, float* panels) {
  const auto top_of = [=](uint64_t column) {
    return panels + column / kTileColumns * kPanelFloats + column % kTileColumns;
  };
  if (b.column_stride == 1) {
    for (int64_t k = 0; k < b.rows; ++k) {
      ForEachVector(0, b.columns, [&](auto lanes) {
        hn::StoreU(lanes.Load(b.data + k * b.row_stride), FloatTag(),
                   top_of(lanes.first) + k * kTileColumns);
      });
    }
    return;
  }
  for (int64_t first = 0; first < b.columns; first += kLanes<float>) {
    const int64_t count = std::min(kLanes<float>, b.columns - first);
    const int64_t depth = count == kLanes<float> ? b.rows / 4 * 4 : 0;
    const FloatPointer from = b.data + first * b.column_stride;
    float* top = top_of(first);
    if (from.is_bf16) {
      TransposeIntoPanel(from.halves(), b.column_stride, depth, top);
    } else {
      TransposeIntoPanel(from.floats(), b.column_stride, depth, top);
    }
    for (int64_t k = depth; k < b.rows; ++k) {
      for (int64_t i = 0; i < count; ++i) top[k * kTileColumns + i] = from[i * b.column_stride + k];
    }
  }
}

void CopyRows(const Matrix& from, const Matrix& to) {
  for (int64_t row = 0; row < from.rows; ++row) {
    CopyFloats(from.data + row * from.row_stride, from.columns, to.data + row * to.row_stride);
  }
}

// Turns a transposed a into runs of kTileRows rows, each [depth, kTileRows] and kBlockDepth deep.
// A vector has more lanes than a run has rows, and the next store overwrites the rest.
void PackTransposedA(const Matrix a, float* packed) {
  for (int64_t row = 0; row < a.rows; row += kTileRows) {
    float* to = packed + row * kBlockDepth;
    const FloatPointer from = a.data + row;
    const Lanes<float, false> rest = {0, std::min(kLanes<float>, a.rows - row)};
    for (int64_t k = 0; k < a.columns; ++k, to += kTileRows) {
      // Reading past the block is safe while another of its columns follows in memory.
      const bool whole = (a.columns - 1 - k) * a.column_stride >= kLanes<float>;
      const FloatPointer column = from + k * a.column_stride;
      hn::StoreU(whole ? Lanes<float, true>().Load(column) : rest.Load(column), FloatTag(), to);
    }
  }
}

// For a few rows of a, and all the panels of a block of b.
template <int kRows, bool kPaired>
HWY_NOINLINE HWY_FLATTEN void MultiplyPanels(SmallMatmul product, Prefetcher& next_a,
                                             Prefetcher& next_b) {
  for (; product.columns >= kTileColumns; product.columns -= kTileColumns) {
    next_a.Next();
    next_b.Next();
    for (int row = 0; row < kRows; ++row)
      __builtin_prefetch(product.y + row * product.y_row_stride);
    MultiplyTile<kRows, 2, kPaired>(product, 0, Lanes<float, true>());
    product.b += kPanelFloats;
    product.y += kTileColumns;
  }
  ForEachVector(0, product.columns,
                [&](auto lanes) { MultiplyTile<kRows, 1, kPaired>(product, 0, lanes); });
}

// For a block of a, the packed block of b, and those rows of an F32 y.
template <bool kPaired>
void MultiplyBlock(Matrix a, const Matrix& y, bool accumulate, Scratch& scratch, Prefetcher next_a,
                   Prefetcher& next_b) {
  const bool transposed = a.column_stride != 1;
  if (transposed) {
    PackTransposedA(a, scratch.a.data());
    for (int64_t row = 0; kPaired && row < a.rows; row += kTileRows) {
      float* run = &scratch.a[row * kBlockDepth];
      PairRows(run, kTileRows, a.columns, kLanes<float>, run, kTileRows);
    }
  } else if (kPaired || a.data.is_bf16) {
    const Matrix packed = {{scratch.a.data()}, a.rows, a.columns, kBlockDepth};
    if (!kPaired) CopyRows(a, packed);
    for (int64_t row = 0; kPaired && row < a.rows; ++row)
      PairNeighbours(a.data + row * a.row_stride, a.columns, &scratch.a[row * kBlockDepth]);
    a = packed;
  }
  ForEachRunOfRows(0, a.rows, [&]<int kRows>(int64_t row) {
    const int64_t within = row % kTileRows;
    MultiplyPanels<kRows, kPaired>(
        {.columns = y.columns,
         .depth = kPaired ? DivideRoundingUp(a.columns, 2) : a.columns,
         .a = transposed ? &scratch.a[(row - within) * kBlockDepth + within]
                         : a.data.floats() + row * a.row_stride,
         .a_row_stride = transposed ? 1 : a.row_stride,
         .a_depth_stride = transposed ? kTileRows : 1,
         .b = scratch.b.data(),
         .b_row_stride = kTileColumns,
         .y = y.data.floats() + row * y.row_stride,
         .y_row_stride = y.row_stride,
         .accumulate = accumulate},
        next_a, next_b);
  });
}

// The length of `count` nearly equal pieces that cover `size`.
int64_t PieceOf(int64_t size, int64_t count, int64_t multiple) {
  return RoundUp(DivideRoundingUp(size, count), multiple);
}

// On one thread, into an F32 y.
void MultiplyAlone(const Matrix& a, const Matrix& b, const Matrix& y, bool accumulate, bool rounds,
                   Scratch& scratch) {
  const int64_t depth = PieceOf(b.rows, DivideRoundingUp(b.rows, kBlockDepth), 4);
  const int64_t width =
      PieceOf(b.columns, DivideRoundingUp(b.columns, kBlockColumns), kTileColumns);
  const int64_t panels = width / kTileColumns;
  const auto multiply = rounds ? MultiplyBlock<true> : MultiplyBlock<false>;
  for (int64_t column = 0; column < b.columns; column += width) {
    for (int64_t k = 0; k < b.rows; k += depth) {
      const Matrix block = b.Block(k, column, depth, width);
      PackB(block, scratch.b.data());
      for (int64_t first = 0; rounds && first < block.columns; first += kTileColumns) {
        float* panel = &scratch.b[first / kTileColumns * kPanelFloats];
        PairRows(panel, kTileColumns, block.rows, kTileColumns, panel, kTileColumns);
      }
      const bool deeper = k + depth < b.rows;
      const int64_t next_k = deeper ? k + depth : 0;
      Prefetcher next_b(b.Block(next_k, deeper ? column : column + width, depth, width),
                        DivideRoundingUp(a.rows, kTileRows) * panels);
      for (int64_t row = 0; row < a.rows; row += kBlockRows) {
        const Matrix next_a = row + kBlockRows < a.rows
                                  ? a.Block(row + kBlockRows, k, kBlockRows, depth)
                                  : a.Block(0, next_k, kBlockRows, depth);
        multiply(a.Block(row, k, kBlockRows, depth), y.Block(row, column, kBlockRows, width),
                 accumulate || k > 0, scratch, {next_a, kBlockRows / kTileRows * panels}, next_b);
      }
    }
  }
}

Matrix InScratch(const Matrix& y, Scratch& scratch) {
  return {{scratch.y.data()}, y.rows, y.columns, y.columns};
}

// A small y, such as a narrow layer's gradient, has no tiles to share out, but a long sum.
void MultiplyInDepthParts(const Matrix& a, const Matrix& b, const Matrix& y, bool accumulate,
                          bool rounds, int parts, absl::FunctionRef<Scratch&(int)> scratch_of) {
  RunParts(parts, [&](int part) {
    const int64_t first = b.rows * part / parts;
    const int64_t depth = b.rows * (part + 1) / parts - first;
    MultiplyAlone(a.Block(0, first, a.rows, depth), b.Block(first, 0, depth, b.columns),
                  InScratch(y, scratch_of(part)), false, rounds, scratch_of(part));
  });
  for (int64_t row = 0; row < y.rows; ++row) {
    const FloatPointer to = y.data + row * y.row_stride;
    ForEachVector(0, y.columns, [&](auto lanes) {
      Floats sum = accumulate ? lanes.Load(to) : Splat(0.0F);
      for (int part = 0; part < parts; ++part) {
        sum = hn::Add(sum, lanes.Load(&scratch_of(part).y[row * y.columns]));
      }
      lanes.Store(sum, to);
    });
  }
}

// The rows and columns of the tiles of y that threads take. Each packs its own blocks, so tiles are
// as large as an even share allows.
std::pair<int64_t, int64_t> TileOf(const ProductShape& shape, int parts) {
  constexpr int64_t kMostRows = 2064;
  constexpr int64_t kEnoughTilesEach = 8;
  const bool in_scratch = shape.y.dtype == DType::kBF16;
  int64_t down = DivideRoundingUp(shape.m, in_scratch ? kResultFloats / kBlockColumns : kMostRows);
  int64_t across = DivideRoundingUp(shape.n, in_scratch ? kBlockColumns : 8 * kBlockColumns);
  for (int64_t tiles = shape.batch * down * across;
       tiles % parts != 0 && tiles < kEnoughTilesEach * parts;
       tiles = shape.batch * down * across) {
    ++(shape.m / down > shape.n / across ? down : across);
  }
  return {PieceOf(shape.m, down, kTileRows), PieceOf(shape.n, across, kTileColumns)};
}

void MultiplyOnTeam(const ProductShape& shape, const void* a_data, const void* b_data, void* y_data,
                    std::span<std::byte> workspace) {
  const auto matrices = [&](int64_t index) {
    const auto matrix = [&](const void* data, const MatrixLayout& layout, int64_t rows,
                            int64_t columns) {
      const FloatPointer first = {const_cast<void*>(data), layout.dtype == DType::kBF16};
      return Matrix{first + index * layout.batch_stride, rows, columns, layout.row_stride,
                    layout.column_stride};
    };
    return std::array{matrix(a_data, shape.a, shape.m, shape.k),
                      matrix(b_data, shape.b, shape.k, shape.n),
                      matrix(y_data, shape.y, shape.m, shape.n)};
  };
  const auto scratch_of = [&](int part) -> Scratch& {
    return *reinterpret_cast<Scratch*>(&workspace[part * kProductThreadBytes]);
  };
  const int64_t results = shape.batch * shape.m * shape.n;
  const int parts = std::min(PartsFor(results, DivideRoundingUp(shape.k, kTileColumns)),
                             static_cast<int>(workspace.size() / kProductThreadBytes));
  if (parts > 1 && shape.batch == 1 && results <= kResultFloats &&
      shape.k >= parts * std::max({shape.m, shape.n, kBlockDepth})) {
    const auto [a, b, y] = matrices(0);
    return MultiplyInDepthParts(a, b, y, shape.accumulate, shape.rounds, parts, scratch_of);
  }
  const auto [rows, columns] = TileOf(shape, parts);
  const int64_t down = DivideRoundingUp(shape.m, rows);
  const int64_t across = DivideRoundingUp(shape.n, columns);
  RunTasks(shape.batch * down * across, parts, [&](int64_t tile, int part) {
    const auto [a, b, whole] = matrices(tile / across / down);
    const int64_t row = tile / across % down * rows;
    const int64_t column = tile % across * columns;
    const Matrix y = whole.Block(row, column, rows, columns);
    const Matrix sums = y.data.is_bf16 ? InScratch(y, scratch_of(part)) : y;
    if (y.data.is_bf16 && shape.accumulate) CopyRows(y, sums);
    MultiplyAlone(a.Block(row, 0, rows, shape.k), b.Block(0, column, shape.k, columns), sums,
                  shape.accumulate, shape.rounds, scratch_of(part));
    if (y.data.is_bf16) CopyRows(sums, y);
  });
}

}  // namespace
}  // namespace troupe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe {
HWY_EXPORT(MultiplyOnTeam);
void MultiplyInBlocks(const ProductShape& shape, const void* a, const void* b, void* y,
                      std::span<std::byte> workspace) {
  if (shape.y.column_stride == 1)
    return HWY_DYNAMIC_DISPATCH(MultiplyOnTeam)(shape, a, b, y, workspace);
  const ProductShape transposed = {shape.n,
                                   shape.m,
                                   shape.k,
                                   shape.b.Transposed(),
                                   shape.a.Transposed(),
                                   shape.y.Transposed(),
                                   shape.accumulate,
                                   shape.batch,
                                   shape.rounds};
  HWY_DYNAMIC_DISPATCH(MultiplyOnTeam)(transposed, b, a, y, workspace);
}
}  // namespace troupe
#endif
