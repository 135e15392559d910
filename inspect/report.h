// What a trace shows. Times and counts are means for one step, unless a comment says otherwise.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "inspect/causes.h"

namespace troupe::inspect {

// The four parts add up to the step.
struct StepParts {
  double step_ms = 0;
  double compute_ms = 0;
  double communication_ms = 0;
  double data_ms = 0;
  double bubble_ms = 0;
  double late_peer_ms = 0;  // The part of communication in which a peer was still computing.
};

struct RankReport {
  int rank = 0;
  int stage = 0;
  std::string device;
  double flops = 0;  // Outside loops.
  StepParts mean;
  StepParts median;  // Of each part by itself, so that a few disturbed steps do not count.
};

struct RegisterWait {
  std::string name;
  int slots = 0;
  bool is_output = false;
  double wait_ms = 0;
};

struct ActorReport {
  int rank = 0;
  std::string name;
  std::string stream;
  std::string role;
  double firings = 0;
  double busy_ms = 0;
  double critical_ms = 0;
  double flops_per_second = 0;  // Both are 0 for an actor that loops or communicates.
  double bytes_per_second = 0;
  // It was next on its stream, but an input had no ready slot, or an output no free one.
  double starved_ms = 0;
  double blocked_ms = 0;
  std::vector<RegisterWait> waits;  // The longest first.
  std::vector<std::string> ops;
};

struct OpReport {
  int rank = 0;
  std::string name;
  std::string kind;
  std::string actor;
  double calls = 0;
  double busy_ms = 0;
  double flops_per_second = 0;
  double bytes_per_second = 0;
};

// A rank's collectives of one kind and cause.
struct CollectiveReport {
  int rank = 0;
  std::string kind;
  std::string cause;
  double calls = 0;
  double bytes = 0;
  double waiting_ms = 0;  // For the last peer.
  double transfer_ms = 0;
};

// On the rank that reduces it most often.
struct GradientReport {
  std::string name;
  double synchronizations = 0;
  std::vector<std::string> kinds;
};

// A firing on the critical path of one step.
struct PathEntry {
  int rank = 0;
  std::string actor;
  std::string stream;
  int64_t micro_batch = 0;
  double start_ms = 0;
  double duration_ms = 0;
};

struct Finding {
  // One of failure, slow_rank, slow_loader, unbalanced_stages, few_micro_batches, communication.
  std::string kind;
  std::vector<int> ranks;
  double cost_ms = 0;  // An estimate of what curing it would save.
  std::string text;
  std::string advice;
};

struct Report {
  // The steps that were measured. None if the trace has no whole step.
  int64_t first_step = 0;
  int64_t last_step = 0;
  int64_t steps = 0;
  double step_ms = 0;
  double between_steps_ms = 0;  // In all: evaluations, checkpoints and a late host.
  double clock_error_ms = 0;
  int stages = 1;
  int64_t micro_batches = 1;
  std::string schedule;  // These three are as in a RankTimeline.
  int chunks = 1;
  double planned_bubble = 0;

  std::vector<Finding> findings;  // The costliest first, as in the lists below.
  std::vector<RankReport> ranks;
  std::vector<ActorReport> actors;
  std::vector<OpReport> ops;  // Those that were timed, without the collectives.
  std::vector<CollectiveReport> collectives;
  std::vector<GradientReport> gradients;

  int64_t critical_step = 0;  // The one of median length.
  std::vector<PathEntry> critical_path;
  std::vector<Leg> critical_legs;  // Of all measured steps, in order.
};

}  // namespace troupe::inspect
