#include "tests/emulator/grid.h"

#include <sanitizer/common_interface_defs.h>

#include <algorithm>
#include <boost/context/fiber.hpp>
#include <memory>
#include <numeric>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "tests/emulator/violation.h"

namespace troupe::emulator {
namespace {

using boost::context::fiber;

// No multiple of the page size, so that the tops of the stacks fall into different cache sets.
constexpr size_t kStackBytes = (128 << 10) + 256;

struct Stack {
  const void* bottom = nullptr;
  size_t bytes = 0;
};

// Boost.Context's interface to a stack that someone else owns.
struct BorrowedStack {
  boost::context::stack_context allocate() const { return {.size = kStackBytes, .sp = top}; }
  void deallocate(boost::context::stack_context& /*stack*/) const {}

  std::byte* top;
};

// AddressSanitizer must be told when the stack changes.
void BeforeSwitch([[maybe_unused]] void** fake_stack, [[maybe_unused]] const Stack& next) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_start_switch_fiber(fake_stack, next.bottom, next.bytes);
#endif
}
Stack AfterSwitch([[maybe_unused]] void* fake_stack) {
  Stack previous;
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(fake_stack, &previous.bottom, &previous.bytes);
#endif
  return previous;
}

// Where a thread has stopped.
struct Stop {
  enum Kind : uint8_t { kEnd, kBarrier, kExchange };

  bool operator==(const Stop& other) const {
    return kind == other.kind && place.line() == other.place.line();
  }
  std::string Describe() const {
    return kind == kEnd ? "the kernel's end" : absl::StrCat(place.file_name(), ":", place.line());
  }

  Kind kind = kEnd;
  std::source_location place;
};

// The threads of a block. Their fibers live for ever, and run one kernel after another.
class Block {
 public:
  Block() {
    for (int index = 0; index < kMostBlockThreads; ++index) {
      std::byte* bottom = stacks_.get() + index * kStackBytes;
      threads_[index].stack = {bottom, kStackBytes};
      threads_[index].context =
          fiber(std::allocator_arg, BorrowedStack{bottom + kStackBytes}, [this](fiber&& caller) {
            scheduler_ = std::move(caller);
            scheduler_stack_ = AfterSwitch(nullptr);
            for (;; Yield({})) (*kernel_)();
            return fiber();
          });
    }
  }

  void Run(const std::function<void()>& kernel, std::span<const int> warps,
           std::span<const int> lanes) {
    kernel_ = &kernel;
    for (;;) {
      for (const int warp : warps) RunWarp(warp * kWarpSize, lanes);
      for (const int warp : warps) CheckTogether(0, warp * kWarpSize);
      if (threads_[0].stop.kind == Stop::kEnd) return;
    }
  }

  void Yield(const Stop& stop) {
    threads_[coordinates.thread.x].stop = stop;
    void* fake_stack = nullptr;
    BeforeSwitch(&fake_stack, scheduler_stack_);
    fiber caller = std::move(scheduler_).resume();
    scheduler_ = std::move(caller);
    AfterSwitch(fake_stack);
  }

  const uint64_t* Exchange(uint64_t value, std::source_location place) {
    offered_[coordinates.thread.x] = value;
    Yield({Stop::kExchange, place});
    return &exchanged_[coordinates.thread.x / kWarpSize * kWarpSize];
  }

 private:
  struct Thread {
    fiber context;
    Stack stack;
    Stop stop;
  };

  // Up to its next barrier, or its end.
  void RunWarp(int first, std::span<const int> lanes) {
    for (;;) {
      for (const int lane : lanes) {
        Thread& thread = threads_[first + lane];
        coordinates.thread.x = first + lane;
        void* fake_stack = nullptr;
        BeforeSwitch(&fake_stack, thread.stack);
        thread.context = std::move(thread.context).resume();
        AfterSwitch(fake_stack);
      }
      for (int lane = 1; lane < kWarpSize; ++lane) CheckTogether(first, first + lane);
      if (threads_[first].stop.kind != Stop::kExchange) return;
      // A copy, since the first lane may offer its next value before the last has read these.
      std::copy_n(&offered_[first], kWarpSize, &exchanged_[first]);
    }
  }

  void CheckTogether(int a, int b) const {
    if (threads_[a].stop == threads_[b].stop) return;
    Violation("threads diverge: thread ", a, " waits at ", threads_[a].stop.Describe(),
              ", and thread ", b, " at ", threads_[b].stop.Describe());
  }

  std::unique_ptr<std::byte[]> stacks_ =
      std::make_unique_for_overwrite<std::byte[]>(kMostBlockThreads * kStackBytes);
  std::array<Thread, kMostBlockThreads> threads_;
  std::array<uint64_t, kMostBlockThreads> offered_ = {};
  std::array<uint64_t, kMostBlockThreads> exchanged_ = {};
  const std::function<void()>* kernel_ = nullptr;
  fiber scheduler_;
  Stack scheduler_stack_;
};

Block& TheBlock() {
  static auto* const block = new Block;
  return *block;
}

}  // namespace

void RunGrid(const std::function<void()>& kernel, int64_t blocks, int threads,
             const Settings& settings) {
  std::minstd_rand random(settings.seed + blocks);
  const auto in_order = [&](int64_t count) {
    std::vector<int> indices(count);
    std::iota(indices.begin(), indices.end(), 0);
    if (settings.threads == Settings::Order::kReverse) std::ranges::reverse(indices);
    if (settings.threads == Settings::Order::kShuffled) std::ranges::shuffle(indices, random);
    return indices;
  };
  coordinates.blocks = {static_cast<unsigned>(std::min(blocks, settings.most_blocks)), 1, 1};
  for (const int block : in_order(coordinates.blocks.x)) {
    coordinates.block.x = block;
    TheBlock().Run(kernel, in_order(threads / kWarpSize), in_order(kWarpSize));
  }
}

void BlockBarrier(std::source_location place) { TheBlock().Yield({Stop::kBarrier, place}); }

const uint64_t* WarpExchange(unsigned mask, uint64_t value, std::source_location place) {
  if (mask != ~0U)
    Violation("only whole warps are emulated: ", place.file_name(), ":", place.line());
  return TheBlock().Exchange(value, place);
}

}  // namespace troupe::emulator
