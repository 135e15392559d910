#include "runtime/cuda/library_call.h"

#include <algorithm>

#include "runtime/cuda/cuda_graph.h"
#include "runtime/cuda/cuda_memory.h"
#include "runtime/cuda/launch.h"

namespace troupe::cuda {

bool AreVectorAligned(std::initializer_list<const void*> operands) {
  return std::ranges::all_of(operands,
                             [](const void* data) { return IsAligned(data, kVectorAlignment); });
}

std::unique_ptr<Kernel> NewZeros(const Operand& output) {
  const int64_t bytes = ElementCount(output.shape) * SizeOf(output.dtype);
  return KernelFrom([=](const Launch& launch) {
    return FillWithZeros(*launch.stream, launch.outputs[0], bytes);
  });
}

std::vector<Run> EvenRuns(int64_t total, int64_t count) {
  std::vector<Run> runs;
  for (int64_t first = 0; first < total; first += runs.back().length) {
    runs.push_back({first, DivideRoundingUp(total - first, count - std::ssize(runs))});
  }
  return runs;
}

absl::StatusOr<std::shared_ptr<LibraryContext>> LibraryContext::Create(int ordinal,
                                                                       int multiprocessors) {
  auto context = std::make_shared<LibraryContext>();
  context->ordinal_ = ordinal;
  context->multiprocessors_ = multiprocessors;
  TROUPE_ASSIGN_OR_RETURN(context->placeholder_, AllocateOnGpu(ordinal, kBufferAlignment));
  return context;
}

absl::Status LibraryContext::NoteIfSlicesAreSmall(std::string_view op, int64_t tiles) {
  if (tiles >= multiprocessors_) return absl::OkStatus();
  return fallbacks_.Note(absl::StrCat(
      op, " runs in slices too small to fill the GPU, because memory is short for its workspace"));
}

void LibraryContext::Preload(absl::FunctionRef<absl::Status(cudaStream_t)> call) const {
  RecordGraph(ordinal_, [&](Stream& stream) { return call(NativeStream(stream)); }).IgnoreError();
}

}  // namespace troupe::cuda
