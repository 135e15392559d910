// One table of kernel cases, and a harness that checks any device against it.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "runtime/device/device.h"
#include "tests/runtime/kernels/kernel_case.h"

namespace troupe {

// Covers every kind in job/kinds/ that has a kernel.
std::vector<KernelCase> KernelCases();

// A case runs three times. A device that records kernels makes the second run as a replay.
enum class KernelRun : uint8_t { kFirst, kRepeated, kUnaligned };

// Runs the case on a compute stream that it binds to the calling thread, and reports a GoogleTest
// failure unless the kernel matches the reference, repeats bit for bit, and writes nowhere but in
// its outputs and workspace.
void CheckKernel(Device& device, const KernelCase& test,
                 const std::function<void(KernelRun)>& before_run = nullptr);

}  // namespace troupe
