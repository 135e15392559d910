#pragma once

#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "runtime/device/kernel.h"

namespace troupe {

// A set of dtypes, one bit each.
using DTypeSet = uint32_t;

constexpr DTypeSet Only(DType dtype) { return 1U << static_cast<unsigned>(dtype); }
inline constexpr DTypeSet kFloats = Only(DType::kF32);
inline constexpr DTypeSet kF32OrBF16 = kFloats | Only(DType::kBF16);
inline constexpr DTypeSet kIntegers = Only(DType::kI32) | Only(DType::kI64);
inline constexpr DTypeSet kNumbers = kFloats | kIntegers;
inline constexpr DTypeSet kAnyDType = ~0U;

// The dtypes that a kernel takes at each position. The last entry also serves all later operands.
struct OperandTypes {
  std::vector<DTypeSet> inputs = {kFloats};
  std::vector<DTypeSet> outputs = {kFloats};
};

// One device's kernels by kind. Each family of kernels has a function that adds its own.
class KernelTable {
 public:
  using Factory = std::function<KernelOrError(const KernelSpec&)>;

  // `device` names the device in refusals, as in "CPU".
  explicit KernelTable(std::string device) : device_(std::move(device)) {}

  void Add(OpKind kind, OperandTypes types, Factory factory);
  // For a kind whose operands are all floats.
  void Add(OpKind kind, Factory factory) { Add(kind, {}, std::move(factory)); }

  // Refuses an unknown kind, or a dtype that the kind does not take. Errors name the kind.
  KernelOrError NewKernel(const KernelSpec& spec) const;

 private:
  struct Entry {
    OperandTypes types;
    Factory factory;
  };

  std::string device_;
  std::map<uint64_t, Entry> entries_;  // By OpKind::id.
};

}  // namespace troupe
