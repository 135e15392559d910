// New tensors. None of these sends anything, and no logical value depends on the layout.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "api/tensor.h"

namespace troupe::api {

Tensor full(const Shape& shape, double value, const TensorOptions& options = {});
Tensor zeros(const Shape& shape, const TensorOptions& options = {});
Tensor ones(const Shape& shape, const TensorOptions& options = {});
Tensor arange(double start, double stop, double step = 1, const TensorOptions& options = {});
Tensor arange(int64_t stop, const TensorOptions& options = {});
// Standard normal draws, which depend on the seed and on how many such calls came before.
Tensor randn(const Shape& shape, const TensorOptions& options = {});

// The tensor of which `local` is this rank's shard, with its dtype. Without `shape`, all shards
// must be equally large, and a rank outside the placement gives a tensor of that size too.
Tensor from_local(const Tensor& local, const TensorOptions& options,
                  const std::optional<Shape>& shape = std::nullopt);

// Every rank gives all elements of the logical tensor, in row-major order, and keeps its shard. The
// dtype is that of the values, whatever the options say.
Tensor from_values(DType dtype, std::span<const std::byte> values, const Shape& shape,
                   const TensorOptions& options = {});
template <Element T>
Tensor from_values(const std::vector<T>& values, const Shape& shape,
                   const TensorOptions& options = {}) {
  return from_values(kDTypeOf<T>, std::as_bytes(std::span(values)), shape, options);
}

}  // namespace troupe::api
