#pragma once

#include <deque>

#include "job/lower/emitter.h"
#include "job/plan/plan.pb.h"

namespace troupe {

// Cuts the instructions into actors, joins them with registers, and fixes the order of firings.
//
// A register carries the buffers that one actor writes for one set of readers. Registers with no
// buffer order the rest: a write after another stream's read, and each collective after the compute
// that precedes it, so that none starts, or takes its memory, before its place in the order.
void BuildActors(std::deque<Task> tasks, const Timetable& timetable, bool one_op_per_actor,
                 proto::Plan& plan);

}  // namespace troupe
