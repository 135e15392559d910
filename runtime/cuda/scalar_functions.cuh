// The GPU's functor for each row of job/kinds/scalar_table.inc. A backward function takes dy, and
// the forward argument x or result y.
#pragma once

#include <cmath>

namespace troupe::cuda::scalar {

struct Identity {
  __device__ float operator()(float x) const { return x; }
};

struct Scale {
  __device__ float operator()(float x, float factor) const { return x * factor; }
};

// A dropped infinity is 0 too.
struct Dropout {
  __device__ float operator()(float x, float factor) const { return factor == 0 ? 0 : x * factor; }
};

struct Add {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Sub {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a - b;
  }
};

struct Mul {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a * b;
  }
};

struct Div {
  __device__ float operator()(float a, float b) const { return a / b; }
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

struct Neg {
  template <typename T>
  __device__ T operator()(T x) const {
    return -x;
  }
};

struct Where {
  __device__ float operator()(float condition, float a, float b) const {
    return condition != 0 ? a : b;
  }
};

struct Floor {
  __device__ float operator()(float x) const { return floorf(x); }
};

struct Exp {
  __device__ float operator()(float x) const { return expf(x); }
};

struct Log {
  __device__ float operator()(float x) const { return logf(x); }
};

struct Log1p {
  __device__ float operator()(float x) const { return log1pf(x); }
};

struct Erf {
  __device__ float operator()(float x) const { return erff(x); }
};

struct Sqrt {
  __device__ float operator()(float x) const { return sqrtf(x); }
};

struct Rsqrt {
  __device__ float operator()(float x) const { return 1 / sqrtf(x); }
};

// These three are long, so a packet's lanes call one copy of each.
__device__ __attribute__((noinline)) inline float Sine(float x) { return sinf(x); }
__device__ __attribute__((noinline)) inline float Cosine(float x) { return cosf(x); }
__device__ __attribute__((noinline)) inline float Power(float a, float b) { return powf(a, b); }

struct Sin {
  __device__ float operator()(float x) const { return Sine(x); }
};

struct Cos {
  __device__ float operator()(float x) const { return Cosine(x); }
};

struct Pow {
  __device__ float operator()(float a, float b) const { return Power(a, b); }
};

struct Relu {
  __device__ float operator()(float x) const { return x < 0 ? 0 : x; }
};

struct ReluBackward {
  __device__ float operator()(float dy, float y) const { return y <= 0 ? 0 : dy; }
};

struct Softplus {
  __device__ float operator()(float x) const { return Relu()(x) + log1pf(expf(-fabsf(x))); }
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

}  // namespace troupe::cuda::scalar
