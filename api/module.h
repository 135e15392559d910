#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "api/state_dict.h"
#include "api/tensor.h"

namespace troupe::api {

// A parameter's first value.
struct Init {
  static Init constant(double value) { return {false, value}; }
  static Init normal(double deviation) { return {true, deviation}; }

  bool is_normal = false;
  double value = 0;
};

struct ModuleState;

// A part of a model, which owns its parameters and the modules inside it:
//
//   struct Mlp : Module {
//     Linear& up = add("up", Linear(64, 256));
//     Linear& down = add("down", Linear(256, 64));
//     Tensor forward(const Tensor& x) override { return down(gelu(up(x))); }
//   };
class Module {
 public:
  Module();
  Module(Module&&) = default;
  Module& operator=(Module&&) = delete;
  virtual ~Module() = default;

  // Runs `forward` in this module's scope.
  Tensor operator()(const Tensor& x);

  // Each of these returns a reference that lives as long as the module, also after it is moved.
  template <typename Child>
  Child& add(std::string name, Child child) {
    return static_cast<Child&>(Adopt(std::move(name), std::make_unique<Child>(std::move(child))));
  }
  // F32 and on the CPU until placed elsewhere. It gets its memory and its value at its first use,
  // from the seed and its full name. Assigning another parameter to the reference ties the two.
  Tensor& parameter(std::string name, const Shape& shape, Init init);
  // The same for a tensor that no optimiser updates.
  Tensor& buffer(std::string name, const Shape& shape, Init init);

  // Each parameter once, under its first name, as in "blocks.3.mlp.up.weight".
  StateDict named_parameters() const;
  Tensors parameters() const;
  // Parameters and buffers under all their names.
  StateDict state_dict() const;
  void zero_grad() const;

  // Places every parameter and buffer, as B. Tensor::place then shards single ones.
  absl::Status to_global(const Placement& placement);
  absl::Status to(Device device);

  // For this module and those inside it.
  void train(bool training = true);
  void eval() { train(false); }
  bool is_training() const;
  // See ScopeOptions::recompute.
  void set_recompute(bool recompute);

  // For the library.
  const std::shared_ptr<ModuleState>& state() const { return state_; }

 protected:
  // A module that only holds others need not have one.
  virtual Tensor forward(const Tensor& x);

 private:
  Module& Adopt(std::string name, std::unique_ptr<Module> child);

  std::shared_ptr<ModuleState> state_;
};

}  // namespace troupe::api
