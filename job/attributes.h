#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "base/shape.h"

namespace troupe {

// An op's settings by name. They are read from its schema message by reflection, so op definitions
// and kernels need no generated code, and ops that only the compiler emits need no message.
// Booleans and enumerations are integers. A missing name reads as the fallback.
class Attributes {
 public:
  using Value = std::variant<int64_t, double, Shape, std::string>;
  using Entry = std::pair<std::string, Value>;

  Attributes() = default;
  Attributes(std::initializer_list<Entry> entries) : entries_(entries) {}

  Attributes& Set(std::string_view name, Value value);

  bool Has(std::string_view name) const { return Find(name) != nullptr; }
  int64_t Integer(std::string_view name, int64_t fallback = 0) const;
  bool Flag(std::string_view name) const { return Integer(name) != 0; }
  double Real(std::string_view name, double fallback = 0) const;
  Shape Integers(std::string_view name) const;
  std::string Text(std::string_view name) const;

  const std::vector<Entry>& entries() const { return entries_; }

 private:
  const Value* Find(std::string_view name) const;

  std::vector<Entry> entries_;
};

}  // namespace troupe
