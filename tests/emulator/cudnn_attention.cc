// Stands in for runtime/cuda/cudnn_attention.cc. NVIDIA's frontend turns attention into a graph of
// dozens of operations, which is more than is worth emulating; tests/runtime/cudnn runs that file
// against the real library.

#include "runtime/cuda/cudnn_attention.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "tests/emulator/machine.h"
#include "tests/emulator/matrix.h"
#include "tests/emulator/violation.h"

namespace troupe::cuda {
namespace {

using emulator::Machine;
using emulator::Matrix;
using emulator::MatrixView;
using emulator::Product;
using Problem = CudnnAttention::Problem;
using enum CudnnAttention::Tensor;

// What the real engines for an H100 take, less their padding.
int64_t WorkspaceBytes(const Problem& problem) {
  if (!problem.backward) return 0;
  int64_t head =
      problem.queries *
      (4 + (problem.deterministic || problem.has_dbias ? 2 * problem.keys : 4 * problem.width));
  if (problem.heads_per_group > 1) head += 2 * problem.keys * (problem.width + problem.value_width);
  return problem.batch * problem.heads() * head;
}

class Call {
 public:
  Call(const Problem& problem, const CudnnAttention::Pointers& pointers, int gpu)
      : problem_(problem), pointers_(pointers), gpu_(gpu) {}

  void Run() const {
    for (int64_t sample = 0; sample < problem_.batch; ++sample) {
      if (problem_.has_lengths && Length(kQueryLengths, sample) != problem_.queries) {
        emulator::Violation("cuDNN: only attention with all of a sample's queries is emulated");
      }
      for (int64_t group = 0; group < problem_.groups; ++group) RunGroup(sample, group);
    }
  }

 private:
  void Check(CudnnAttention::Tensor tensor, int64_t bytes, size_t alignment) const {
    Machine::Get().memory().CheckOnGpu("cuDNN: an operand of attention", pointers_[tensor], bytes,
                                       gpu_, alignment);
  }

  int32_t Length(CudnnAttention::Tensor tensor, int64_t sample) const {
    Check(tensor, 4 * problem_.batch, 4);
    return static_cast<const int32_t*>(pointers_[tensor])[sample];
  }

  MatrixView Head(CudnnAttention::Tensor tensor, int64_t sample, int64_t head) const {
    const bool is_q = tensor == kQ || tensor == kDq;
    const bool is_k = tensor == kK || tensor == kDk;
    const bool is_v = tensor == kV || tensor == kDv;
    const Problem::Strides& strides = is_q   ? problem_.q_strides
                                      : is_k ? problem_.k_strides
                                      : is_v ? problem_.v_strides
                                             : problem_.y_strides;
    const MatrixView view = {.elements = {pointers_[tensor], true},
                             .offset = sample * strides[0] + head * strides[1],
                             .rows = is_k || is_v ? problem_.keys : problem_.queries,
                             .columns = is_q || is_k ? problem_.width : problem_.value_width,
                             .row_stride = strides[2]};
    Check(tensor, 2 * (view.offset + (view.rows - 1) * view.row_stride + view.columns), 16);
    return view;
  }

  int64_t KeysOf(int64_t sample) const {
    const int64_t keys = problem_.has_lengths ? Length(kKeyLengths, sample) : problem_.keys;
    if (keys < 1 || keys > problem_.keys) emulator::Violation("cuDNN: a length is out of range");
    return keys;
  }

  bool Sees(int64_t query, int64_t key, int64_t keys) const {
    return key < keys && (!problem_.left_bound || key > query - *problem_.left_bound) &&
           (!problem_.right_bound || key <= query + *problem_.right_bound);
  }

  // Of the bias, the dropout mask or the bias's gradient.
  MatrixView Scores(CudnnAttention::Tensor tensor, int64_t sample, int64_t head) const {
    const auto [samples, heads, queries] =
        tensor == kBias ? problem_.bias.value()
                        : std::array{problem_.batch, problem_.heads(), problem_.queries};
    const int64_t row = problem_.RowOf(tensor);
    Check(tensor, 2 * samples * heads * queries * row, 16);
    return {{pointers_[tensor], true},
            (sample % samples * heads + head % heads) * queries * row,
            problem_.queries,
            problem_.keys,
            queries == 1 ? 0 : row};
  }

  Matrix AfterDropout(Matrix values, int64_t sample, int64_t head) const {
    if (!problem_.kept_scale) return values;
    Matrix mask = Scores(kDropoutMask, sample, head).Load();
    return values.ForEach([&](int64_t query, int64_t key, float& value) {
      value *= mask.at(query, key) * *problem_.kept_scale;
    });
  }

  // The softmax of the scores. The forward pass writes their log-sum-exp; the backward reads it.
  // What cuDNN's documents leave open is NaN: the results of a query that sees no key.
  Matrix Weights(const Matrix& q, const Matrix& k, int64_t sample, int64_t head) const {
    Check(kLogSumExp, 4 * problem_.batch * problem_.heads() * problem_.queries, 16);
    float* log_sum_exp = static_cast<float*>(pointers_[kLogSumExp]) +
                         (sample * problem_.heads() + head) * problem_.queries;
    Matrix scores = Product({q}, {k, true});
    Matrix bias =
        problem_.bias ? Scores(kBias, sample, head).Load() : Matrix(scores.rows, scores.columns);
    const int64_t keys = KeysOf(sample);
    scores.ForEach([&](int64_t query, int64_t key, float& score) {
      score = Sees(query, key, keys) ? score * problem_.scale + bias.at(query, key) : -INFINITY;
    });
    for (int64_t query = 0; query < scores.rows && !problem_.backward; ++query) {
      const std::span row(&scores.at(query, 0), scores.columns);
      const float peak = std::ranges::max(row);
      float total = 0;
      for (const float score : row) total += std::exp(score - peak);
      log_sum_exp[query] = peak + std::log(total);
    }
    return scores.ForEach([&](int64_t query, int64_t /*key*/, float& score) {
      score = std::exp(score - log_sum_exp[query]);
    });
  }

  void RunGroup(int64_t sample, int64_t group) const {
    const Matrix k = Head(kK, sample, group).Load();
    const Matrix v = Head(kV, sample, group).Load();
    const int64_t keys = KeysOf(sample);
    Matrix dk(k.rows, k.columns);
    Matrix dv(v.rows, v.columns);
    for (int64_t member = 0; member < problem_.heads_per_group; ++member) {
      const int64_t head = group * problem_.heads_per_group + member;
      const Matrix q = Head(kQ, sample, head).Load();
      Matrix weights = Weights(q, k, sample, head);
      if (!problem_.backward) {
        Head(kY, sample, head).Store(Product({AfterDropout(weights, sample, head)}, {v}));
        continue;
      }
      Matrix dy = Head(kDy, sample, head).Load();
      std::vector<float> dots(dy.rows);
      Head(kY, sample, head).Load().ForEach([&](int64_t query, int64_t column, float y) {
        dots[query] += y * dy.at(query, column);
      });
      Matrix dscores = AfterDropout(Product({dy}, {v, true}), sample, head);
      dscores.ForEach([&](int64_t query, int64_t key, float& value) {
        value = (value - dots[query]) * weights.at(query, key);
      });
      if (problem_.has_dbias) {
        Scores(kDbias, sample, head)
            .Store(Matrix(dscores).ForEach([&](int64_t query, int64_t key, float& value) {
              if (!Sees(query, key, keys)) value = NAN;
            }));
      }
      dscores.ForEach(
          [&](int64_t /*query*/, int64_t /*key*/, float& value) { value *= problem_.scale; });
      Head(kDq, sample, head).Store(Product({dscores}, {k}));
      AddProduct({dscores, true}, {q}, dk);
      AddProduct({AfterDropout(weights, sample, head), true}, {dy}, dv);
    }
    if (!problem_.backward) return;
    // The gradients of keys past the length are left open too.
    const auto spoil = [&](int64_t key, int64_t /*column*/, float& value) {
      if (key >= keys) value = NAN;
    };
    Head(kDk, sample, group).Store(dk.ForEach(spoil));
    Head(kDv, sample, group).Store(dv.ForEach(spoil));
  }

  Problem problem_;
  CudnnAttention::Pointers pointers_;
  int gpu_;
};

}  // namespace

absl::StatusOr<CudnnAttention> CudnnAttention::Prepare(cudnnHandle_t /*handle*/,
                                                       const Problem& problem) {
  constexpr int64_t kWidest = 256;
  Machine::Get().Count(&emulator::Counts::library_plans);
  if (Machine::Get().settings().no_attention || (problem.width | problem.value_width) % 8 != 0 ||
      std::max(problem.width, problem.value_width) > kWidest) {
    return absl::UnimplementedError("cuDNN says: no engine supports the graph");
  }
  const int64_t bytes = WorkspaceBytes(problem);
  if (bytes > problem.workspace_limit) {
    return absl::ResourceExhaustedError(absl::StrCat("cuDNN needs ", bytes, " bytes of workspace"));
  }
  const auto start = [=](const Pointers& pointers, void* workspace, cudaStream_t stream) {
    const int gpu = Machine::CurrentGpu();
    Machine::Get().Launch(stream, [=] {
      emulator::UseWorkspace("cuDNN: the workspace", workspace, bytes, gpu);
      Call(problem, pointers, gpu).Run();
      Machine::Get().Count(&emulator::Counts::library_calls);
    });
    return absl::OkStatus();
  };
  return CudnnAttention{bytes, start};
}

}  // namespace troupe::cuda
