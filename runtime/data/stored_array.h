#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "base/dtype.h"
#include "base/shape.h"
#include "base/status.h"
#include "runtime/data/elements.h"
#include "runtime/data/input_file.h"

namespace troupe {

// Far above any real file, and low enough that no sum or byte count of such arrays overflows.
inline constexpr int64_t kMaxStoredElements = int64_t{1} << 48U;

// Where and how an array lies in a file.
struct StoredArray {
  Encoding encoding;
  Shape shape;
  int64_t offset = 0;
  int64_t bytes = 0;
  bool column_major = false;

  // Refuses a shape that is absurd, or that `bytes` does not hold exactly. Call it before Read.
  absl::Status CheckSize() const;
  // Whether a row's elements lie apart. Read then needs a file that is mapped.
  bool is_scattered() const { return column_major && shape.size() > 1; }
  // Converts the `count` elements that start at row-major position `first`.
  absl::Status Read(const InputFile& file, int64_t first, int64_t count, DType dtype,
                    std::byte* out) const;
};

// As ElementCount, for a shape that comes from a file.
absl::StatusOr<int64_t> CheckedElementCount(const Shape& shape);

// Fails unless `region` lies inside a tensor of shape `whole`.
absl::Status CheckRegion(const Shape& whole, const Region& region);

// The unsigned integer that up to eight bytes spell.
uint64_t LittleEndian(std::string_view bytes);
uint64_t BigEndian(std::string_view bytes);

}  // namespace troupe
