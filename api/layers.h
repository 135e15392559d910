// The standard modules. Their parameters have PyTorch's names and shapes.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "api/module.h"
#include "api/ops.h"

namespace troupe::api {

struct LinearOptions {
  bool bias = true;
  std::optional<double> deviation;  // Of the first weights. Unset: 1 / sqrt(3 * inputs).
};

class Linear : public Module {
 public:
  Linear(int64_t inputs, int64_t outputs, const LinearOptions& options = {});

  Tensor& weight;  // [outputs, inputs].
  Tensor& bias;

 private:
  Tensor forward(const Tensor& x) override;
};

struct EmbeddingOptions {
  double deviation = 1;
  std::optional<int64_t> padding_index;  // This row gets no gradient.
};

class Embedding : public Module {
 public:
  Embedding(int64_t rows, int64_t width, const EmbeddingOptions& options = {});

  Tensor& weight;

 private:
  Tensor forward(const Tensor& ids) override;

  std::optional<int64_t> padding_index_;
};

struct LayerNormOptions {
  bool bias = true;
  double eps = 1e-5;
};

class LayerNorm : public Module {
 public:
  explicit LayerNorm(int64_t width, const LayerNormOptions& options = {});

  Tensor& weight;
  Tensor& bias;

 private:
  Tensor forward(const Tensor& x) override;

  double eps_;
};

class RMSNorm : public Module {
 public:
  explicit RMSNorm(int64_t width, double eps = 1e-5);

  Tensor& weight;

 private:
  Tensor forward(const Tensor& x) override;

  double eps_;
};

struct Conv2dOptions {
  Size2d stride = 1;
  Size2d padding = 0;
  Size2d dilation = 1;
  int64_t groups = 1;
  bool bias = true;
  std::optional<double> deviation;  // Unset: as for a Linear over one window.
};

class Conv2d : public Module {
 public:
  Conv2d(int64_t inputs, int64_t outputs, Size2d kernel, const Conv2dOptions& options = {});

  Tensor& weight;
  Tensor& bias;

 private:
  Tensor forward(const Tensor& x) override;

  ConvolutionOptions options_;
};

// Over [samples, channels, ...]. In eval mode it is frozen.
class BatchNorm : public Module {
 public:
  explicit BatchNorm(int64_t channels, const BatchNormOptions& options = {},
                     double first_weight = 1);

  Tensor& weight;
  Tensor& bias;
  Tensor& running_mean;
  Tensor& running_var;

 private:
  Tensor forward(const Tensor& x) override;

  BatchNormOptions options_;
};

class Dropout : public Module {
 public:
  explicit Dropout(double rate) : rate_(rate) {}

 private:
  Tensor forward(const Tensor& x) override;

  double rate_;
};

struct SelfAttentionOptions {
  std::optional<int64_t> key_value_heads;  // Unset: one for each head of queries.
  bool causal = false;
  std::optional<double> rotary_base;  // Unset: no rotary embedding.
  double dropout = 0;
  bool bias = true;
  std::optional<double> deviation;
  std::optional<double> out_deviation;  // Unset: `deviation`.
};

// Multi-head attention over [batch, time, width], with its four projections.
class SelfAttention : public Module {
 public:
  SelfAttention(int64_t width, int64_t heads, const SelfAttentionOptions& options = {});

  using Module::operator();
  // With either mask of `attention`.
  Tensor operator()(const Tensor& x, const Tensor& key_mask, const Tensor& segment_ids = {});

  Linear& q;
  Linear& k;
  Linear& v;
  Linear& out;

 private:
  Tensor forward(const Tensor& x) override { return (*this)(x, {}); }

  int64_t heads_;
  SelfAttentionOptions options_;
};

// A function as a module, as in `Lambda(relu)`.
class Lambda : public Module {
 public:
  explicit Lambda(std::function<Tensor(const Tensor&)> function) : function_(std::move(function)) {}

 private:
  Tensor forward(const Tensor& x) override { return function_(x); }

  std::function<Tensor(const Tensor&)> function_;
};

// Applies its modules in turn. They are named "0", "1" and so on.
class Sequential : public Module {
 public:
  Sequential() = default;
  template <typename... Children>
  explicit Sequential(Children... children) {
    (append(std::move(children)), ...);
  }

  template <typename Child>
  Child& append(Child child) {
    Child& added = add(std::to_string(children_.size()), std::move(child));
    children_.push_back(&added);
    return added;
  }
  const std::vector<Module*>& children() const { return children_; }

 private:
  Tensor forward(const Tensor& x) override;

  std::vector<Module*> children_;
};

}  // namespace troupe::api
