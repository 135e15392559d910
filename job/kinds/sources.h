// Kinds with no input whose elements differ.
#pragma once

#include <cstdint>
#include <vector>

#include "job/kinds/op.h"

namespace troupe::ops {

struct Literal {
  TensorType type;
  std::vector<int64_t> words;  // y's bytes, padded with zeros to whole words.
};
// -> y, of any dtype. It is never split.
inline constexpr Kind<Literal> kLiteral("literal");

struct Uniform {
  Shape shape;
  Random random;
};
// -> y: `(word >> 8) / 2^24` of each element's random word.
inline constexpr Kind<Uniform> kUniform("uniform");

}  // namespace troupe::ops
