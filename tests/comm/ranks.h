#pragma once

#include <functional>

#include "comm/transport.h"

namespace troupe {

using RankBody = std::function<void(Transport&)>;

// Runs `body` on a thread for each rank.
void OnThreads(int ranks, const RankBody& body);

// Under mpirun, runs `body` as this process's rank. Otherwise runs it on threads, for several
// numbers of ranks in turn.
void OnEveryRank(const RankBody& body);

Transport::GroupId Connect(Transport& transport, const Transport::Group& group);
Transport::GroupId ConnectEveryone(Transport& transport);

}  // namespace troupe
