// The kinds in job/kinds/ as plain loops in double precision. It shares no code with
// runtime/kernels.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>

#include "job/kinds/elementwise.h"
#include "tests/runtime/kernels/kernel_case.h"

namespace troupe {

// The case after a correct run, with its outputs and its fault filled in.
KernelCase RunReference(KernelCase test);

namespace reference {

// Each function finds outputs that came without values filled with zeros.
using Function = std::function<void(KernelCase&)>;
using Table = std::vector<std::pair<OpKind, Function>>;

Table Movements();
Table Indexing();
Table Elementwise();
Table Reductions();
Table Layers();
Table Images();
Table Losses();
Table Training();

// It leaves a tensor as it is unless that has four axes.
TestTensor Permuted(const TestTensor& tensor, const Shape& permutation);
// Of every operand that has both, which a bias and the scores' gradient do not.
void SwapHeadsAndTime(KernelCase& test);

// That attribute of an image op, to be changed. Null for any other op.
bool* ChannelsLastFlag(Op& op);
// The attribute `axis` of any op that has one.
int64_t AxisOf(const Op& op);

// Runs a fused kernel as the plain ones that it stands for. False if the case is not fused.
bool RunFused(KernelCase& test);

// Calls visit(position) for each position in `shape`, in row-major order.
void ForEachPosition(const Shape& shape, const std::function<void(const Shape&)>& visit);

// The row-major index of a position. It broadcasts: axes align at the right, and one of size 1
// takes any position.
int64_t IndexOf(const Shape& shape, const Shape& position);

inline double& At(TestTensor& tensor, const Shape& position) {
  return tensor.values.at(IndexOf(tensor.shape, position));
}

// The random word of the element at `position` in `shard`.
uint32_t RandomWord(const KernelCase& test, const ops::Random& random, const Operand& shard,
                    Shape position);
// 0 or 1 / (1 - rate), for that element.
double DropoutFactor(const KernelCase& test, const ops::Dropout& dropout, const Operand& shard,
                     const Shape& position);

// Wraps an integer result to the range of `dtype`.
double Wrap(uint64_t bits, DType dtype);
inline uint64_t Bits(double integer) { return static_cast<int64_t>(integer); }

}  // namespace reference
}  // namespace troupe
