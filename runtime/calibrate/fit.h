// From traces of the probes to the numbers of a proto::Hardware.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "inspect/timeline.h"
#include "job/job.pb.h"

namespace troupe {

// One op of a probe, and its median time.
struct Timing {
  std::string kind;
  double flops = 0;
  double bytes = 0;
  double seconds = 0;
};

struct ProbeTimes {
  std::vector<Timing> kernels;
  std::map<int64_t, double> all_reduces;  // Seconds by bytes, from when the last rank arrived.
  double step_seconds = 0;
  double firing_seconds = 0;  // What a firing takes besides its ops.
};

ProbeTimes TimesOf(const inspect::Timeline& trace);

// Sets the rate of memory and the fixed times, from probes of growing size.
void FitMemory(std::span<const ProbeTimes> probes, proto::Hardware& hardware);
// After that: adds the arithmetic of the probes' precision.
void FitArithmetic(std::span<const ProbeTimes> probes, proto::Train::Precision precision,
                   proto::Hardware& hardware);

struct Link {
  double seconds = 0;
  double bytes_per_second = 0;
};
Link FitLink(const ProbeTimes& probe, int64_t members);

}  // namespace troupe
