#pragma once

#include <vector>

#include "base/stream.h"
#include "inspect/timeline.h"
#include "job/plan/plan.pb.h"
#include "runtime/execute/rank.h"

namespace troupe {

// By proto::Actor::Stream: the stream on which the plan's actors run.
std::vector<Stream*> StreamsFor(const proto::Plan& plan, const Rank& rank);

// A timeline with no spans yet. An actor's ops are numbered as ForEachInstruction visits them.
inspect::RankTimeline DescribeRank(const proto::Plan& plan, const Rank& rank);

}  // namespace troupe
