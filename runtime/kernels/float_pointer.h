// Operands that are stored as F32 or BF16. Kernels compute in float either way.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "runtime/device/kernel.h"
#include "runtime/device/random.h"

namespace troupe {

inline constexpr uint16_t kBF16Nan = 0x7FC0;

TROUPE_HOST_DEVICE inline float FromBF16(uint16_t bits) {
  return std::bit_cast<float>(uint32_t{bits} << 16U);
}

// Rounds to the nearest BF16, and ties to even.
TROUPE_HOST_DEVICE inline uint16_t ToBF16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return kBF16Nan;
  return static_cast<uint16_t>((bits + 0x7FFFU + (bits >> 16U & 1U)) >> 16U);
}

// A pointer to either. Null stands for an optional operand that is not there.
struct FloatPointer {
  void* data = nullptr;
  bool is_bf16 = false;

  TROUPE_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  TROUPE_HOST_DEVICE float* floats() const { return static_cast<float*>(data); }
  TROUPE_HOST_DEVICE uint16_t* halves() const { return static_cast<uint16_t*>(data); }

  TROUPE_HOST_DEVICE FloatPointer operator+(int64_t count) const {
    return {static_cast<std::byte*>(data) + count * (is_bf16 ? 2 : 4), is_bf16};
  }
  TROUPE_HOST_DEVICE float operator[](int64_t index) const {
    return is_bf16 ? FromBF16(halves()[index]) : floats()[index];
  }
  TROUPE_HOST_DEVICE void Set(int64_t index, float value) const {
    if (is_bf16) {
      halves()[index] = ToBF16(value);
    } else {
      floats()[index] = value;
    }
  }
};

// Remembers which of a kernel's first 32 inputs and outputs are BF16.
class FloatOperands {
 public:
  explicit FloatOperands(const KernelSpec& spec)
      : inputs_(BF16Bits(spec.inputs)), outputs_(BF16Bits(spec.outputs)) {}

  FloatPointer Input(const Launch& launch, size_t index) const {
    return {launch.inputs[index], (inputs_ >> index & 1U) != 0};
  }
  FloatPointer Output(const Launch& launch, size_t index) const {
    return {launch.outputs[index], (outputs_ >> index & 1U) != 0};
  }

  // Each is null if the op lacks the operand.
  FloatPointer Input(const Launch& launch, ops::OptionalInput input) const {
    return input ? Input(launch, input.index) : FloatPointer();
  }
  FloatPointer Output(const Launch& launch, ops::OptionalOutput output) const {
    return output ? Output(launch, output.index) : FloatPointer();
  }

 private:
  static uint32_t BF16Bits(const std::vector<Operand>& operands) {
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
