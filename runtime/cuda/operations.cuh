// What each elementwise kernel does to one element.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>

namespace troupe::cuda {

template <typename T>
struct Constant {
  T value;
  __device__ T operator()() const { return value; }
};

template <typename Out>
struct CastTo {
  template <typename In>
  __host__ __device__ Out operator()(In x) const {
    if constexpr (std::is_same_v<Out, bool>) {
      return x != 0;
    } else if constexpr (std::is_floating_point_v<Out> ||
                         (std::is_integral_v<In> && sizeof(In) <= sizeof(Out))) {
      return static_cast<Out>(x);
    } else {
      using Limits = std::numeric_limits<Out>;
      if (x != x) return 0;
      if (x <= static_cast<In>(Limits::min())) return Limits::min();
      return x >= static_cast<In>(Limits::max()) ? Limits::max() : static_cast<Out>(x);
    }
  }
};

struct Add {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Subtract {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a - b;
  }
};

struct Multiply {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a * b;
  }
};

struct Divide {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a / b;
  }
};

struct Power {
  __device__ float operator()(float a, float b) const { return powf(a, b); }
};

struct Less {
  template <typename T>
  __device__ bool operator()(T a, T b) const {
    return a < b;
  }
};

struct Equal {
  template <typename T>
  __device__ bool operator()(T a, T b) const {
    return a == b;
  }
};

struct Negate {
  template <typename T>
  __device__ T operator()(T x) const {
    return -x;
  }
};

struct Scale {
  float factor;
  __device__ float operator()(float x) const { return x * factor; }
};

struct Exp {
  __device__ float operator()(float x) const { return expf(x); }
};

struct Log {
  __device__ float operator()(float x) const { return logf(x); }
};

struct Sqrt {
  __device__ float operator()(float x) const { return sqrtf(x); }
};

struct InverseSqrt {
  __device__ float operator()(float x) const { return 1 / sqrtf(x); }
};

struct Sin {
  __device__ float operator()(float x) const { return sinf(x); }
};

struct Cos {
  __device__ float operator()(float x) const { return cosf(x); }
};

struct Relu {
  __device__ float operator()(float x) const { return x < 0 ? 0 : x; }
};

struct ReluBackward {
  __device__ float operator()(float dy, float y) const { return y <= 0 ? 0 : dy; }
};

struct Tanh {
  __device__ float operator()(float x) const { return tanhf(x); }
};

struct TanhBackward {
  __device__ float operator()(float dy, float y) const { return dy * (1 - y * y); }
};

struct Sigmoid {
  __device__ float operator()(float x) const { return 1 / (1 + expf(-x)); }
};

struct SigmoidBackward {
  __device__ float operator()(float dy, float y) const { return dy * y * (1 - y); }
};

struct Silu {
  __device__ float operator()(float x) const { return x / (1 + expf(-x)); }
};

struct SiluBackward {
  __device__ float operator()(float dy, float x) const {
    const float gate = Sigmoid()(x);
    return dy * gate * (1 + x * (1 - gate));
  }
};

// erfc keeps its precision in the left tail, where 1 + erf cancels.
__device__ inline float NormalDistribution(float x) {
  constexpr float kInverseRootTwo = 0.70710678F;
  return erfcf(-x * kInverseRootTwo) / 2;
}

struct Gelu {
  __device__ float operator()(float x) const { return x * NormalDistribution(x); }
};

struct GeluBackward {
  __device__ float operator()(float dy, float x) const {
    constexpr float kInverseRootTwoPi = 0.39894228F;
    return dy * (NormalDistribution(x) + x * kInverseRootTwoPi * expf(-x * x / 2));
  }
};

// x (1 + tanh(u)) / 2 is x sigmoid(2u), with 2u = x (kGeluLinear + kGeluCubic x^2).
inline constexpr float kGeluLinear = 2 * 0.79788456F;
inline constexpr float kGeluCubic = kGeluLinear * 0.044715F;

__device__ inline float TanhGeluGate(float x) {
  return Sigmoid()(x * (kGeluLinear + kGeluCubic * x * x));
}

struct TanhGelu {
  __device__ float operator()(float x) const { return x * TanhGeluGate(x); }
};

struct TanhGeluBackward {
  __device__ float operator()(float dy, float x) const {
    const float gate = TanhGeluGate(x);
    return dy * (gate + x * gate * (1 - gate) * (kGeluLinear + 3 * kGeluCubic * x * x));
  }
};

}  // namespace troupe::cuda
