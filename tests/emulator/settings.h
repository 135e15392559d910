// What a test may vary in the emulated GPUs. A correct program gives the same bits under every
// order and grid size.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/status.h"

namespace troupe::emulator {

struct Settings {
  enum class Order : uint8_t { kForward, kReverse, kShuffled };

  // Of a grid's blocks, a block's warps and a warp's threads.
  Order threads = Order::kShuffled;
  // Of the streams that have work ready. Forward runs the oldest work first.
  Order streams = Order::kShuffled;
  int64_t seed = 1;
  // Grids are cut to this, so that each block takes several turns of ForEachBlock.
  int64_t most_blocks = INT32_MAX;
  int64_t memory_bytes = int64_t{16} << 30;  // Of each GPU.

  // What the libraries then have no algorithm for.
  bool no_attention = false;
  bool no_epilogues = false;
  bool no_tensor_core_convolutions = false;
  bool no_unaligned_products = false;
  // The link of each communicator's last member fails in its operation of this number. 0: never.
  int64_t failing_operation = 0;
};

// From text such as "threads=reverse,most_blocks=3,no_attention=1".
absl::StatusOr<Settings> ParseSettings(std::string_view text);

// Since the process began.
struct Counts {
  int64_t launched = 0;  // Kernels and library calls that were started one by one.
  int64_t replayed = 0;  // Those that ran as part of a CUDA graph.
  int64_t library_plans = 0;
  int64_t library_calls = 0;
};

// A test's hold on the emulator in its own process.
class Control {
 public:
  virtual ~Control() = default;
  virtual Settings settings() const = 0;
  virtual void Configure(const Settings& settings) = 0;
  virtual Counts counts() const = 0;
};

// The emulated plug-in exports this beside its entry point.
extern "C" Control* TroupeEmulatorControl();

}  // namespace troupe::emulator
