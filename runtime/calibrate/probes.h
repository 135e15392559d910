// The jobs that `troupe calibrate` times, as text. They draw their own data.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "job/job.pb.h"

namespace troupe {

inline constexpr int kProbeScales = 9;

// Two kinds of transformer, a perceptron and a convolutional network, each data parallel. Every
// scale has about four times the work of the one before.
std::vector<std::string> ModelProbes(int scale, int ranks, proto::Train::Precision precision);

// All-reduces of each of these sizes among those ranks.
std::string LinkProbe(std::span<const int> ranks, std::span<const int64_t> bytes);

}  // namespace troupe
