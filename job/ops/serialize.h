// An op as text, and as bytes.
#pragma once

#include <string>
#include <string_view>

#include "job/kinds/op.h"

namespace troupe {

// As in "slice {axis=1 start=2 size=3}". It leaves out flags that are false, and optional values
// and operands that are absent. An optional operand prints as its position, as in "bias=#2".
std::string ToString(const Op& op);

// Two ops of one kind are the same if these bytes are. They hold no pointers, but they are not a
// stored format: only the same build can read them.
std::string EncodeAttributes(const Op& op);
// No op if the name is not a kind's, or the bytes are not its attributes.
Op DecodeOp(std::string_view kind, std::string_view attributes);

}  // namespace troupe
