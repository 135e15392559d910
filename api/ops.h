// The ops of docs/ops.md, which says what each computes. An op is local or global as its inputs
// are.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>

#include "api/tensor.h"

namespace troupe::api {

// A tensor, or a number that takes the dtype and the place of the tensor beside it.
struct Argument {
  // NOLINTBEGIN(google-explicit-constructor)
  Argument(const Tensor& value) : tensor(&value) {}
  template <typename Number>
    requires std::is_arithmetic_v<Number>
  Argument(Number value) : number(static_cast<double>(value)) {}
  // NOLINTEND(google-explicit-constructor)

  const Tensor* tensor = nullptr;
  double number = 0;
};

Tensor cast(const Tensor& x, DType dtype);

Tensor operator+(Argument a, Argument b);
Tensor operator-(Argument a, Argument b);
Tensor operator*(Argument a, Argument b);
Tensor operator/(Argument a, Argument b);
Tensor operator-(const Tensor& x);
Tensor pow(Argument a, Argument b);

Tensor less(Argument a, Argument b);
Tensor less_equal(Argument a, Argument b);
Tensor greater(Argument a, Argument b);
Tensor greater_equal(Argument a, Argument b);
Tensor equal(Argument a, Argument b);
Tensor not_equal(Argument a, Argument b);
Tensor logical_and(const Tensor& a, const Tensor& b);
Tensor logical_or(const Tensor& a, const Tensor& b);
Tensor logical_not(const Tensor& x);
// Two numbers are F32.
Tensor where(const Tensor& condition, Argument a, Argument b);

Tensor relu(const Tensor& x);
Tensor gelu(const Tensor& x, bool approximate_with_tanh = false);
Tensor silu(const Tensor& x);
Tensor tanh(const Tensor& x);
Tensor sigmoid(const Tensor& x);
Tensor exp(const Tensor& x);
Tensor log(const Tensor& x);
Tensor sqrt(const Tensor& x);
Tensor rsqrt(const Tensor& x);
Tensor sin(const Tensor& x);
Tensor cos(const Tensor& x);
Tensor erf(const Tensor& x);
Tensor log1p(const Tensor& x);
Tensor floor(const Tensor& x);
Tensor softplus(const Tensor& x);

// Any op that has no attributes, by its name in a job, as in `call("erf", {x})`.
Tensor call(std::string_view op, const Tensors& inputs);

// No axes: all of them.
Tensor sum(const Tensor& x, const Shape& axes = {}, bool keep_dims = false);
Tensor mean(const Tensor& x, const Shape& axes = {}, bool keep_dims = false);
Tensor max(const Tensor& x, const Shape& axes = {}, bool keep_dims = false);
Tensor argmax(const Tensor& x, int64_t axis, bool keep_dims = false);
Tensor cumsum(const Tensor& x, int64_t axis);

// Write the batch axis as -1 in a job that `troupe` is to evaluate or generate with.
Tensor reshape(const Tensor& x, const Shape& shape);
Tensor transpose(const Tensor& x, const Shape& permutation);
Tensor slice(const Tensor& x, int64_t axis, int64_t start, int64_t stop);
Tensor concat(const Tensors& parts, int64_t axis);
Tensor expand(const Tensor& x, const Shape& shape);
Tensor pad(const Tensor& x, int64_t axis, int64_t before, int64_t after, double value = 0);

Tensor gather(const Tensor& x, int64_t axis, const Tensor& indices);
Tensor dynamic_slice(const Tensor& x, int64_t axis, const Tensor& start, int64_t size);
Tensor dynamic_update(const Tensor& x, int64_t axis, const Tensor& start, const Tensor& part);
Tensor sample(const Tensor& logits, double temperature = 1, int64_t top_k = 0);

struct MatmulOptions {
  bool transpose_a = false;
  bool transpose_b = false;
};
Tensor matmul(const Tensor& a, const Tensor& b, const MatmulOptions& options = {});
Tensor einsum(std::string_view equation, const Tensors& operands);

Tensor softmax(const Tensor& x, int64_t axis = -1);
Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                  double eps = 1e-5);
Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps = 1e-5);
Tensor embedding(const Tensor& table, const Tensor& ids,
                 std::optional<int64_t> padding_index = std::nullopt);
Tensor rotary(const Tensor& x, const Tensor& positions, double base = 10000,
              bool interleaved = false);
Tensor dropout(const Tensor& x, double rate);

struct AttentionOptions {
  bool causal = false;
  std::optional<double> scale;
  double dropout = 0;
  Tensor key_mask;
  Tensor segment_ids;
};
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v,
                 const AttentionOptions& options = {});

struct CrossEntropyOptions {
  int64_t ignore_index = -100;
  double label_smoothing = 0;
  bool per_token = false;
};
Tensor cross_entropy(const Tensor& logits, const Tensor& labels,
                     const CrossEntropyOptions& options = {});
Tensor mean_squared_error(const Tensor& a, const Tensor& b);

// A size along both axes of an image, or one for each.
struct Size2d {
  // NOLINTNEXTLINE(google-explicit-constructor)
  Size2d(int64_t both) : height(both), width(both) {}
  Size2d(int64_t height, int64_t width) : height(height), width(width) {}

  int64_t height;
  int64_t width;
};

struct ConvolutionOptions {
  Size2d stride = 1;
  Size2d padding = 0;
  Size2d dilation = 1;
  int64_t groups = 1;
};
Tensor conv2d(const Tensor& x, const Tensor& weight, const ConvolutionOptions& options = {});

struct PoolOptions {
  std::optional<Size2d> stride;  // Unset: the kernel.
  Size2d padding = 0;
};
Tensor max_pool2d(const Tensor& x, Size2d kernel, const PoolOptions& options = {});
Tensor avg_pool2d(const Tensor& x, Size2d kernel, const PoolOptions& options = {});

struct BatchNormOptions {
  double eps = 1e-5;
  double momentum = 0.1;
  bool per_rank = false;
  bool frozen = false;  // Use the running values, rather than update them in place.
};
Tensor batch_norm(const Tensor& x, const Tensor& weight, const Tensor& bias,
                  const Tensor& running_mean, const Tensor& running_variance,
                  const BatchNormOptions& options = {});

}  // namespace troupe::api
