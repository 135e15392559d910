#include "api/ops.h"

#include <initializer_list>
#include <string>
#include <utility>

#include "api/creation.h"
#include "api/internal/op.h"

namespace troupe::api {
namespace {

Tensor Call(std::string_view kind, std::initializer_list<Tensor> inputs, Attributes attributes = {},
            bool is_random = false) {
  return Apply({kind, inputs, std::move(attributes), is_random});
}

Attributes::Value Flag(bool value) { return int64_t{value}; }
Shape Both(Size2d size) { return {size.height, size.width}; }

// A number goes where `beside` is.
Tensor AsTensor(Argument argument, const Tensor& beside, DType dtype) {
  if (argument.tensor != nullptr) return *argument.tensor;
  return beside.ok() ? full({}, argument.number, beside.options(dtype)) : beside;
}

Tensor Binary(std::string_view kind, Argument a, Argument b) {
  const Tensor beside = a.tensor ? *a.tensor : b.tensor ? *b.tensor : zeros({});
  if (a.tensor && b.tensor) return Call(kind, {*a.tensor, *b.tensor});
  return Call(kind, {AsTensor(a, beside, beside.dtype()), AsTensor(b, beside, beside.dtype())});
}

Tensor Reduce(std::string_view kind, const Tensor& x, const Shape& axes, bool keep_dims) {
  return Call(kind, {x}, {{"axes", axes}, {"keep_dims", Flag(keep_dims)}});
}

Tensor Pool(std::string_view kind, const Tensor& x, Size2d kernel, const PoolOptions& options) {
  return Call(kind, {x},
              {{"kernel", Both(kernel)},
               {"stride", Both(options.stride.value_or(kernel))},
               {"padding", Both(options.padding)}});
}

}  // namespace

Tensor cast(const Tensor& x, DType dtype) {
  return Call("cast", {x}, {{"to", int64_t{static_cast<uint8_t>(dtype)}}});
}

Tensor operator+(Argument a, Argument b) { return Binary("add", a, b); }
Tensor operator-(Argument a, Argument b) { return Binary("sub", a, b); }
Tensor operator*(Argument a, Argument b) { return Binary("mul", a, b); }
Tensor operator/(Argument a, Argument b) { return Binary("div", a, b); }
Tensor operator-(const Tensor& x) { return Call("neg", {x}); }
Tensor pow(Argument a, Argument b) { return Binary("pow", a, b); }

Tensor less(Argument a, Argument b) { return Binary("less", a, b); }
Tensor less_equal(Argument a, Argument b) { return Binary("less_equal", a, b); }
Tensor greater(Argument a, Argument b) { return Binary("greater", a, b); }
Tensor greater_equal(Argument a, Argument b) { return Binary("greater_equal", a, b); }
Tensor equal(Argument a, Argument b) { return Binary("equal", a, b); }
Tensor not_equal(Argument a, Argument b) { return Binary("not_equal", a, b); }
Tensor logical_and(const Tensor& a, const Tensor& b) { return Call("logical_and", {a, b}); }
Tensor logical_or(const Tensor& a, const Tensor& b) { return Call("logical_or", {a, b}); }
Tensor logical_not(const Tensor& x) { return Call("logical_not", {x}); }

Tensor where(const Tensor& condition, Argument a, Argument b) {
  const DType dtype = a.tensor ? a.tensor->dtype() : b.tensor ? b.tensor->dtype() : DType::kF32;
  return Call("where", {condition, AsTensor(a, condition, dtype), AsTensor(b, condition, dtype)});
}

Tensor relu(const Tensor& x) { return Call("relu", {x}); }
Tensor silu(const Tensor& x) { return Call("silu", {x}); }
Tensor tanh(const Tensor& x) { return Call("tanh", {x}); }
Tensor sigmoid(const Tensor& x) { return Call("sigmoid", {x}); }
Tensor exp(const Tensor& x) { return Call("exp", {x}); }
Tensor log(const Tensor& x) { return Call("log", {x}); }
Tensor sqrt(const Tensor& x) { return Call("sqrt", {x}); }
Tensor rsqrt(const Tensor& x) { return Call("rsqrt", {x}); }
Tensor sin(const Tensor& x) { return Call("sin", {x}); }
Tensor cos(const Tensor& x) { return Call("cos", {x}); }

Tensor gelu(const Tensor& x, bool approximate_with_tanh) {
  return Call("gelu", {x}, {{"tanh", Flag(approximate_with_tanh)}});
}

Tensor sum(const Tensor& x, const Shape& axes, bool keep_dims) {
  return Reduce("sum", x, axes, keep_dims);
}

Tensor mean(const Tensor& x, const Shape& axes, bool keep_dims) {
  return Reduce("mean", x, axes, keep_dims);
}

Tensor max(const Tensor& x, const Shape& axes, bool keep_dims) {
  return Reduce("max", x, axes, keep_dims);
}

Tensor argmax(const Tensor& x, int64_t axis, bool keep_dims) {
  return Call("argmax", {x}, {{"axis", axis}, {"keep_dims", Flag(keep_dims)}});
}

Tensor cumsum(const Tensor& x, int64_t axis) { return Call("cumsum", {x}, {{"axis", axis}}); }

Tensor reshape(const Tensor& x, const Shape& shape) {
  return Call("reshape", {x}, {{"shape", shape}});
}

Tensor transpose(const Tensor& x, const Shape& permutation) {
  return Call("transpose", {x}, {{"perm", permutation}});
}

Tensor slice(const Tensor& x, int64_t axis, int64_t start, int64_t stop) {
  return Call("slice", {x}, {{"axis", axis}, {"start", start}, {"stop", stop}});
}

Tensor concat(const Tensors& parts, int64_t axis) {
  return Apply({"concat", parts, {{"axis", axis}}});
}

Tensor expand(const Tensor& x, const Shape& shape) {
  return Call("expand", {x}, {{"shape", shape}});
}

Tensor pad(const Tensor& x, int64_t axis, int64_t before, int64_t after, double value) {
  return Call("pad", {x}, {{"axis", axis}, {"before", before}, {"after", after}, {"value", value}});
}

Tensor gather(const Tensor& x, int64_t axis, const Tensor& indices) {
  return Call("gather", {x, indices}, {{"axis", axis}});
}

Tensor dynamic_slice(const Tensor& x, int64_t axis, const Tensor& start, int64_t size) {
  return Call("dynamic_slice", {x, start}, {{"axis", axis}, {"size", size}});
}

Tensor dynamic_update(const Tensor& x, int64_t axis, const Tensor& start, const Tensor& part) {
  return Call("dynamic_update", {x, part, start}, {{"axis", axis}});
}

Tensor sample(const Tensor& logits, double temperature, int64_t top_k) {
  return Call("sample", {logits}, {{"temperature", temperature}, {"top_k", top_k}}, true);
}

Tensor matmul(const Tensor& a, const Tensor& b, const MatmulOptions& options) {
  return Call(
      "matmul", {a, b},
      {{"transpose_a", Flag(options.transpose_a)}, {"transpose_b", Flag(options.transpose_b)}});
}

Tensor einsum(std::string_view equation, const Tensors& operands) {
  return Apply({"einsum", operands, {{"equation", std::string(equation)}}});
}

Tensor softmax(const Tensor& x, int64_t axis) { return Call("softmax", {x}, {{"axis", axis}}); }

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps) {
  return bias.defined() ? Call("layer_norm", {x, weight, bias}, {{"eps", eps}})
                        : Call("layer_norm", {x, weight}, {{"eps", eps}});
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps) {
  return Call("rms_norm", {x, weight}, {{"eps", eps}});
}

Tensor embedding(const Tensor& table, const Tensor& ids, std::optional<int64_t> padding_index) {
  Attributes attributes;
  if (padding_index) attributes.Set("padding_index", *padding_index);
  return Call("embedding", {table, ids}, std::move(attributes));
}

Tensor rotary(const Tensor& x, const Tensor& positions, double base, bool interleaved) {
  return Call("rotary", {x, positions}, {{"base", base}, {"interleaved", Flag(interleaved)}});
}

Tensor dropout(const Tensor& x, double rate) {
  return Call("dropout", {x}, {{"rate", rate}}, true);
}

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v,
                 const AttentionOptions& options) {
  Tensors inputs = {q, k, v};
  for (const Tensor& mask : {options.key_mask, options.segment_ids}) {
    if (mask.defined()) inputs.push_back(mask);
  }
  Attributes attributes = {{"causal", Flag(options.causal)},
                           {"dropout", options.dropout},
                           {"key_mask", Flag(options.key_mask.defined())},
                           {"segment_ids", Flag(options.segment_ids.defined())}};
  if (options.scale) attributes.Set("scale", *options.scale);
  return Apply({"attention", inputs, std::move(attributes), options.dropout != 0});
}

Tensor cross_entropy(const Tensor& logits, const Tensor& labels,
                     const CrossEntropyOptions& options) {
  return Call("cross_entropy", {logits, labels},
              {{"ignore_index", options.ignore_index},
               {"label_smoothing", options.label_smoothing},
               {"per_token", Flag(options.per_token)}});
}

Tensor mean_squared_error(const Tensor& a, const Tensor& b) {
  return Call("mean_squared_error", {a, b});
}

Tensor conv2d(const Tensor& x, const Tensor& weight, const ConvolutionOptions& options) {
  return Call("conv2d", {x, weight},
              {{"stride", Both(options.stride)},
               {"padding", Both(options.padding)},
               {"dilation", Both(options.dilation)},
               {"groups", options.groups}});
}

Tensor max_pool2d(const Tensor& x, Size2d kernel, const PoolOptions& options) {
  return Pool("max_pool2d", x, kernel, options);
}

Tensor avg_pool2d(const Tensor& x, Size2d kernel, const PoolOptions& options) {
  return Pool("avg_pool2d", x, kernel, options);
}

Tensor batch_norm(const Tensor& x, const Tensor& weight, const Tensor& bias,
                  const Tensor& running_mean, const Tensor& running_variance,
                  const BatchNormOptions& options) {
  return Call("batch_norm", {x, weight, bias, running_mean, running_variance},
              {{"eps", options.eps},
               {"momentum", options.momentum},
               {"per_rank", Flag(options.per_rank)},
               {"frozen", Flag(options.frozen)}});
}

}  // namespace troupe::api
