// Rotary embeddings. The C library's sin and cos, unlike Highway's, take any argument.

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <vector>

#include "job/kinds/layers.h"
#include "runtime/cpu/families.h"
#include "runtime/cpu/kernel_body.h"
#include "runtime/cpu/parallel.h"
#include "runtime/kernels/float_pointer.h"
#include "runtime/kernels/rotary_geometry.h"

namespace troupe {
namespace {

// A call takes about as long as this many elements of a vector loop.
constexpr int64_t kCallCost = 16;

class Rotation {
 public:
  explicit Rotation(const KernelSpec& spec)
      : geometry_(PlanRotary(spec)),
        float_operands_(spec),
        dtype_(spec.inputs[1].dtype),
        positions_(ElementCount(spec.inputs[1].shape)),
        rows_per_position_(geometry_.heads *
                           (geometry_.position_batch_stride == 0 ? geometry_.batch : 1)) {
    for (int64_t pair = 0; pair < geometry_.pairs; ++pair) {
      turns_.push_back(geometry_.Frequency(pair) / kTurn);
    }
  }

  void operator()(const Launch& launch) const {
    const int64_t cost = geometry_.pairs * (kCallCost + 4 * rows_per_position_);
    ParallelFor(positions_, cost, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        for (int64_t pair = 0; pair < geometry_.pairs; pair += kPairsAtOnce) {
          Rotate(launch, index, pair, std::min(kPairsAtOnce, geometry_.pairs - pair));
        }
      }
    });
  }

 private:
  static constexpr double kTurn = 2 * std::numbers::pi;
  static constexpr int64_t kPairsAtOnce = 64;

  // Turns some pairs in all the rows that have position `index`, since those share their angles.
  void Rotate(const Launch& launch, int64_t index, int64_t first_pair, int64_t pairs) const {
    const auto position = static_cast<double>(IntegerAt(launch.inputs[1], dtype_, index));
    std::array<float, kPairsAtOnce> sines;
    std::array<float, kPairsAtOnce> cosines;
    for (int64_t i = 0; i < pairs; ++i) {
      const double turns = position * turns_[first_pair + i];
      const auto angle = static_cast<float>(kTurn * (turns - std::rint(turns)));
      sines[i] = std::sin(angle);
      cosines[i] = std::cos(angle);
    }
    const int64_t stride = geometry_.First(1);
    const int64_t partner = geometry_.Second(0);
    const FloatPointer x = float_operands_.Input(launch, 0);
    const FloatPointer y = float_operands_.Output(launch, 0);
    for (int64_t row = 0; row < rows_per_position_; ++row) {
      int64_t at =
          first_pair * stride + geometry_.Row(index / geometry_.time + row / geometry_.heads,
                                              row % geometry_.heads, index % geometry_.time);
      for (int64_t i = 0; i < pairs; ++i, at += stride) {
        const float first = x[at];
        const float second = x[at + partner];
        y.Set(at, first * cosines[i] - second * sines[i]);
        y.Set(at + partner, second * cosines[i] + first * sines[i]);
      }
    }
  }

  RotaryGeometry geometry_;
  FloatOperands float_operands_;
  DType dtype_;
  int64_t positions_;
  int64_t rows_per_position_;
  std::vector<double> turns_;  // Of each pair, from one position to the next.
};

Body Rotary(const KernelSpec& spec) { return Rotation(spec); }

}  // namespace

void AddRotaryKernels(KernelTable& table) {
  AddKernel(table, ops::kRotary, Rotary, {{kF32OrBF16, kIntegers}, {kF32OrBF16}});
}

}  // namespace troupe
