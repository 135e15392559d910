// Functions of one tensor that between them use every op that does not draw random numbers.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "api/creation.h"
#include "api/ops.h"

namespace troupe::api {

inline Shape CaseShape() { return {3, 4}; }

inline Tensor Ids(const Tensor& x, const std::vector<int32_t>& ids, const Shape& shape) {
  return from_values(ids, shape, x.options());
}

inline std::vector<std::pair<std::string, Tensor (*)(const Tensor&)>> OpCases() {
  using X = const Tensor&;
  return {
      {"arithmetic", [](X x) { return -x * x / (3 + x) - pow(x + 2, x); }},
      {"activations",
       [](X x) { return relu(x - 0.1) + gelu(x, true) * silu(x) + tanh(x) * sigmoid(x); }},
      {"functions",
       [](X x) { return log(exp(x) + 1) + sqrt(x + 2) * rsqrt(x + 3) + sin(x) * cos(x); }},
      {"more functions",
       [](X x) {
         return erf(x) * log1p(x + 1.5) + floor(x * 3 + 0.05) + softplus(call("sin", {x}));
       }},
      {"logic",
       [](X x) {
         const Tensor inside = logical_and(less(x, 0.55), greater_equal(x, -0.55));
         const Tensor edge = logical_or(greater(x, 0.9), logical_not(less_equal(-0.9, x)));
         return where(inside, x, 2) + x * cast(not_equal(edge, equal(x, 7)), DType::kF32);
       }},
      {"reductions",
       [](X x) {
         return sum(x, {0}) * mean(x) + max(x, {1}, true) + cumsum(x, 1) +
                cast(argmax(x, 0), DType::kF32);
       }},
      {"shapes",
       [](X x) {
         const Tensor joined = concat({transpose(reshape(x, {4, -1}), {1, 0}), x}, 0);
         return expand(pad(slice(joined, 0, 1, -1), 1, 1, 2, 0.5), {2, -1, -1});
       }},
      {"indexing",
       [](X x) {
         const Tensor part = dynamic_slice(x, 1, Ids(x, {1}, {1}), 2);
         return gather(dynamic_update(x, 1, Ids(x, {2}, {1}), part), 0,
                       Ids(x, {2, 0, 1, 1}, {1, 4}));
       }},
      {"products",
       [](X x) { return einsum("ij,jk,lk->il", {matmul(x, x, {.transpose_b = true}), x, x}); }},
      {"norms",
       [](X x) {
         const Tensor weight = sum(x, {0});
         return softmax(layer_norm(x, weight, weight) + rms_norm(x, weight), 0);
       }},
      {"attention",
       [](X x) {
         const Tensor rows = reshape(embedding(x, Ids(x, {2, 0, 2, 1}, {4})), {2, 1, 2, 4});
         const Tensor turned = rotary(rows, Ids(x, {0, 3}, {2}), 100, true);
         return attention(turned, rows, rows,
                          {.scale = 0.3, .segment_ids = Ids(x, {0, 0, 0, 1}, {2, 2})});
       }},
      {"losses",
       [](X x) {
         const Tensor labels = Ids(x, {3, -1, 0}, {3});
         return cross_entropy(x, labels, {.ignore_index = -1, .label_smoothing = 0.1}) +
                mean_squared_error(x, x * x);
       }},
      {"images",
       [](X x) {
         const Tensor image = reshape(x, {1, 1, 3, 4});
         const Tensor y = conv2d(image, reshape(x, {3, 1, 2, 2}), {.padding = 1});
         return avg_pool2d(y, 2, {.stride = 1}) + max_pool2d(image, {3, 4});
       }},
      {"batch norm",
       [](X x) {
         const Tensor weight = mean(x, {0});
         const Tensor running_mean = from_values<float>({0, 0, 0, 0}, {4}, x.options());
         const Tensor running_variance = from_values<float>({1, 1, 1, 1}, {4}, x.options());
         return batch_norm(x, weight, weight, running_mean, running_variance, {.eps = 0.1});
       }},
  };
}

}  // namespace troupe::api
