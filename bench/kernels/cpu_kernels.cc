// Times CPU kernels on one thread, at the shapes that one rank of the headline models runs.

#include <algorithm>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "benchmark/benchmark.h"
#include "job/kinds/elementwise.h"
#include "job/kinds/images.h"
#include "job/kinds/indexing.h"
#include "job/kinds/layers.h"
#include "job/kinds/losses.h"
#include "job/kinds/movement.h"
#include "job/kinds/products.h"
#include "job/kinds/reductions.h"
#include "job/kinds/training.h"
#include "runtime/cpu/cpu_device.h"

namespace troupe {
namespace {

Operand Floats(const Shape& shape) { return {DType::kF32, shape, Shape(shape.size(), 0), shape}; }
Operand Ids(const Shape& shape) { return {DType::kI32, shape, Shape(shape.size(), 0), shape}; }
Operand Bools(const Shape& shape) { return {DType::kBool, shape, Shape(shape.size(), 0), shape}; }

void Fill(const Operand& operand, void* memory) {
  std::minstd_rand random;  // Its default seed makes runs repeat.
  const int64_t count = ElementCount(operand.shape);
  if (operand.dtype == DType::kI32) {
    std::generate_n(static_cast<int32_t*>(memory), count, [&] { return random() % 10; });
    return;
  }
  if (operand.dtype == DType::kBool) {
    std::fill_n(static_cast<bool*>(memory), count, true);
    return;
  }
  std::uniform_real_distribution<float> values(0.01F, 1);
  std::generate_n(static_cast<float*>(memory), count, [&] { return values(random); });
}

absl::Status Measure(benchmark::State& state, const KernelSpec& spec) {
  TROUPE_ASSIGN_OR_RETURN(const auto device, NewCpuDevice(1));
  TROUPE_ASSIGN_OR_RETURN(const auto kernel, device->NewKernel(spec));
  TROUPE_ASSIGN_OR_RETURN(const auto stream, device->NewStream(Device::StreamRole::kCompute));
  TROUPE_RETURN_IF_ERROR(stream->Bind());

  // One arena, as in a run. The gaps keep equal tensors from sharing their cache sets.
  std::vector<Operand> operands = spec.inputs;
  operands.insert(operands.end(), spec.outputs.begin(), spec.outputs.end());
  Shape offsets = {device->workspace_bytes()};
  for (const Operand& operand : operands) {
    const int64_t bytes = ElementCount(operand.shape) * SizeOf(operand.dtype);
    offsets.push_back(RoundUp(offsets.back() + bytes + 1, kBufferAlignment));
  }
  TROUPE_ASSIGN_OR_RETURN(const Buffer arena, device->Allocate(offsets.back()));
  std::vector<void*> pointers;
  for (size_t i = 0; i < operands.size(); ++i) {
    pointers.push_back(arena.get() + offsets[i]);
    Fill(operands[i], pointers.back());
  }
  if (spec.op.Is(ops::kAdamWUpdate)) {
    *static_cast<ops::UpdateFactors*>(pointers[0]) = {};  // Do not skip.
    *static_cast<ops::UpdateSettings*>(pointers[1]) = {.beta1 = 0.9,
                                                       .one_minus_beta1 = 0.1,
                                                       .beta2 = 0.95,
                                                       .one_minus_beta2 = 0.05,
                                                       .eps = 1e-8,
                                                       .step_size = 1e-3};
  }

  Fault fault;
  const StepCounters counters;
  const Launch launch = {.inputs = std::span(pointers).first(spec.inputs.size()),
                         .outputs = std::span(pointers).last(spec.outputs.size()),
                         .stream = stream.get(),
                         .workspace = std::span(arena.get(), offsets.front()),
                         .fault = &fault,
                         .counters = &counters};
  while (state.KeepRunning()) TROUPE_RETURN_IF_ERROR(kernel->Run(launch));
  state.SetBytesProcessed(state.iterations() * (offsets.back() - offsets.front()));
  return absl::OkStatus();
}

// Registers the kernels of one model under its name.
class Model {
 public:
  explicit Model(std::string name) : name_(std::move(name)) {}

  // A layer's product, and the two for its gradients.
  void Linear(int64_t rows, int64_t inputs, int64_t outputs) const {
    const Operand x = Floats({rows, inputs});
    const Operand weight = Floats({outputs, inputs});
    const Operand y = Floats({rows, outputs});
    const std::string size = ToString(weight.shape);
    Add({ops::kMatmul({.transpose_b = true}), {x, weight}, {y}}, "forward " + size);
    Add({ops::kMatmul({}), {y, weight}, {x}}, "dx " + size);
    Add({ops::kMatmul({.transpose_a = true}), {y, x}, {weight}}, "dweight " + size);
  }

  void Attention(const Shape& shape, double dropout) const {
    const Operand x = Floats(shape);
    const Operand rows = Floats({shape[0], shape[1], shape[2]});
    const ops::Attention settings = {.causal = true, .scale = 0.125, .dropout = dropout};
    const std::string detail = absl::StrCat(ToString(shape), " dropout ", dropout);
    Add({ops::kAttention(settings), {x, x, x}, {x, rows}}, detail);
    Add({ops::kAttentionBackward(settings), {x, x, x, x, x, rows}, {x, x, x}}, detail);
  }

  void Transformer(int64_t batch, int64_t length, int64_t heads, int64_t width,
                   int64_t vocabulary) const {
    const int64_t tokens = batch * length;
    const Operand x = Floats({tokens, width});
    const Operand hidden = Floats({tokens, 4 * width});
    const Operand row = Floats({width});
    const Operand column = Floats({tokens});
    const Operand logits = Floats({tokens, vocabulary});
    const Operand log_sum_exp = Floats({tokens, 1});
    Linear(tokens, width, 4 * width);
    Linear(tokens, width, vocabulary);
    Attention({batch, heads, length, width / heads}, 0);
    Add({ops::kTranspose({.perm = Shape{0, 2, 1, 3}}),
         {Floats({batch, length, heads, width / heads})},
         {Floats({batch, heads, length, width / heads})}});
    Add({ops::kAdd, {x, x}, {x}});
    Add({ops::kAdd, {hidden, Floats({4 * width})}, {hidden}}, "bias");
    Add({ops::kSum({.axes = Shape{0}}), {hidden}, {Floats({1, 4 * width})}}, "bias");
    Add({ops::kGelu, {hidden}, {hidden}});
    Add({ops::kGeluBackward, {hidden, hidden}, {hidden}});
    Add({ops::kDropout({.rate = 0.1}), {x}, {x}});
    Add({ops::kLayerNorm({.eps = 1e-5, .bias = {2}}), {x, row, row}, {x, column, column}});
    Add({ops::kLayerNormBackward({.dbias = {2}}), {x, x, row, column, column}, {x, row, row}});
    Add({ops::kEmbeddingBackward({vocabulary}), {x, Ids({tokens})}, {Floats({vocabulary, width})}});
    Add({ops::kLogSumExp({.axes = Shape{1}}), {logits}, {log_sum_exp}});
    Add({ops::kCrossEntropyBackward({}),
         {Floats({}), logits, Ids({tokens}), log_sum_exp},
         {logits}});
  }

  void Optimizer(int64_t parameters) const {
    const Operand x = Floats({parameters});
    Add({ops::kSquaredNorm, {x}, {Floats({1})}});
    Add({ops::kAdamWUpdate({}),
         {Floats({ops::kFloatsInUpdateFactors}), Floats({1, ops::kFloatsInUpdateSettings}), x},
         {x, x, x}});
  }

  // One token of generation, with `keys` in the cache.
  void Decoding(int64_t heads, int64_t keys, int64_t width, int64_t vocabulary) const {
    const Operand query = Floats({1, heads, 1, width});
    const Operand cache = Floats({1, heads, keys, width});
    const Operand token = {DType::kI64, {1}, {0}, {1}};
    Add({ops::kAttention({.scale = 0.125, .key_mask = {3}}),
         {query, cache, cache, Bools({1, keys})},
         {query, Floats({1, heads, 1})}},
        "decoding");
    Add({ops::kArgmax({}), {Floats({vocabulary})}, {token}});
    Add({ops::kSample({.temperature = 0.8, .top_k = 40}), {Floats({vocabulary})}, {token}});
  }

  // What a loop does to its counter.
  void Scalars() const {
    Add({ops::kAdd, {Ids({}), Ids({})}, {Ids({})}});
    Add({ops::kLess, {Ids({}), Ids({})}, {Bools({})}});
    Add({ops::kConstant({{DType::kI32}, 1}), {}, {Ids({})}});
    Add({ops::kExpand({}), {Ids({})}, {Ids({})}});
  }

  // A square convolution that pads by half its window, and its two gradients.
  void Convolution(const Shape& shape, int64_t outputs, int64_t window, int64_t stride = 1,
                   int64_t groups = 1) const {
    const int64_t side = DivideRoundingUp(shape[2], stride);
    const Operand x = Floats(shape);
    const Operand weight = Floats({outputs, shape[1] / groups, window, window});
    const Operand y = Floats({shape[0], outputs, side, side});
    const ops::Convolution settings = {
        {Shape(2, window), Shape(2, stride), Shape(2, window / 2)}, {shape[2], shape[3]}, groups};
    const std::string detail = ToString(shape) + " " + ToString(weight.shape);
    const int64_t flops = 2 * ElementCount(weight.shape) * shape[0] * side * side;
    Add({ops::kConv2d(settings), {x, weight}, {y}}, detail, flops);
    Add({ops::kConv2dBackwardInput(settings), {y, weight}, {x}}, detail, flops);
    Add({ops::kConv2dBackwardWeight(settings), {y, x}, {weight}}, detail, flops);
  }

  // Batch norm, and then a pooling that halves each side.
  void NormalizeAndPool(const Shape& shape, int64_t window) const {
    const Operand x = Floats(shape);
    const Operand y = Floats({shape[0], shape[1], shape[2] / 2, shape[3] / 2});
    const Operand each = Floats({shape[1]});
    const ops::Pooling settings = {{Shape(2, window), {2, 2}, Shape(2, (window - 1) / 2)},
                                   {shape[2], shape[3]}};
    Add({ops::kChannelSum({.mean = {1}}), {x, each}, {each}});
    Add({ops::kBatchNormApply({}), {x, each, each, each, each}, {x}});
    Add({ops::kBatchNormSums({}), {x, x, each, each}, {each, each}});
    Add({ops::kBatchNormInputGradient({.dweight = {5}, .dbias = {6}}),
         {x, x, each, each, each, each, each},
         {x}});
    Add({ops::kMaxPool2d(settings), {x}, {y}});
    Add({ops::kMaxPool2dBackward(settings), {y, x}, {x}});
  }

 private:
  void Add(const KernelSpec& spec, const std::string& detail = "", int64_t flops = 0) const {
    const auto run = [spec, flops](benchmark::State& state) {
      if (const absl::Status status = Measure(state, spec); !status.ok()) {
        state.SkipWithError(status.ToString());
      }
      if (flops == 0) return;
      state.counters["flops"] = {static_cast<double>(flops),
                                 benchmark::Counter::kIsIterationInvariantRate};
    };
    const std::string name =
        absl::StrCat(name_, "/", spec.op.name(), detail.empty() ? "" : " ", detail);
    benchmark::RegisterBenchmark(name, run)->Unit(benchmark::kMicrosecond);
  }

  std::string name_;
};

void RegisterModels() {
  const Model gpt("gpt");
  gpt.Transformer(6, 64, 4, 128, 65);
  gpt.Attention({6, 4, 64, 32}, 0.1);
  gpt.Optimizer(804'096);

  const Model mlp("mlp");
  mlp.Linear(64, 784, 512);
  mlp.Linear(64, 512, 10);

  const Model gpt2("gpt2");
  gpt2.Transformer(2, 64, 12, 768, 50'257);
  gpt2.Attention({2, 12, 1024, 64}, 0);
  gpt2.Optimizer(int64_t{50'257} * 768);
  gpt2.Decoding(12, 1024, 64, 50'257);

  Model("loop").Scalars();

  const Model fashion("fashion");
  fashion.Convolution({32, 1, 28, 28}, 16, 3);
  fashion.NormalizeAndPool({32, 16, 28, 28}, 2);
  fashion.Convolution({32, 16, 14, 14}, 32, 3);
  fashion.Convolution({32, 32, 14, 14}, 64, 3);

  const Model resnet("resnet50");
  resnet.Convolution({8, 3, 224, 224}, 64, 7, 2);
  resnet.NormalizeAndPool({8, 64, 112, 112}, 3);
  for (int64_t width = 64, side = 56; side >= 7; width *= 2, side /= 2) {
    resnet.Convolution({8, width, side, side}, width, 3);
    resnet.Convolution({8, width, side, side}, 4 * width, 1);
    resnet.Convolution({8, 4 * width, side, side}, width, 1);
  }
  resnet.Convolution({8, 256, 28, 28}, 256, 3, 2);
  resnet.Convolution({8, 512, 28, 28}, 1024, 1, 2);

  Model("mobilenet").Convolution({8, 144, 56, 56}, 144, 3, 1, 144);
}

}  // namespace
}  // namespace troupe

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  troupe::RegisterModels();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  return 0;
}
