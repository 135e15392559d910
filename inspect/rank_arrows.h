// The flow arrows of a trace that go from one rank to another: from each send to its receiver, and
// from the last rank to arrive at a collective to those that waited for it.
#pragma once

#include <span>
#include <string>

#include "inspect/timeline.h"

namespace troupe::inspect {

// When a rank was in each collective, as bytes to send to the rank that writes the file.
std::string EncodeArrivals(const RankTimeline& rank);

// Takes those of all ranks, in order. Gives events as FormatEvents does, or nothing.
std::string FormatArrowsBetweenRanks(std::span<const std::string> arrivals);

}  // namespace troupe::inspect
