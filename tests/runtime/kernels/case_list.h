// What the files of the case table share.
#pragma once

#include <cstdint>
#include <limits>
#include <random>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tests/runtime/kernels/kernel_case.h"

namespace troupe {

inline constexpr double kInfinite = std::numeric_limits<double>::infinity();
inline constexpr double kNotANumber = std::numeric_limits<double>::quiet_NaN();
// Enough elements to be split among three threads, and a multiple of nothing.
inline constexpr int64_t kManyElements = 50'021;

class CaseList {
 public:
  // The reference stays valid until the next call.
  KernelCase& Add(Op op, std::vector<TestTensor> inputs, std::vector<TestTensor> outputs);

  // Uniform in [low, high).
  TestTensor Floats(const Shape& shape, double low = -2, double high = 2);
  TestTensor Integers(const Shape& shape, DType dtype, int64_t low, int64_t high);
  // Small values of any dtype.
  TestTensor Values(const Shape& shape, DType dtype);

  std::vector<KernelCase> Take() { return std::move(cases_); }

 private:
  std::vector<KernelCase> cases_;
  std::mt19937_64 random_;  // Its default seed makes runs repeat.
};

// Places a case among three micro-batches along `axis`.
inline ops::Random InMicroBatches(int64_t axis) { return {0xFEDCBA9876543211, 3, axis}; }

// How a window moves over an image, along the height and the width.
struct Sliding {
  Shape stride = {1, 1};
  Shape padding = {0, 0};
  Shape dilation = {1, 1};
};

// Adds `conv2d` and its two backward kinds.
void AddConvolution(CaseList& cases, const Shape& x_shape, const Shape& weight_shape,
                    const Sliding& sliding);

void AddMovementCases(CaseList& cases);
void AddIndexingCases(CaseList& cases);
void AddElementwiseCases(CaseList& cases);
void AddReductionCases(CaseList& cases);
void AddLayerCases(CaseList& cases);
void AddImageCases(CaseList& cases);
void AddLossCases(CaseList& cases);
void AddTrainingCases(CaseList& cases);

// These make their cases out of the plain ones.
std::vector<KernelCase> FusedCases(const std::vector<KernelCase>& plain);
std::vector<KernelCase> BF16Cases(const std::vector<KernelCase>& wide);
std::vector<KernelCase> ChannelsLastCases(const std::vector<KernelCase>& plain);
// The forms that only a GPU has: convolution, pooling and batch norm in BF16, and chains and norms'
// gradients that also sum their columns.
std::vector<KernelCase> BF16ImageCases(const std::vector<KernelCase>& wide);
std::vector<KernelCase> ColumnSumCases(const std::vector<KernelCase>& others);

// A case of either pass of attention, in the BF16 form that only a GPU has. For the backward pass
// it computes y and the log-sum-exp anew, from the rounded q, k and v.
KernelCase AttentionInBF16(const KernelCase& wide);

// The positions of some of a case's inputs and outputs. It need not have them all.
struct OperandPositions {
  std::vector<size_t> inputs;
  std::vector<size_t> outputs;
};
// The case with BF16 for each of those that is F32.
KernelCase WithBF16(KernelCase test, const OperandPositions& positions);

}  // namespace troupe
