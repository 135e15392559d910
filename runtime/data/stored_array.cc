#include "runtime/data/stored_array.h"

#include <algorithm>
#include <array>
#include <optional>
#include <ranges>

namespace troupe {
namespace {

int64_t ColumnMajorOffset(const Shape& shape, int64_t position) {
  int64_t offset = 0;
  for (const int64_t size : std::views::reverse(shape)) {
    offset = (offset * size) + (position % size);
    position /= size;
  }
  return offset;
}

}  // namespace

absl::Status StoredArray::CheckSize() const {
  TROUPE_ASSIGN_OR_RETURN(const int64_t count, CheckedElementCount(shape));
  const int64_t needed = count * SizeOf(encoding.type);
  if (bytes < needed) {
    return Refusal("is truncated: shape ", ToString(shape), " needs ", needed,
                   " bytes of data, but there are ", bytes);
  }
  if (bytes > needed) {
    return Refusal("has ", bytes - needed, " stray bytes after the data of shape ",
                   ToString(shape));
  }
  return absl::OkStatus();
}

absl::Status StoredArray::Read(const InputFile& file, int64_t first, int64_t count, DType dtype,
                               std::byte* out) const {
  const int64_t size = SizeOf(encoding.type);
  if (!is_scattered() && IsStoredAs(encoding, dtype)) {
    return file.ReadAt(offset + (first * size), count * size, out);
  }
  std::string_view contents;
  if (is_scattered()) {
    TROUPE_ASSIGN_OR_RETURN(contents, file.Contents());
  }
  std::array<std::byte, size_t{32} << 10U> buffer;
  while (count > 0) {
    const std::byte* from = buffer.data();
    int64_t length = std::min(count, std::ssize(buffer) / size);
    int64_t stride = 1;
    if (is_scattered()) {
      // In column-major order only the elements along the last axis are evenly spaced.
      from = reinterpret_cast<const std::byte*>(contents.data()) + offset +
             (ColumnMajorOffset(shape, first) * size);
      length = std::min(count, shape.back() - (first % shape.back()));
      stride = ElementCount(shape) / shape.back();
    } else {
      TROUPE_RETURN_IF_ERROR(file.ReadAt(offset + (first * size), length * size, buffer.data()));
    }
    if (const std::optional<Misfit> misfit =
            ConvertElements(encoding, from, stride, length, dtype, out)) {
      const int64_t row_size = shape.empty() ? 1 : ElementCount(shape) / shape.front();
      return Refusal("row ", (first + misfit->index) / row_size, " has the value ", misfit->value,
                     ", which ", NameOf(dtype), " cannot hold", IsInteger(dtype) ? " exactly" : "");
    }
    first += length;
    count -= length;
    out += length * SizeOf(dtype);
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> CheckedElementCount(const Shape& shape) {
  // Empty axes count as one here, so that the product of any of the sizes is safe too.
  int64_t room = kMaxStoredElements;
  for (const int64_t size : shape) {
    if (size < 0 || size > room) return Refusal("has the impossible shape ", ToString(shape));
    room /= std::max<int64_t>(size, 1);
  }
  return ElementCount(shape);
}

absl::Status CheckRegion(const Shape& whole, const Region& region) {
  bool inside = region.start.size() == whole.size() && region.shape.size() == whole.size();
  for (size_t axis = 0; inside && axis < whole.size(); ++axis) {
    inside = region.start[axis] >= 0 && region.shape[axis] >= 0 &&
             region.shape[axis] <= whole[axis] - region.start[axis];
  }
  if (inside) return absl::OkStatus();
  return absl::OutOfRangeError(absl::StrCat("a region of shape ", ToString(region.shape), " at ",
                                            ToString(region.start), " is not inside ",
                                            ToString(whole)));
}

uint64_t LittleEndian(std::string_view bytes) {
  uint64_t value = 0;
  for (const uint8_t byte : std::views::reverse(bytes)) value = (value << 8U) | byte;
  return value;
}

uint64_t BigEndian(std::string_view bytes) {
  uint64_t value = 0;
  for (const uint8_t byte : bytes) value = (value << 8U) | byte;
  return value;
}

}  // namespace troupe
