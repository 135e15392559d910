// What a small eager op costs once its inference is cached, and what it costs before. The target
// for the cached ones is 3 us.

#include <benchmark/benchmark.h>

#include "api/creation.h"
#include "api/ops.h"

namespace troupe::api {
namespace {

void Measure(benchmark::State& state, Tensor (*op)(const Tensor&), bool global,
             bool requires_grad) {
  TensorOptions options = {.requires_grad = requires_grad};
  if (global) options.placement = Placement::all();
  const Tensor x = randn({4, 8}, options);
  if (const Tensor first = op(x); !first.ok()) state.SkipWithError(first.status().ToString());
  for ([[maybe_unused]] const auto iteration : state) benchmark::DoNotOptimize(op(x));
}

Tensor Add(const Tensor& x) { return x + x; }
Tensor Scale(const Tensor& x) { return x * 2; }
Tensor Reshape(const Tensor& x) { return reshape(x, {-1, 2}); }
Tensor Sum(const Tensor& x) { return sum(x, {1}); }
Tensor Matmul(const Tensor& x) { return matmul(x, x, {.transpose_b = true}); }

BENCHMARK_CAPTURE(Measure, add, Add, false, false);
BENCHMARK_CAPTURE(Measure, add_global, Add, true, false);
BENCHMARK_CAPTURE(Measure, add_global_for_backward, Add, true, true);
BENCHMARK_CAPTURE(Measure, relu_global, relu, true, false);
BENCHMARK_CAPTURE(Measure, times_number_global, Scale, true, false);
BENCHMARK_CAPTURE(Measure, reshape_global, Reshape, true, false);
BENCHMARK_CAPTURE(Measure, sum_global, Sum, true, false);
BENCHMARK_CAPTURE(Measure, matmul_global, Matmul, true, false);
BENCHMARK_CAPTURE(Measure, matmul_global_for_backward, Matmul, true, true);

// An attribute that never repeats misses the cache every time.
void Uncached(benchmark::State& state) {
  const Tensor x = randn({4, 8}, {.placement = Placement::all()});
  double value = static_cast<double>(state.max_iterations) * 1e6;
  for ([[maybe_unused]] const auto iteration : state) {
    benchmark::DoNotOptimize(pad(x, 0, 0, 1, ++value));
  }
}
BENCHMARK(Uncached);

}  // namespace
}  // namespace troupe::api

BENCHMARK_MAIN();
