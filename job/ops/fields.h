// Walks the fields of an op's attributes, whatever their struct. Printing an op and carrying it in
// a plan are visitors, so a new struct needs no code for either.
#pragma once

#include <cstdint>
#include <string_view>

#include "job/kinds/op.h"

namespace troupe {

// Each function may change what it is given.
class FieldVisitor {
 public:
  virtual ~FieldVisitor() = default;

  // `text` is how a flag, a dtype or a function prints. It is empty for a number.
  virtual void Integer(int64_t& value, std::string_view text) = 0;
  virtual void Real(double& value) = 0;
  // The position of an optional operand, or -1.
  virtual void Operand(int64_t& index) = 0;
  // The value follows if it is present.
  virtual void Optional(bool& present) = 0;
  virtual void BeginList(int64_t& size) = 0;
  virtual void EndList() {}
  virtual void BeginStruct() {}
  // Comes before each field's value.
  virtual void Field(std::string_view /*name*/) {}
  virtual void EndStruct() {}
};

// The optional operands that an op has: a bit for the position of each, and how many there are.
struct OptionalOperands {
  struct Side {
    uint64_t positions = 0;
    int count = 0;

    void Add(int index) {
      if (index < 0) return;
      if (index < 64) positions |= uint64_t{1} << index;
      ++count;
    }
    bool Has(size_t index) const { return index < 64 && (positions >> index & 1U) != 0; }
  };
  Side inputs;
  Side outputs;
};

}  // namespace troupe
