#include "launcher/signals.h"

#include <glog/logging.h>
#include <pthread.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <cstring>
#include <iostream>

namespace troupe {
namespace {

constexpr int kBrokenPipe = SIGPOLL;  // Nothing else here uses it.

sigset_t Signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGUSR1, SIGTERM, SIGINT, SIGXCPU, kBrokenPipe})
    sigaddset(&signals, signal);
  // A blocked signal is queued even if it is ignored, and nohup means it to be.
  struct sigaction hangup{};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) sigaddset(&signals, SIGHUP);
  return signals;
}

// SIGPIPE goes to the thread that wrote, so the listener hears of it by another signal.
void ForwardBrokenPipe(int /*signal*/) { kill(getpid(), kBrokenPipe); }

}  // namespace

StopSignals::StopSignals(OnBrokenPipe on_broken_pipe) {
  const sigset_t signals = Signals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::signal(SIGPIPE, on_broken_pipe == OnBrokenPipe::kStop ? ForwardBrokenPipe : SIG_IGN);
  listener_ = std::thread([this] { Listen(); });
}

// The signals stay blocked: one that comes now must not turn a clean end into a failure.
StopSignals::~StopSignals() {
  closing_ = true;
  pthread_kill(listener_.native_handle(), SIGUSR1);
  listener_.join();
}

void StopSignals::Listen() {
  const sigset_t signals = Signals();
  for (int signal = 0; sigwait(&signals, &signal) == 0 && !closing_;) {
    const bool again = stop_.exchange(true);
    LOG(INFO) << "stopping on a signal: " << strsignal(signal == kBrokenPipe ? SIGPIPE : signal);
    if (signal != SIGINT) continue;
    if (again) std::_Exit(128 + SIGINT);
    std::cerr << "\ntroupe: note: stopping after this step; Ctrl-C again quits without saving\n";
  }
}

}  // namespace troupe
