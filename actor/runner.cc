#include "actor/runner.h"

#include <algorithm>
#include <future>
#include <map>
#include <system_error>
#include <utility>

#include "absl/strings/str_join.h"
#include "actor/dry_run.h"
#include "actor/stream_thread.h"

namespace troupe {

absl::StatusOr<std::unique_ptr<Runner>> Runner::Start(ActorProgram program,
                                                      const std::vector<Stream*>& streams,
                                                      Callbacks callbacks,
                                                      const std::map<int, int>& guests) {
  TROUPE_RETURN_IF_ERROR(DryRun(program));
  std::unique_ptr<Runner> runner(new Runner());
  RunnerState& shared = *runner->shared_;
  TROUPE_ASSIGN_OR_RETURN(shared.states, ActorState::Initial(program));
  shared.events.resize(program.actors.size());
  shared.program = std::move(program);
  shared.fire = std::move(callbacks.fire);
  runner->on_failure_ = std::move(callbacks.on_failure);
  TROUPE_RETURN_IF_ERROR(runner->AssignStreams(streams, guests));
  TROUPE_RETURN_IF_ERROR(runner->StartThreads());
  return runner;
}

Runner::Runner() : shared_(std::make_unique<RunnerState>()) {}

Runner::~Runner() {
  shared_->stopping = true;
  WakeAll();
  for (std::thread& thread : threads_) thread.join();
}

absl::Status Runner::AssignStreams(const std::vector<Stream*>& streams,
                                   const std::map<int, int>& guests) {
  std::map<Stream*, StreamThread*> owners;
  for (const ActorSpec& actor : shared_->program.actors) {
    if (actor.stream < 0 || actor.stream >= std::ssize(streams) ||
        streams[actor.stream] == nullptr) {
      return Refusal("actor '", actor.name, "' runs on stream ", actor.stream,
                     ", which was not given");
    }
    shared_->streams.push_back(streams[actor.stream]);
    Stream* stream =
        streams[guests.contains(actor.stream) ? guests.at(actor.stream) : actor.stream];
    StreamThread*& owner = owners[stream];
    if (owner == nullptr) {
      const auto first_index = std::ranges::find(streams, stream) - streams.begin();
      streams_.push_back(
          std::make_unique<StreamThread>(*shared_, absl::StrCat("stream ", first_index)));
      owner = streams_.back().get();
    }
    shared_->owners.push_back(owner);
  }
  queued_steps_.resize(streams_.size());
  return absl::OkStatus();
}

absl::Status Runner::StartThreads() {
  for (size_t index = 0; index < streams_.size(); ++index) {
    std::promise<absl::Status> promise;
    std::future<absl::Status> prepared = promise.get_future();
    try {
      threads_.emplace_back([this, index, promise = std::move(promise)]() mutable {
        promise.set_value(streams_[index]->Prepare());
        Serve(index);
      });
    } catch (const std::system_error& error) {
      return absl::ResourceExhaustedError(absl::StrCat("cannot start a thread: ", error.what()));
    }
    TROUPE_RETURN_IF_ERROR(prepared.get());
  }
  return absl::OkStatus();
}

void Runner::Serve(size_t index) {
  for (int64_t step = 0;; ++step) {
    if (const absl::Status status = streams_[index]->RunStep(step); !status.ok()) {
      Fail(status);
      return;
    }
    std::unique_lock lock(mutex_);
    queued_steps_[index] = step + 1;
    // Only the last thread to finish wakes the caller, who may share a core with the others.
    const bool last = std::ranges::min(queued_steps_) > step;
    lock.unlock();
    if (last) progressed_.notify_all();
  }
}

void Runner::Fail(const absl::Status& status) {
  // Whatever goes wrong after the order to stop is an effect of it, not a cause.
  if (shared_->stopping.exchange(true)) return;
  WakeAll();
  if (on_failure_) on_failure_(status);
  const std::scoped_lock lock(mutex_);
  failure_ = status;
  progressed_.notify_all();
}

void Runner::WakeAll() {
  for (const auto& stream : streams_) stream->Wake();
}

void Runner::Admit(int64_t steps) {
  if (steps <= shared_->admitted_steps) return;
  shared_->admitted_steps = steps;
  WakeAll();
}

absl::Status Runner::Await(int64_t steps) {
  if (steps > shared_->admitted_steps) {
    return absl::FailedPreconditionError(absl::StrCat(
        "cannot await ", steps, " steps when ", shared_->admitted_steps.load(), " are admitted"));
  }
  std::unique_lock lock(mutex_);
  progressed_.wait(lock, [&] {
    return !failure_.ok() ||
           std::ranges::all_of(queued_steps_, [&](int64_t queued) { return queued >= steps; });
  });
  if (!failure_.ok() || steps <= complete_steps_) return failure_;
  lock.unlock();

  for (const auto& stream : streams_) {
    if (const absl::Status status = stream->AwaitDevice(steps - 1); !status.ok()) {
      Fail(status);
      lock.lock();
      progressed_.wait(lock, [&] { return !failure_.ok(); });  // Another may have failed first.
      return failure_;
    }
  }
  complete_steps_ = steps;
  return absl::OkStatus();
}

std::string Runner::DescribeWaits() const {
  return absl::StrJoin(streams_, "\n", [](std::string* text, const auto& stream) {
    text->append(stream->Describe());
  });
}

}  // namespace troupe
