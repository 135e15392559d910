#include "launcher/signals.h"

#include <pthread.h>

#include <csignal>
#include <cstdlib>
#include <iostream>

namespace troupe {
namespace {

sigset_t Signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGUSR1, SIGTERM, SIGINT}) sigaddset(&signals, signal);
  return signals;
}

}  // namespace

StopSignals::StopSignals() {
  const sigset_t signals = Signals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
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
    if (signal != SIGINT) continue;
    if (again) std::_Exit(128 + SIGINT);
    std::cerr << "\ntroupe: note: stopping after this step; Ctrl-C again quits without saving\n";
  }
}

}  // namespace troupe
