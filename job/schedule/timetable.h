// The one order of firings that all ranks follow.
//
// A timetable lists turns, each a phase and a micro-batch, so that every turn comes after those
// that it needs. Each rank runs its own part of that one sequence. So whichever collective is the
// oldest one still waiting, every rank in it has nothing earlier left to do, and no plan can
// deadlock.
//
// With two stages, where B is a whole backward pass, and I and W are its two parts:
//
//   1F1B          F0  F1  .   .   B0  B0  F2  B1  B1  F3  B2  B2  .   B3  B3
//                 .   F0  B0  B0  F1  B1  B1  F2  B2  B2  F3  B3  B3
//
//   zero bubble   F0  F1  .   B0  B0  F2  B1  B1  F3  B2  B2  B3  B3
//                 .   F0  I0  F1  I1  W0  F2  I2  W1  F3  I3  W2  W3
//
// Every phase takes the micro-batches in order, so gradients add up alike under any schedule.
#pragma once

#include "job/graph/graph.h"
#include "job/job.pb.h"
#include "job/kinds/device_kind.h"

namespace troupe {

// The last pass. Gives each stage's part of a phase, and weight gradients that wait, a phase of
// their own, and numbers the phases as the last micro-batch passes them. Returns whether there are
// several micro-batches.
bool MakeTimetable(Graph& graph, const proto::Job& job, DeviceKind device);

}  // namespace troupe
