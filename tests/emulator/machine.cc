#include "tests/emulator/machine.h"

#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "tests/emulator/violation.h"

namespace troupe::emulator {
namespace {

// Says what a fault means, and then leaves it to the handler that was there before.
template <int kSignal>
void ExplainSignal(int code, const char* meaning) {
  static const int kCode = code;
  static const std::string_view kMeaning = meaning;
  static struct sigaction previous;
  struct sigaction action = {};
  action.sa_flags = SA_SIGINFO;
  action.sa_sigaction = [](int /*signal*/, siginfo_t* fault, void* /*context*/) {
    if (fault->si_code == kCode)
      std::ignore = write(STDERR_FILENO, kMeaning.data(), kMeaning.size());
    sigaction(kSignal, &previous, nullptr);
    if (fault->si_code <= 0) raise(kSignal);  // It was sent, so it would not come again by itself.
  };
  sigaction(kSignal, &action, &previous);
}

std::string_view Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace

Machine& Machine::Get() {
  static auto* const machine = new Machine;
  return *machine;
}

int& Machine::CurrentGpu() {
  thread_local int current = 0;
  return current;
}

Machine::Machine() {
  const absl::StatusOr<Settings> settings = ParseSettings(Variable("TROUPE_EMULATOR"));
  if (!settings.ok()) Violation("TROUPE_EMULATOR: ", settings.status().message());
  Configure(*settings);
  ExplainSignal<SIGSEGV>(
      SEGV_PKUERR,
      "emulated GPU: the host, or a GPU without peer access, touched a GPU's memory\n");
  // The kernels are compiled to trap on that.
  ExplainSignal<SIGILL>(ILL_ILLOPN, "emulated GPU: a kernel made a misaligned access\n");
  if (const std::string_view rank = Variable("OMPI_COMM_WORLD_RANK"); rank.empty() || rank == "0") {
    std::fputs("troupe: note: the GPUs are emulated on the CPU\n", stderr);
  }
}

Settings Machine::settings() const {
  const std::scoped_lock lock(mutex_);
  return settings_;
}

void Machine::Configure(const Settings& settings) {
  scheduler_.Configure(settings);
  const std::scoped_lock lock(mutex_);
  settings_ = settings;
}

Counts Machine::counts() const {
  const std::scoped_lock lock(mutex_);
  return counts_;
}

void Machine::Count(int64_t Counts::* counter, int64_t more) {
  const std::scoped_lock lock(mutex_);
  counts_.*counter += more;
}

bool Machine::EnablePeerAccess(int gpu, int peer) {
  const std::scoped_lock lock(mutex_);
  const bool is_new = !peers_[gpu][peer];
  peers_[gpu].set(peer);
  return is_new;
}

void Machine::Enqueue(cudaStream_t stream, Work work, bool copies) {
  if (stream == nullptr) Violation("work on the default stream, which no other stream waits for");
  const int gpu = stream->queue->gpu;
  const GpuSet reach = [&] {
    const std::scoped_lock lock(mutex_);
    return copies ? ~GpuSet() : GpuSet(peers_[gpu]).set(gpu);
  }();
  Work guarded = [this, reach, work = std::move(work)] {
    memory_.Reach(reach);
    return work();
  };
  if (stream->capture) {
    stream->capture->push_back(std::move(guarded));
  } else {
    scheduler_.Push(stream->queue, std::move(guarded));
  }
}

void Machine::Launch(cudaStream_t stream, std::function<void()> kernel) {
  if (stream != nullptr && stream->queue->gpu != CurrentGpu()) {
    Violation("a launch on a stream of GPU ", stream->queue->gpu, " while GPU ", CurrentGpu(),
              " is current");
  }
  const auto counter = stream != nullptr && stream->capture ? &Counts::replayed : &Counts::launched;
  Enqueue(stream, [this, counter, kernel = std::move(kernel)] {
    kernel();
    Count(counter);
    return true;
  });
}

Control* TroupeEmulatorControl() { return &Machine::Get(); }

}  // namespace troupe::emulator
