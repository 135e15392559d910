#include "runtime/data/stored_array.h"

#include <algorithm>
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
  const int64_t present = std::ssize(bytes);
  if (present < needed) {
    return Refusal("is truncated: shape ", ToString(shape), " needs ", needed,
                   " bytes of data, but there are ", present);
  }
  if (present > needed) {
    return Refusal("has ", present - needed, " stray bytes after the data of shape ",
                   ToString(shape));
  }
  return absl::OkStatus();
}

absl::Status StoredArray::Read(int64_t first, int64_t count, DType dtype, std::byte* out) const {
  const auto* data = reinterpret_cast<const std::byte*>(bytes.data());
  const bool strided = column_major && shape.size() > 1;
  while (count > 0) {
    // In column-major order only the elements along the last axis are evenly spaced.
    const int64_t length = strided ? std::min(count, shape.back() - (first % shape.back())) : count;
    const int64_t offset = strided ? ColumnMajorOffset(shape, first) : first;
    const int64_t stride = strided ? ElementCount(shape) / shape.back() : 1;
    if (const std::optional<Misfit> misfit = ConvertElements(
            encoding, data + (offset * SizeOf(encoding.type)), stride, length, dtype, out)) {
      const int64_t row_size = shape.empty() ? 1 : ElementCount(shape) / shape.front();
      return Refusal("row ", (first + misfit->index) / row_size, " has the value ", misfit->value,
                     ", which ", NameOf(dtype), " cannot hold exactly");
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
