// What the runner itself costs for a firing that does nothing.
#include <benchmark/benchmark.h>

#include <array>
#include <cstdint>

#include "actor/runner.h"
#include "base/host_stream.h"

namespace troupe {
namespace {

// A producer and a consumer pass pieces through one register.
void EmptyFiring(benchmark::State& state) {
  constexpr int kPiecesPerStep = 1000;
  const int threads = static_cast<int>(state.range(0));
  const int slots = static_cast<int>(state.range(1));
  ActorProgram program = {.actors = {{.name = "producer", .stream = 0, .outputs = {{0}}},
                                     {.name = "consumer", .stream = threads - 1, .inputs = {{0}}}},
                          .registers = {{"piece", slots}}};
  for (int piece = 0; piece < kPiecesPerStep; ++piece)
    program.order.insert(program.order.end(), {0, 1});

  std::array<HostStream, 2> streams;
  const auto runner = Runner::Start(program, {&streams[0], &streams[1]},
                                    {[](const Firing& /*firing*/) { return absl::OkStatus(); }});
  absl::Status status = runner.status();
  for (int64_t step = 0; status.ok() && state.KeepRunningBatch(std::ssize(program.order)); ++step) {
    (*runner)->Admit(step + 2);
    status = (*runner)->Await(step + 1);
  }
  if (!status.ok()) state.SkipWithError(status.ToString());
}

BENCHMARK(EmptyFiring)
    ->ArgNames({"threads", "slots"})
    ->Args({1, 1})
    ->Args({2, 1})
    ->Args({2, 16})
    ->UseRealTime();

}  // namespace
}  // namespace troupe

BENCHMARK_MAIN();
