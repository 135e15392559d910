// A schedule is a choice of how many micro-batches each chunk may hold. The list scheduler finds
// the order that follows from it.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "job/schedule/list_scheduler.h"

namespace troupe {

struct PipelineModel {
  // A chunk's works, and what it holds for one micro-batch.
  struct Chunk {
    int forward = 0;
    std::optional<int> backward;     // A frozen chunk has none.
    std::optional<int> weights;      // Unset: no part of its backward pass can wait.
    double activation_bytes = 0;     // From the forward pass to the backward pass.
    double weights_input_bytes = 0;  // Those of them that the weight gradients read.
    double gradient_bytes = 0;       // From the backward pass to the weight gradients.
  };
  std::vector<Work> works;
  std::vector<Chunk> chunks;
  std::vector<double> fixed_bytes;  // By stage: what it holds under any schedule.
  int64_t micro_batches = 1;
  bool blocking = false;  // As for ListSchedule.
};

struct ScheduleChoice {
  WorkOrder order;
  std::vector<bool> defers;  // By chunk. If not, its `weights` has no turns.
};

// Each backward pass runs whole, and chunk c of C holds at most C - c micro-batches.
ScheduleChoice OneForwardOneBackward(const PipelineModel& model);

// Weight gradients fill idle time. Each stage holds as many micro-batches as the first does under
// 1F1B, or fewer where it would take more than `memory_limit` bytes.
ScheduleChoice ZeroBubble(const PipelineModel& model, double memory_limit);

// The bytes that the fullest stage holds under 1F1B.
double OneForwardOneBackwardBytes(const PipelineModel& model);

}  // namespace troupe
