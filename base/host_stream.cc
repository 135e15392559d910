#include "base/host_stream.h"

#include <hwy/base.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace troupe {
namespace {

class ReachedEvent final : public Event {
 public:
  absl::Status Synchronize() override { return absl::OkStatus(); }
};

// Adds in a block on the stack, which lets `total` be any of the terms.
template <typename T, typename Wide = T>
void SumTerms(void* total, std::span<const void* const> terms, int64_t count) {
  constexpr int64_t kBlock = 1024;
  std::array<Wide, kBlock> block;
  const auto widen = [](T value) { return hwy::ConvertScalarTo<Wide>(value); };
  for (int64_t first = 0; first < count; first += kBlock) {
    const int64_t length = std::min(kBlock, count - first);
    const T* head = static_cast<const T*>(terms[0]) + first;
    std::transform(head, head + length, block.begin(), widen);
    for (const void* term : terms.subspan(1)) {
      const T* values = static_cast<const T*>(term) + first;
      for (int64_t i = 0; i < length; ++i) block[i] += widen(values[i]);
    }
    std::transform(block.begin(), block.begin() + length, static_cast<T*>(total) + first,
                   [](Wide sum) { return hwy::ConvertScalarTo<T>(sum); });
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Event>> HostStream::NewEvent() {
  return std::make_unique<ReachedEvent>();
}

absl::Status HostStream::Copy(void* to, const void* from, int64_t bytes) {
  if (bytes > 0 && to != from) std::memcpy(to, from, bytes);
  return absl::OkStatus();
}

absl::Status HostStream::Sum(void* total, std::span<const void* const> terms, int64_t count,
                             DType dtype) {
  switch (dtype) {
    case DType::kF32:
      SumTerms<float>(total, terms, count);
      return absl::OkStatus();
    case DType::kBF16:
      SumTerms<hwy::bfloat16_t, float>(total, terms, count);
      return absl::OkStatus();
    case DType::kI32:  // Unsigned, so that overflow wraps.
      SumTerms<uint32_t>(total, terms, count);
      return absl::OkStatus();
    case DType::kI64:
      SumTerms<uint64_t>(total, terms, count);
      return absl::OkStatus();
    default:
      return absl::UnimplementedError(absl::StrCat("cannot sum ", NameOf(dtype), " values"));
  }
}

}  // namespace troupe
