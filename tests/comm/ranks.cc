#include "tests/comm/ranks.h"

#include <memory>
#include <numeric>
#include <thread>
#include <utility>

#include "comm/mpi_transport.h"
#include "comm/thread_transport.h"

namespace troupe {

void OnThreads(int ranks, const RankBody& body) {
  std::vector<std::jthread> threads;
  for (std::unique_ptr<Transport>& transport : NewThreadTransports(ranks)) {
    threads.emplace_back([&body, transport = std::move(transport)] { body(*transport); });
  }
}

void OnEveryRank(const RankBody& body) {
  if (LaunchedByMpi()) {
    // MPI starts once in a process, so all tests share it.
    static const std::unique_ptr<Transport> transport = NewMpiTransport().value();
    body(*transport);
  } else {
    for (const int ranks : {1, 2, 3, 5}) OnThreads(ranks, body);
  }
}

Transport::GroupId Connect(Transport& transport, const Transport::Group& group) {
  return transport.Connect({&group, 1}, {}).value().at(0);
}

Transport::GroupId ConnectEveryone(Transport& transport) {
  Transport::Group everyone(transport.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  return Connect(transport, everyone);
}

}  // namespace troupe
