// Operands that are stored as F32 or BF16. Kernels compute in float either way.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "runtime/device/kernel.h"
#include "runtime/device/random.h"

namespace troupe {

inline constexpr uint16_t kNarrowNan = 0x7FC0;

TROUPE_HOST_DEVICE inline float Widen(uint16_t bits) {
  return std::bit_cast<float>(uint32_t{bits} << 16U);
}

// Rounds to the nearest BF16, and ties to even.
TROUPE_HOST_DEVICE inline uint16_t Narrow(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return kNarrowNan;
  return static_cast<uint16_t>((bits + 0x7FFFU + (bits >> 16U & 1U)) >> 16U);
}

// A pointer to either. Null stands for an optional operand that is not there.
struct Reals {
  void* data = nullptr;
  bool narrow = false;

  TROUPE_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  TROUPE_HOST_DEVICE float* floats() const { return static_cast<float*>(data); }
  TROUPE_HOST_DEVICE uint16_t* halves() const { return static_cast<uint16_t*>(data); }

  TROUPE_HOST_DEVICE Reals operator+(int64_t count) const {
    return {static_cast<std::byte*>(data) + count * (narrow ? 2 : 4), narrow};
  }
  TROUPE_HOST_DEVICE float operator[](int64_t index) const {
    return narrow ? Widen(halves()[index]) : floats()[index];
  }
  TROUPE_HOST_DEVICE void Set(int64_t index, float value) const {
    if (narrow) {
      halves()[index] = Narrow(value);
    } else {
      floats()[index] = value;
    }
  }
};

// Remembers which of a kernel's first 32 inputs and outputs are BF16.
class RealOperands {
 public:
  explicit RealOperands(const KernelSpec& spec)
      : inputs_(NarrowBits(spec.inputs)), outputs_(NarrowBits(spec.outputs)) {}

  Reals Input(const Launch& launch, size_t index) const {
    return {launch.inputs[index], (inputs_ >> index & 1U) != 0};
  }
  Reals Output(const Launch& launch, size_t index) const {
    return {launch.outputs[index], (outputs_ >> index & 1U) != 0};
  }

 private:
  static uint32_t NarrowBits(const std::vector<Operand>& operands) {
    uint32_t bits = 0;
    for (size_t index = 0; index < operands.size() && index < 32; ++index) {
      if (operands[index].dtype == DType::kBF16) bits |= 1U << index;
    }
    return bits;
  }

  uint32_t inputs_;
  uint32_t outputs_;
};

}  // namespace troupe
