// Small models, and the plans of jobs.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "job/report/forecast.h"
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

// With AdamW and clipping, and `more` fields of `train`.
TestJob Trained(TestJob job, const std::string& more = "");

// `layout` is as for --layout.
absl::StatusOr<Forecast> ForecastOf(const TestJob& job, int ranks, const std::string& layout = "",
                                    bool recompute = false);

// Those of a step, each as often as it runs, without the summary that ends every step.
std::vector<proto::Collective> CollectivesOf(const proto::Plan& plan);

}  // namespace troupe
