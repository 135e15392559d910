// Small models, and the plans of jobs.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "job/kinds/op.h"
#include "job/report/forecast.h"
#include "tests/emulator/emulated_gpus.h"
#include "tests/support/test_job.h"

namespace troupe {

struct GptShape {
  int64_t batch = 8;
  int64_t time = 6;
  int64_t width = 16;
  int64_t heads = 4;
  int64_t vocabulary = 24;
  int layers = 2;
  double dropout = 0;
  // Annotated by hand for one tensor-parallel axis, in Megatron's way.
  bool by_hand = false;
  bool sequence_split = false;  // With `by_hand`: between blocks.
};

// A GPT whose head is tied to its table of tokens, with three batches of data in which some labels
// are ignored. Its logits are "logits" and its loss is "loss". It has no `train` yet.
TestJob Gpt(const GptShape& shape = {});

// One block with a joint projection for 4 heads of queries and 2 of keys and values, a gated
// feed-forward half, and RMS norms. `frozen` holds further fields of its matrices.
TestJob GatedModel(bool rotary, int64_t classes = 11, const std::string& frozen = "");

struct DecoderShape {
  int64_t batch = 2;
  int64_t time = 16;
  int64_t heads = 4;
  int64_t key_heads = 4;
  int64_t head_width = 4;
  int layers = 2;
  bool joint = false;   // q, k and v are one weight, with a bias.
  bool masks = false;   // Padding, packing and dropout.
  bool shifts = false;  // The logits are sliced, and flattened for the loss.
  int64_t experts = 0;  // Of which each token has two. None: a plain feed-forward half.
  bool expert_bias = false;
};

// A language model with rotary positions, written as the Python importer writes one.
TestJob Decoder(const DecoderShape& shape = {});

// Two convolutions with batch norm and a shortcut, and a linear head.
TestJob ResidualNetwork();

// With AdamW and clipping, and `more` fields of `train`.
TestJob Trained(TestJob job, const std::string& more = "");

// `layout` is as for --layout.
absl::StatusOr<Forecast> ForecastOf(const TestJob& job, int ranks, const std::string& layout = "",
                                    bool recompute = false);

// The same with all the layout flags of `settings`.
Forecast ForecastWith(const TestJob& job, int ranks, const RunSettings& settings,
                      const Target& target = {});

inline constexpr Target kGpu = {.device = DeviceKind::kCuda};

// Rank 0's.
proto::Plan PlanOf(const TestJob& job, int ranks = 1, const std::string& layout = "",
                   const Target& target = {});

// Those of this kind, which have this attribute if one is named.
std::vector<proto::Instruction> Kernels(const proto::Plan& plan, OpKind kind,
                                        const std::function<bool(const Op&)>& matches = nullptr);
// The same for those in which an attribute is set, as in `&ops::Norm::addend`.
template <typename Attributes, typename Attribute>
std::vector<proto::Instruction> Kernels(const proto::Plan& plan, ops::Kind<Attributes> kind,
                                        Attribute Attributes::* attribute) {
  return Kernels(plan, kind,
                 [=](const Op& op) { return static_cast<bool>(op.As<Attributes>().*attribute); });
}

RunSettings On(const EmulatedGpus& gpus, RunSettings settings = {});

// Those of a step, each as often as it runs, without the summary that ends every step.
std::vector<proto::Collective> CollectivesOf(const proto::Plan& plan);

}  // namespace troupe
