#include "runtime/observe/span_log.h"

#include <algorithm>
#include <utility>

#include "runtime/observe/clock.h"

namespace troupe {

absl::Status SpanLog::PrepareTrace(size_t most_spans) {
  trace_.reserve(most_spans);
  if (profiled_ != nullptr) {
    TROUPE_ASSIGN_OR_RETURN(timer_, profiled_->NewTimer(2 * static_cast<int64_t>(most_spans)));
  }
  return absl::OkStatus();
}

int64_t SpanLog::Stamp(int64_t now) {
  if (timer_ == nullptr) return now;
  timer_->Mark();
  return marks_++;
}

void SpanLog::Begin(const Firing& firing, int op, bool traced, const char* name) {
  if (profiled_ != nullptr) profiled_->PushRange(name);
  overflowed_ |= traced && begun_ == trace_.capacity();
  const Span span{firing, op, traced && !overflowed_, /*unfinished=*/false, SteadyNanoseconds()};
  if (span.traced) {
    ++begun_;
    places_[depth_] = trace_.size();
    trace_.emplace_back(span).start = Stamp(span.start);
  }
  const std::scoped_lock lock(mutex_);
  open_[depth_++] = span;
}

void SpanLog::End() {
  Span span = open_[depth_ - 1];
  span.end = SteadyNanoseconds();
  if (span.traced) trace_[places_[depth_ - 1]].end = Stamp(span.end);
  if (profiled_ != nullptr) profiled_->PopRange();
  const std::scoped_lock lock(mutex_);
  --depth_;
  ring_[ended_++ % kRingSpans] = span;
}

std::vector<SpanLog::Span> SpanLog::LastSpans() const {
  const std::scoped_lock lock(mutex_);
  std::vector<Span> spans;
  for (size_t index = ended_ - std::min(ended_, kRingSpans); index < ended_; ++index) {
    spans.push_back(ring_[index % kRingSpans]);
  }
  for (size_t level = 0; level < depth_; ++level) {
    Span& span = spans.emplace_back(open_[level]);
    span.unfinished = true;
    span.end = SteadyNanoseconds();
  }
  return spans;
}

void SpanLog::DiscardFrom(int64_t step) {
  while (!trace_.empty() && trace_.back().firing.step >= step) trace_.pop_back();
}

absl::StatusOr<std::vector<SpanLog::Span>> SpanLog::TakeTrace() {
  if (timer_ != nullptr) {
    TROUPE_ASSIGN_OR_RETURN(const std::vector<int64_t> times, timer_->Finish());
    for (Span& span : trace_) {
      span.start = times[span.start];
      span.end = times[span.end];
    }
  }
  return std::move(trace_);
}

}  // namespace troupe
