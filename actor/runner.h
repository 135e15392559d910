#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "actor/firing.h"
#include "actor/program.h"
#include "base/status.h"
#include "base/stream.h"

namespace troupe {

struct RunnerState;
class StreamThread;

// Runs a program step after step, on one thread for each stream. A step allocates nothing.
//
// One thread drives it with Admit and Await, and admits at most two steps beyond its last Await.
class Runner {
 public:
  struct Callbacks {
    // Queues an actor's work on its stream. Called on that stream's thread.
    std::function<absl::Status(const Firing&)> fire;
    // Optional. Called once, from the failing thread, before Await reports the failure. It must
    // unblock any `fire` that waits for another rank.
    std::function<void(const absl::Status&)> on_failure;
  };

  // streams[i] serves the actors whose stream is i, and must outlive the runner. Entries with the
  // same pointer share one thread, which follows their merged order. A stream with no actor gets no
  // thread, and may be null. Refuses a program that fails its dry run.
  //
  // `guests` maps a stream to another whose thread serves it too. Their work is queued in the
  // merged order, and may overlap on the device.
  static absl::StatusOr<std::unique_ptr<Runner>> Start(ActorProgram program,
                                                       const std::vector<Stream*>& streams,
                                                       Callbacks callbacks,
                                                       const std::map<int, int>& guests = {});
  // Stops each thread before its next firing, and joins it. Queued device work is left to finish.
  ~Runner();

  // Lets the streams start every step below `steps`. A lower number than before changes nothing.
  void Admit(int64_t steps);
  // Blocks until that many steps are complete on every stream, device work included, or until the
  // first failure, which names its actor.
  absl::Status Await(int64_t steps);

  // A line for each thread: the actor that it fires, or the actor and register that it waits for.
  // Callable from any thread.
  std::string DescribeWaits() const;

 private:
  Runner();

  absl::Status AssignStreams(const std::vector<Stream*>& streams, const std::map<int, int>& guests);
  absl::Status StartThreads();
  void Serve(size_t index);
  void Fail(const absl::Status& status);
  void WakeAll();

  std::unique_ptr<RunnerState> shared_;
  std::function<void(const absl::Status&)> on_failure_;
  std::vector<std::unique_ptr<StreamThread>> streams_;
  std::vector<std::thread> threads_;
  int64_t complete_steps_ = 0;

  std::mutex mutex_;
  std::condition_variable progressed_;
  // For each thread, under the mutex.
  std::vector<int64_t> queued_steps_;
  absl::Status failure_;
};

}  // namespace troupe
