#include "api/ops.h"

#include <initializer_list>
#include <string>
#include <utility>

#include "api/creation.h"
#include "api/internal/op.h"
#include "api/internal/state.h"

namespace troupe::api {
namespace {

using Kind = proto::Op::KindCase;

Tensor Call(Kind kind, std::initializer_list<Tensor> inputs,
            const google::protobuf::Message* attributes = nullptr, bool is_random = false) {
  return Apply({kind, inputs, attributes, is_random});
}

void Assign(google::protobuf::RepeatedField<int64_t>* field, const Shape& values) {
  field->Assign(values.begin(), values.end());
}
Shape Both(Size2d size) { return {size.height, size.width}; }

// A number goes where `beside` is.
Tensor AsTensor(Argument argument, const Tensor& beside, DType dtype) {
  if (argument.tensor != nullptr) return *argument.tensor;
  return beside.ok() ? full({}, argument.number, beside.options(dtype)) : beside;
}

Tensor Binary(Kind kind, Argument a, Argument b) {
  const Tensor beside = a.tensor ? *a.tensor : b.tensor ? *b.tensor : zeros({});
  if (a.tensor && b.tensor) return Call(kind, {*a.tensor, *b.tensor});
  return Call(kind, {AsTensor(a, beside, beside.dtype()), AsTensor(b, beside, beside.dtype())});
}

Tensor Reduce(Kind kind, const Tensor& x, const Shape& axes, bool keep_dims) {
  proto::Reduce attributes;
  Assign(attributes.mutable_axes(), axes);
  attributes.set_keep_dims(keep_dims);
  return Call(kind, {x}, &attributes);
}

Tensor Pool(Kind kind, const Tensor& x, Size2d kernel, const PoolOptions& options) {
  proto::Pool2d attributes;
  Assign(attributes.mutable_kernel(), Both(kernel));
  Assign(attributes.mutable_stride(), Both(options.stride.value_or(kernel)));
  Assign(attributes.mutable_padding(), Both(options.padding));
  return Call(kind, {x}, &attributes);
}

}  // namespace

Tensor cast(const Tensor& x, DType dtype) {
  proto::Cast attributes;
  attributes.set_to(static_cast<proto::DType>(dtype));
  return Call(proto::Op::kCast, {x}, &attributes);
}

Tensor operator+(Argument a, Argument b) { return Binary(proto::Op::kAdd, a, b); }
Tensor operator-(Argument a, Argument b) { return Binary(proto::Op::kSub, a, b); }
Tensor operator*(Argument a, Argument b) { return Binary(proto::Op::kMul, a, b); }
Tensor operator/(Argument a, Argument b) { return Binary(proto::Op::kDiv, a, b); }
Tensor operator-(const Tensor& x) { return Call(proto::Op::kNeg, {x}); }
Tensor pow(Argument a, Argument b) { return Binary(proto::Op::kPow, a, b); }

Tensor less(Argument a, Argument b) { return Binary(proto::Op::kLess, a, b); }
Tensor less_equal(Argument a, Argument b) { return Binary(proto::Op::kLessEqual, a, b); }
Tensor greater(Argument a, Argument b) { return Binary(proto::Op::kGreater, a, b); }
Tensor greater_equal(Argument a, Argument b) { return Binary(proto::Op::kGreaterEqual, a, b); }
Tensor equal(Argument a, Argument b) { return Binary(proto::Op::kEqual, a, b); }
Tensor not_equal(Argument a, Argument b) { return Binary(proto::Op::kNotEqual, a, b); }
Tensor logical_and(const Tensor& a, const Tensor& b) {
  return Call(proto::Op::kLogicalAnd, {a, b});
}
Tensor logical_or(const Tensor& a, const Tensor& b) { return Call(proto::Op::kLogicalOr, {a, b}); }
Tensor logical_not(const Tensor& x) { return Call(proto::Op::kLogicalNot, {x}); }

Tensor where(const Tensor& condition, Argument a, Argument b) {
  const DType dtype = a.tensor ? a.tensor->dtype() : b.tensor ? b.tensor->dtype() : DType::kF32;
  return Call(proto::Op::kWhere,
              {condition, AsTensor(a, condition, dtype), AsTensor(b, condition, dtype)});
}

Tensor relu(const Tensor& x) { return Call(proto::Op::kRelu, {x}); }
Tensor silu(const Tensor& x) { return Call(proto::Op::kSilu, {x}); }
Tensor tanh(const Tensor& x) { return Call(proto::Op::kTanh, {x}); }
Tensor sigmoid(const Tensor& x) { return Call(proto::Op::kSigmoid, {x}); }
Tensor exp(const Tensor& x) { return Call(proto::Op::kExp, {x}); }
Tensor log(const Tensor& x) { return Call(proto::Op::kLog, {x}); }
Tensor sqrt(const Tensor& x) { return Call(proto::Op::kSqrt, {x}); }
Tensor rsqrt(const Tensor& x) { return Call(proto::Op::kRsqrt, {x}); }
Tensor sin(const Tensor& x) { return Call(proto::Op::kSin, {x}); }
Tensor cos(const Tensor& x) { return Call(proto::Op::kCos, {x}); }
Tensor erf(const Tensor& x) { return Call(proto::Op::kErf, {x}); }
Tensor log1p(const Tensor& x) { return Call(proto::Op::kLog1P, {x}); }
Tensor floor(const Tensor& x) { return Call(proto::Op::kFloor, {x}); }
Tensor softplus(const Tensor& x) { return Call(proto::Op::kSoftplus, {x}); }

Tensor call(std::string_view op, const Tensors& inputs) {
  const auto* field = proto::Op::descriptor()->FindFieldByName(std::string(op));
  if (field == nullptr || field->real_containing_oneof() == nullptr) {
    return OrFailed("call", Refusal("there is no op '", op, "'"));
  }
  if (field->message_type() != proto::Plain::descriptor()) {
    return OrFailed("call", Refusal("'", op, "' has attributes; use its own function"));
  }
  if (inputs.empty()) return OrFailed("call", Refusal("'", op, "' needs inputs"));
  return Apply({static_cast<Kind>(field->number()), inputs});
}

Tensor gelu(const Tensor& x, bool approximate_with_tanh) {
  proto::Gelu attributes;
  attributes.set_tanh(approximate_with_tanh);
  return Call(proto::Op::kGelu, {x}, &attributes);
}

Tensor sum(const Tensor& x, const Shape& axes, bool keep_dims) {
  return Reduce(proto::Op::kSum, x, axes, keep_dims);
}

Tensor mean(const Tensor& x, const Shape& axes, bool keep_dims) {
  return Reduce(proto::Op::kMean, x, axes, keep_dims);
}

Tensor max(const Tensor& x, const Shape& axes, bool keep_dims) {
  return Reduce(proto::Op::kMax, x, axes, keep_dims);
}

Tensor argmax(const Tensor& x, int64_t axis, bool keep_dims) {
  proto::Argmax attributes;
  attributes.set_axis(axis);
  attributes.set_keep_dims(keep_dims);
  return Call(proto::Op::kArgmax, {x}, &attributes);
}

Tensor cumsum(const Tensor& x, int64_t axis) {
  proto::Axis attributes;
  attributes.set_axis(axis);
  return Call(proto::Op::kCumsum, {x}, &attributes);
}

Tensor reshape(const Tensor& x, const Shape& shape) {
  proto::Reshape attributes;
  Assign(attributes.mutable_shape(), shape);
  return Call(proto::Op::kReshape, {x}, &attributes);
}

Tensor transpose(const Tensor& x, const Shape& permutation) {
  proto::Transpose attributes;
  Assign(attributes.mutable_perm(), permutation);
  return Call(proto::Op::kTranspose, {x}, &attributes);
}

Tensor slice(const Tensor& x, int64_t axis, int64_t start, int64_t stop) {
  proto::Slice attributes;
  attributes.set_axis(axis);
  attributes.set_start(start);
  attributes.set_stop(stop);
  return Call(proto::Op::kSlice, {x}, &attributes);
}

Tensor concat(const Tensors& parts, int64_t axis) {
  proto::Axis attributes;
  attributes.set_axis(axis);
  return Apply({proto::Op::kConcat, parts, &attributes});
}

Tensor expand(const Tensor& x, const Shape& shape) {
  proto::Expand attributes;
  Assign(attributes.mutable_shape(), shape);
  return Call(proto::Op::kExpand, {x}, &attributes);
}

Tensor pad(const Tensor& x, int64_t axis, int64_t before, int64_t after, double value) {
  proto::Pad attributes;
  attributes.set_axis(axis);
  attributes.set_before(before);
  attributes.set_after(after);
  attributes.set_value(value);
  return Call(proto::Op::kPad, {x}, &attributes);
}

Tensor gather(const Tensor& x, int64_t axis, const Tensor& indices) {
  proto::Axis attributes;
  attributes.set_axis(axis);
  return Call(proto::Op::kGather, {x, indices}, &attributes);
}

Tensor dynamic_slice(const Tensor& x, int64_t axis, const Tensor& start, int64_t size) {
  proto::DynamicSlice attributes;
  attributes.set_axis(axis);
  attributes.set_size(size);
  return Call(proto::Op::kDynamicSlice, {x, start}, &attributes);
}

Tensor dynamic_update(const Tensor& x, int64_t axis, const Tensor& start, const Tensor& part) {
  proto::Axis attributes;
  attributes.set_axis(axis);
  return Call(proto::Op::kDynamicUpdate, {x, part, start}, &attributes);
}

Tensor sample(const Tensor& logits, double temperature, int64_t top_k) {
  proto::Sample attributes;
  attributes.set_temperature(temperature);
  attributes.set_top_k(top_k);
  return Call(proto::Op::kSample, {logits}, &attributes, true);
}

Tensor matmul(const Tensor& a, const Tensor& b, const MatmulOptions& options) {
  proto::Matmul attributes;
  attributes.set_transpose_a(options.transpose_a);
  attributes.set_transpose_b(options.transpose_b);
  return Call(proto::Op::kMatmul, {a, b}, &attributes);
}

Tensor einsum(std::string_view equation, const Tensors& operands) {
  proto::Einsum attributes;
  attributes.set_equation(equation);
  return Apply({proto::Op::kEinsum, operands, &attributes});
}

Tensor softmax(const Tensor& x, int64_t axis) {
  proto::Axis attributes;
  attributes.set_axis(axis);
  return Call(proto::Op::kSoftmax, {x}, &attributes);
}

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps) {
  proto::Norm attributes;
  attributes.set_eps(eps);
  return bias.defined() ? Call(proto::Op::kLayerNorm, {x, weight, bias}, &attributes)
                        : Call(proto::Op::kLayerNorm, {x, weight}, &attributes);
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps) {
  proto::Norm attributes;
  attributes.set_eps(eps);
  return Call(proto::Op::kRmsNorm, {x, weight}, &attributes);
}

Tensor embedding(const Tensor& table, const Tensor& ids, std::optional<int64_t> padding_index) {
  proto::Embedding attributes;
  if (padding_index) attributes.set_padding_index(*padding_index);
  return Call(proto::Op::kEmbedding, {table, ids}, &attributes);
}

Tensor rotary(const Tensor& x, const Tensor& positions, double base, bool interleaved) {
  proto::Rotary attributes;
  attributes.set_base(base);
  attributes.set_interleaved(interleaved);
  return Call(proto::Op::kRotary, {x, positions}, &attributes);
}

Tensor dropout(const Tensor& x, double rate) {
  proto::Dropout attributes;
  attributes.set_rate(rate);
  return Call(proto::Op::kDropout, {x}, &attributes, true);
}

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v,
                 const AttentionOptions& options) {
  Tensors inputs = {q, k, v};
  for (const Tensor& mask : {options.key_mask, options.segment_ids}) {
    if (mask.defined()) inputs.push_back(mask);
  }
  proto::Attention attributes;
  attributes.set_causal(options.causal);
  attributes.set_dropout(options.dropout);
  attributes.set_key_mask(options.key_mask.defined());
  attributes.set_segment_ids(options.segment_ids.defined());
  if (options.scale) attributes.set_scale(*options.scale);
  return Apply({proto::Op::kAttention, inputs, &attributes, options.dropout != 0});
}

Tensor cross_entropy(const Tensor& logits, const Tensor& labels,
                     const CrossEntropyOptions& options) {
  proto::CrossEntropy attributes;
  attributes.set_ignore_index(options.ignore_index);
  attributes.set_label_smoothing(options.label_smoothing);
  attributes.set_per_token(options.per_token);
  return Call(proto::Op::kCrossEntropy, {logits, labels}, &attributes);
}

Tensor mean_squared_error(const Tensor& a, const Tensor& b) {
  return Call(proto::Op::kMeanSquaredError, {a, b});
}

Tensor conv2d(const Tensor& x, const Tensor& weight, const ConvolutionOptions& options) {
  // In the schema, 0 stands for the default.
  if (options.groups == 0)
    return OrFailed("conv2d", Refusal("cannot cut the channels into 0 groups"));
  proto::Conv2d attributes;
  Assign(attributes.mutable_stride(), Both(options.stride));
  Assign(attributes.mutable_padding(), Both(options.padding));
  Assign(attributes.mutable_dilation(), Both(options.dilation));
  attributes.set_groups(options.groups);
  return Call(proto::Op::kConv2D, {x, weight}, &attributes);
}

Tensor max_pool2d(const Tensor& x, Size2d kernel, const PoolOptions& options) {
  return Pool(proto::Op::kMaxPool2D, x, kernel, options);
}

Tensor avg_pool2d(const Tensor& x, Size2d kernel, const PoolOptions& options) {
  return Pool(proto::Op::kAvgPool2D, x, kernel, options);
}

Tensor batch_norm(const Tensor& x, const Tensor& weight, const Tensor& bias,
                  const Tensor& running_mean, const Tensor& running_variance,
                  const BatchNormOptions& options) {
  proto::BatchNorm attributes;
  attributes.set_eps(options.eps);
  attributes.set_momentum(options.momentum);
  attributes.set_per_rank(options.per_rank);
  attributes.set_frozen(options.frozen);
  return Call(proto::Op::kBatchNorm, {x, weight, bias, running_mean, running_variance},
              &attributes);
}

}  // namespace troupe::api
