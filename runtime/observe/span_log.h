#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "actor/firing.h"
#include "base/status.h"
#include "base/stream.h"
#include "runtime/cuda/profiled_stream.h"

namespace troupe {

// Records what one stream does: always its last spans, in a ring, and on request those of a trace.
// Recording allocates nothing.
class SpanLog {
 public:
  static constexpr size_t kRingSpans = 4096;
  static constexpr int kWholeFiring = -1;

  // Times are nanoseconds of the host's steady clock.
  struct Span {
    Firing firing;
    int op = kWholeFiring;
    bool traced = false;
    bool unfinished = false;
    int64_t start = 0;
    int64_t end = 0;
  };

  explicit SpanLog(Stream& stream)
      : profiled_(dynamic_cast<ProfiledStream*>(&stream)), ring_(kRingSpans) {}

  // Before the first span: makes room for a trace.
  absl::Status PrepareTrace(size_t most_spans);

  // On the stream's thread. An op's span lies within its firing's.
  void Begin(const Firing& firing, int op, bool traced, const char* name);
  void End();

  // From any thread, with the spans that are still open. On a GPU these times are when work was
  // queued: a device that has failed or hangs can no longer be asked.
  std::vector<Span> LastSpans() const;

  // While the stream is idle: takes the spans of this step and later ones out of the trace.
  void DiscardFrom(int64_t step);

  // Once the stream is idle. On a GPU these times are the device's.
  absl::StatusOr<std::vector<Span>> TakeTrace();
  bool is_on_device() const { return profiled_ != nullptr; }
  bool overflowed() const { return overflowed_; }

 private:
  // What stands for a traced span's time until TakeTrace.
  int64_t Stamp(int64_t now);

  ProfiledStream* const profiled_;  // Null on the host.

  mutable std::mutex mutex_;  // For LastSpans, so hardly ever contended.
  std::vector<Span> ring_;
  size_t ended_ = 0;
  std::array<Span, 2> open_;
  size_t depth_ = 0;

  std::vector<Span> trace_;
  std::array<size_t, 2> places_ = {};  // Of the open spans in the trace.
  size_t begun_ = 0;  // Discarded spans count too, because they have used up marks of the timer.
  bool overflowed_ = false;
  std::unique_ptr<StreamTimer> timer_;
  int64_t marks_ = 0;
};

}  // namespace troupe
