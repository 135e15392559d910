#include "runtime/cuda/counters.h"
#include "runtime/cuda/grid.cuh"

namespace troupe::cuda {
namespace {

__global__ void StoreCounters(StepCounters values, StepCounters* to) {
  if (ThreadIndex() == 0) *to = values;
}

}  // namespace

CounterWriter::CounterWriter() : store_(StoreCounters) {}

}  // namespace troupe::cuda
