#include "api/module.h"

#include <cmath>
#include <unordered_set>

#include "api/creation.h"
#include "api/internal/state.h"
#include "api/layers.h"
#include "api/scope.h"

namespace troupe::api {
namespace {

void Collect(const ModuleState& module, const std::string& path, bool with_buffers,
             StateDict& tensors) {
  for (const ModuleState::Member& member : module.members) {
    if (member.module != nullptr) {
      Collect(*member.module->state(), JoinNames(path, member.name), with_buffers, tensors);
    } else if (member.tensor.defined() && (with_buffers || !member.is_buffer)) {
      tensors.emplace_back(JoinNames(path, member.name), member.tensor);
    }
  }
}

Tensor NewMember(const std::string& name, const Shape& shape, Init init) {
  absl::StatusOr<SpecPointer> spec = ParseSpec({DType::kF32, shape}, Location(), "");
  if (spec.ok() && init.is_normal && !(init.value >= 0 && std::isfinite(init.value))) {
    spec = Refusal("the deviation must be 0 or more, not ", init.value);
  }
  return spec.ok() ? Deferred(*std::move(spec), init)
                   : Failed(Annotate(spec.status(), absl::StrCat("parameter '", name, "'")));
}

template <typename Place>
absl::Status PlaceAll(const Module& module, const Place& place) {
  for (const auto& [name, tensor] : module.state_dict()) {
    TROUPE_RETURN_IF_ERROR(Annotate(tensor.place(place), name));
  }
  return absl::OkStatus();
}

// The spread of PyTorch's uniform default.
Init ForInputs(std::optional<double> deviation, int64_t inputs) {
  return Init::normal(
      deviation.value_or(1 / std::sqrt(3 * static_cast<double>(std::max<int64_t>(inputs, 1)))));
}

Tensor& Bias(Module& module, int64_t size, bool wanted) {
  Tensor& bias = module.parameter("bias", {size}, Init::constant(0));
  if (!wanted) bias = {};
  return bias;
}

// Bad sizes are refused when the module is called.
int64_t Share(int64_t size, int64_t parts) { return parts > 0 ? size / parts : 0; }

Linear KeysOrValues(int64_t width, int64_t heads, const SelfAttentionOptions& options) {
  return {width,
          Share(width, heads) * options.key_value_heads.value_or(heads),
          {options.bias, options.deviation}};
}

}  // namespace

std::string JoinNames(std::string_view first, std::string_view second) {
  return absl::StrCat(first, first.empty() || second.empty() ? "" : ".", second);
}

std::string ModuleState::Path() const {
  return parent != nullptr ? JoinNames(parent->Path(), name) : "";
}

StateDict ModuleState::Tensors(bool with_buffers) const {
  StateDict tensors;
  Collect(*this, "", with_buffers, tensors);
  return tensors;
}

Module::Module() : state_(std::make_shared<ModuleState>()) {}

Tensor Module::operator()(const Tensor& x) {
  const Scope scope(*this);
  return forward(x);
}

Tensor Module::forward(const Tensor& /*x*/) {
  return OrFailed("forward", Refusal("this module does not define it"));
}

Module& Module::Adopt(std::string name, std::unique_ptr<Module> child) {
  child->state_->name = name;
  child->state_->parent = state_.get();
  state_->members.push_back({.name = std::move(name), .module = std::move(child)});
  return *state_->members.back().module;
}

Tensor& Module::buffer(std::string name, const Shape& shape, Init init) {
  Tensor tensor = NewMember(name, shape, init);
  tensor.state()->owner = state_;
  state_->members.push_back({std::move(name), std::move(tensor), true});
  return state_->members.back().tensor;
}

Tensor& Module::parameter(std::string name, const Shape& shape, Init init) {
  Tensor& tensor = buffer(std::move(name), shape, init);
  state_->members.back().is_buffer = false;
  tensor.set_requires_grad(true).IgnoreError();  // Only a failed tensor refuses, and it says why.
  return tensor;
}

StateDict Module::named_parameters() const {
  StateDict distinct;
  std::unordered_set<const TensorState*> seen;
  for (auto& entry : state_->Tensors(false)) {
    if (seen.insert(entry.second.state().get()).second) distinct.push_back(std::move(entry));
  }
  return distinct;
}

Tensors Module::parameters() const {
  Tensors tensors;
  for (auto& entry : named_parameters()) tensors.push_back(std::move(entry.second));
  return tensors;
}

StateDict Module::state_dict() const { return state_->Tensors(true); }

void Module::zero_grad() const {
  for (const Tensor& tensor : parameters()) tensor.zero_grad();
}

absl::Status Module::to_global(const Placement& placement) { return PlaceAll(*this, placement); }
absl::Status Module::to(Device device) { return PlaceAll(*this, device); }

void Module::train(bool training) {
  state_->training = training;
  for (const ModuleState::Member& member : state_->members) {
    if (member.module != nullptr) member.module->train(training);
  }
}

bool Module::is_training() const { return state_->training; }
void Module::set_recompute(bool recompute) { state_->recompute = recompute; }

Linear::Linear(int64_t inputs, int64_t outputs, const LinearOptions& options)
    : weight(parameter("weight", {outputs, inputs}, ForInputs(options.deviation, inputs))),
      bias(Bias(*this, outputs, options.bias)) {}

Tensor Linear::forward(const Tensor& x) {
  const Tensor y = matmul(x, weight, {.transpose_b = true});
  return bias.defined() ? y + bias : y;
}

Embedding::Embedding(int64_t rows, int64_t width, const EmbeddingOptions& options)
    : weight(parameter("weight", {rows, width}, Init::normal(options.deviation))),
      padding_index_(options.padding_index) {}

Tensor Embedding::forward(const Tensor& ids) { return embedding(weight, ids, padding_index_); }

LayerNorm::LayerNorm(int64_t width, const LayerNormOptions& options)
    : weight(parameter("weight", {width}, Init::constant(1))),
      bias(Bias(*this, width, options.bias)),
      eps_(options.eps) {}

Tensor LayerNorm::forward(const Tensor& x) { return layer_norm(x, weight, bias, eps_); }

RMSNorm::RMSNorm(int64_t width, double eps)
    : weight(parameter("weight", {width}, Init::constant(1))), eps_(eps) {}

Tensor RMSNorm::forward(const Tensor& x) { return rms_norm(x, weight, eps_); }

Conv2d::Conv2d(int64_t inputs, int64_t outputs, Size2d kernel, const Conv2dOptions& options)
    : weight(parameter("weight",
                       {outputs, Share(inputs, options.groups), kernel.height, kernel.width},
                       ForInputs(options.deviation,
                                 Share(inputs, options.groups) * kernel.height * kernel.width))),
      bias(Bias(*this, outputs, options.bias)),
      options_{options.stride, options.padding, options.dilation, options.groups} {}

Tensor Conv2d::forward(const Tensor& x) {
  const Tensor y = conv2d(x, weight, options_);
  return bias.defined() ? y + reshape(bias, {-1, 1, 1}) : y;
}

BatchNorm::BatchNorm(int64_t channels, const BatchNormOptions& options, double first_weight)
    : weight(parameter("weight", {channels}, Init::constant(first_weight))),
      bias(Bias(*this, channels, true)),
      running_mean(buffer("running_mean", {channels}, Init::constant(0))),
      running_var(buffer("running_var", {channels}, Init::constant(1))),
      options_(options) {}

Tensor BatchNorm::forward(const Tensor& x) {
  BatchNormOptions options = options_;
  options.frozen |= !is_training();
  return batch_norm(x, weight, bias, running_mean, running_var, options);
}

Tensor Dropout::forward(const Tensor& x) {
  return is_training() && rate_ != 0 ? dropout(x, rate_) : x;
}

SelfAttention::SelfAttention(int64_t width, int64_t heads, const SelfAttentionOptions& options)
    : q(add("q", Linear(width, width, {options.bias, options.deviation}))),
      k(add("k", KeysOrValues(width, heads, options))),
      v(add("v", KeysOrValues(width, heads, options))),
      out(add("out", Linear(width, width,
                            {options.bias,
                             options.out_deviation ? options.out_deviation : options.deviation}))),
      heads_(heads),
      options_(options) {}

Tensor SelfAttention::operator()(const Tensor& x, const Tensor& key_mask,
                                 const Tensor& segment_ids) {
  const Scope scope(*this);
  if (!x.ok()) return x;
  const int64_t time = x.size(1);
  const int64_t width = x.size(2);
  const int64_t head_width = Share(width, heads_);
  if (x.dim() != 3 || head_width == 0 || head_width * heads_ != width) {
    return OrFailed("attention", Refusal("x must be [batch, time, a multiple of ", heads_,
                                         " heads], not ", ToString(x.shape())));
  }
  const Tensor positions = options_.rotary_base ? arange(time, x.options(DType::kI32)) : Tensor();
  const auto project = [&](Linear& projection, bool turns) {
    const Tensor flat = projection(x);
    const Tensor heads =
        transpose(reshape(flat, {-1, time, flat.size(2) / head_width, head_width}), {0, 2, 1, 3});
    return turns && options_.rotary_base ? rotary(heads, positions, *options_.rotary_base) : heads;
  };
  const Tensor queries = project(q, true);
  const Tensor keys = project(k, true);
  const Tensor values = project(v, false);
  const Tensor y = attention(queries, keys, values,
                             {.causal = options_.causal,
                              .dropout = is_training() ? options_.dropout : 0,
                              .key_mask = key_mask,
                              .segment_ids = segment_ids});
  return out(reshape(transpose(y, {0, 2, 1, 3}), {-1, time, width}));
}

Tensor Sequential::forward(const Tensor& x) {
  Tensor y = x;
  for (Module* child : children_) y = (*child)(y);
  return y;
}

}  // namespace troupe::api
