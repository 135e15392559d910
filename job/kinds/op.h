// An op is a kind and that kind's attributes. The compiler, the plan and every device's kernels
// share these types, so this folder uses no generated code and compiles under nvcc.
//
// The other headers here declare the kinds and say what each computes, as "inputs -> outputs" with
// optional operands in brackets. docs/kernels.md has the rules that hold for all of them.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <type_traits>
#include <typeinfo>
#include <utility>

#include "base/dtype.h"
#include "base/shape.h"

namespace troupe {

struct TensorType {
  DType dtype = DType::kF32;
  Shape shape;

  int64_t bytes() const { return ElementCount(shape) * SizeOf(dtype); }
  bool operator==(const TensorType&) const = default;
};

// A handle on a kind of op. Handles compare by a hash of their name rather than by address, because
// the CUDA plug-in has its own copy of each.
class OpKind {
 public:
  constexpr OpKind() = default;

  static constexpr uint64_t IdOf(std::string_view name) {
    uint64_t hash = 0xCBF29CE484222325;  // FNV-1a.
    for (const char letter : name) hash = (hash ^ static_cast<uint8_t>(letter)) * 0x100000001B3;
    return hash;
  }

  constexpr uint64_t id() const { return id_; }
  // For messages, plans and traces.
  constexpr std::string_view name() const { return name_; }
  constexpr bool operator==(const OpKind& other) const { return id_ == other.id_; }

 protected:
  constexpr explicit OpKind(const char* name) : id_(IdOf(name)), name_(name) {}

 private:
  uint64_t id_ = 0;
  const char* name_ = "";
};

class Op;

namespace ops {

// The attributes of a kind that has none.
struct Plain {};

// The handle of a kind whose attributes are an `Attributes`. Calling it makes an op, as in
// `ops::kMatmul({.transpose_b = true})`.
template <typename Attributes>
class Kind : public OpKind {
 public:
  constexpr explicit Kind(const char* name) : OpKind(name) {}
  Op operator()(Attributes attributes) const;
};

// An attribute that names an operand which an op may lack. It holds the operand's position, so no
// reader works that out from which other operands are there. Optional operands follow the others.
struct OptionalInput {
  int index = -1;
  constexpr explicit operator bool() const { return index >= 0; }
};
struct OptionalOutput {
  int index = -1;
  constexpr explicit operator bool() const { return index >= 0; }
};

// Where an op's random numbers come from. The element at row-major position i of the whole step's
// tensor takes word i % 4 of `Philox(key, i / 4, step)`; see runtime/device/random.h.
struct Random {
  uint64_t key = 0;
  // Above 1, the whole step's tensor is cut into this many parts along the axis. The op's logical
  // tensor is `span` of them, starting with the part that the launch's micro-batch number names.
  int64_t micro_batches = 1;
  int64_t micro_batch_axis = 0;
  int64_t span = 1;
};

// What the job allows a kernel that multiplies.
struct MathMode {
  bool tf32 = false;              // It may round its factors to TF32.
  bool nondeterministic = false;  // It may add in any order.
  bool bf16 = false;              // It may round them to BF16, though they are stored in F32.
};

// The attributes of the kinds that work along one axis and need nothing else.
struct Axis {
  int64_t axis = 0;
};

}  // namespace ops

// Copies are cheap, because they share the attributes until one is edited.
class Op {
 public:
  // No op. Passes mark the nodes that they remove with this.
  Op() = default;
  // NOLINTNEXTLINE(google-explicit-constructor): a kind without attributes is a whole op.
  Op(ops::Kind<ops::Plain> kind) : kind_(kind) {}
  template <typename Attributes>
  Op(ops::Kind<Attributes> kind, std::type_identity_t<Attributes> attributes) : kind_(kind) {
    if constexpr (!std::is_same_v<Attributes, ops::Plain>) {
      type_ = &typeid(Attributes);
      attributes_ = std::make_shared<Attributes>(std::move(attributes));
    }
  }

  explicit operator bool() const { return kind_ != OpKind(); }
  OpKind kind() const { return kind_; }
  std::string_view name() const { return kind_.name(); }
  // Whether it is of any of these kinds.
  template <typename... Kinds>
  bool Is(const Kinds&... kinds) const {
    return ((kind_.id() == kinds.id()) || ...);
  }

  // Whether it is a copy of the other, and neither has been edited since.
  bool IsCopyOf(const Op& other) const {
    return kind_ == other.kind_ && attributes_ == other.attributes_;
  }

  // The attributes, or null if the kind has another struct of them.
  template <typename Attributes>
  const Attributes* If() const {
    const bool holds = type_ != nullptr && *type_ == typeid(Attributes);
    return holds ? static_cast<const Attributes*>(attributes_.get()) : nullptr;
  }
  // The same for a caller that knows the kind. Asking for another struct is a bug, and aborts.
  template <typename Attributes>
  const Attributes& As() const {
    const auto* attributes = If<Attributes>();
    if (attributes == nullptr) AbortOnWrongAttributes(typeid(Attributes));
    return *attributes;
  }
  // This op's own copy of them, to be changed before the op is next copied or edited.
  template <typename Attributes>
  Attributes& Edit() {
    const auto copy = std::make_shared<Attributes>(As<Attributes>());
    attributes_ = copy;
    return *copy;
  }

 private:
  [[noreturn]] void AbortOnWrongAttributes(const std::type_info& wanted) const;

  OpKind kind_;
  const std::type_info* type_ = nullptr;
  std::shared_ptr<const void> attributes_;
};

template <typename Attributes>
Op ops::Kind<Attributes>::operator()(Attributes attributes) const {
  return {*this, std::move(attributes)};
}

}  // namespace troupe
