// Elementwise kinds that span dtypes: constants, ranges, casts, and comparing and choosing
// integers.

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <type_traits>

#include "job/kinds/elementwise.h"
#include "runtime/cpu/families.h"
#include "runtime/cpu/kernel_body.h"
#include "runtime/cpu/parallel.h"
#include "runtime/kernels/broadcast.h"
#include "runtime/kernels/float_pointer.h"

namespace troupe {
namespace {

template <typename To, typename From>
To Convert(From value) {
  using Limits = std::numeric_limits<To>;
  if constexpr (std::is_same_v<To, bool>) {
    return value != 0;
  } else if constexpr (std::is_floating_point_v<To> || std::is_same_v<From, bool>) {
    return static_cast<To>(value);
  } else if constexpr (std::is_integral_v<From>) {
    return static_cast<To>(std::clamp<int64_t>(value, Limits::lowest(), Limits::max()));
  } else {
    if (std::isnan(value)) return 0;
    if (value <= static_cast<From>(Limits::lowest())) return Limits::lowest();
    if (value >= static_cast<From>(Limits::max())) return Limits::max();
    return static_cast<To>(value);
  }
}

template <typename Visit>
Body WithNumberOrBoolType(DType dtype, Visit visit) {
  return dtype == DType::kBool ? visit(bool{}) : WithNumberType(dtype, visit);
}

template <typename T>
Body Fill(int64_t count, T value) {
  return [=](const Launch& launch) {
    ParallelFor(count, 1, [&](int64_t begin, int64_t end) {
      std::fill(launch.Output<T>(0) + begin, launch.Output<T>(0) + end, T{value});
    });
  };
}

Body Constant(const KernelSpec& spec) {
  const Operand& y = spec.outputs[0];
  const int64_t count = ElementCount(y.shape);
  const double value = spec.op.As<ops::Constant>().value;
  if (y.dtype == DType::kBF16) return Fill(count, ToBF16(static_cast<float>(value)));
  return WithNumberOrBoolType(y.dtype,
                              [&]<typename T>(T) { return Fill(count, Convert<T>(value)); });
}

Body Arange(const KernelSpec& spec) {
  const Operand& y = spec.outputs[0];
  const double start = spec.op.As<ops::Arange>().start;
  const double step = spec.op.As<ops::Arange>().step;
  return WithNumberType(y.dtype, [&]<typename T>(T) -> Body {
    return [start, step, first = y.start[0], count = y.shape[0]](const Launch& launch) {
      for (int64_t i = 0; i < count; ++i) {
        launch.Output<T>(0)[i] = Convert<T>(start + step * static_cast<double>(first + i));
      }
    };
  });
}

template <typename From, typename To>
Body CastBetween(int64_t count) {
  return [count](const Launch& launch) {
    ParallelFor(count, 1, [&](int64_t begin, int64_t end) {
      const From* x = launch.Input<From>(0);
      std::transform(x + begin, x + end, launch.Output<To>(0) + begin, Convert<To, From>);
    });
  };
}

Body Cast(const KernelSpec& spec) {
  return WithNumberOrBoolType(spec.inputs[0].dtype, [&]<typename From>(From) {
    return WithNumberOrBoolType(spec.outputs[0].dtype, [&]<typename To>(To) {
      return CastBetween<From, To>(ElementCount(spec.outputs[0].shape));
    });
  });
}

template <typename Comparison, typename T>
Body Compare(const KernelSpec& spec) {
  return [loop = BroadcastLoop(spec)](const Launch& launch) {
    ParallelFor(loop.count, 1, [&](int64_t begin, int64_t end) {
      ForEachRun(loop, begin, end, [&](auto offsets, int64_t first, int64_t length) {
        const T* a = launch.Input<T>(0) + offsets.of[0];
        const T* b = launch.Input<T>(1) + offsets.of[1];
        bool* y = launch.Output<bool>(0) + first;
        for (int64_t i = 0; i < length; ++i) {
          y[i] = Comparison()(a[i * loop.inner_stride(0)], b[i * loop.inner_stride(1)]);
        }
      });
    });
  };
}

template <typename T>
Body Where(const KernelSpec& spec) {
  return [loop = BroadcastLoop<3>(spec)](const Launch& launch) {
    ParallelFor(loop.count, 2, [&](int64_t begin, int64_t end) {
      const std::array strides = {loop.inner_stride(0), loop.inner_stride(1), loop.inner_stride(2)};
      ForEachRun(loop, begin, end, [&](auto offsets, int64_t first, int64_t length) {
        const uint8_t* condition = launch.Input<uint8_t>(0) + offsets.of[0];
        const T* a = launch.Input<T>(1) + offsets.of[1];
        const T* b = launch.Input<T>(2) + offsets.of[2];
        T* y = launch.Output<T>(0) + first;
        for (int64_t i = 0; i < length; ++i) {
          // With bits, because a branch on data is often mispredicted.
          const T chosen = T{0} - condition[i * strides[0]];
          y[i] = (a[i * strides[1]] & chosen) | (b[i * strides[2]] & static_cast<T>(~chosen));
        }
      });
    });
  };
}

template <typename T>
KernelOrError NewLogicOf(const KernelSpec& spec) {
  if (spec.op.Is(ops::kLess)) return KernelFromBody(Compare<std::less<>, T>(spec));
  if (spec.op.Is(ops::kEqual)) return KernelFromBody(Compare<std::equal_to<>, T>(spec));
  if (spec.op.Is(ops::kWhere)) return KernelFromBody(Where<T>(spec));
  return Refusal("there is no CPU kernel for integers");
}

}  // namespace

KernelOrError NewIntegerLogic(const KernelSpec& spec) {
  return spec.inputs.back().dtype == DType::kI32 ? NewLogicOf<int32_t>(spec)
                                                 : NewLogicOf<int64_t>(spec);
}

void AddConversionKernels(KernelTable& table) {
  constexpr DTypeSet kBools = Only(DType::kBool);
  AddKernel(table, ops::kConstant, Constant, {.outputs = {kAnyDType}});
  AddKernel(table, ops::kArange, Arange, {.outputs = {kNumbers}});
  AddKernel(table, ops::kCast, Cast, {{kNumbers | kBools}, {kNumbers | kBools}});
}

}  // namespace troupe
