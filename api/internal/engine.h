// What runs eager work on one device of one rank. An op, its gradient, a change of layout and an
// optimiser's step are each a small graph, which the compiler lays out and lowers once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "api/internal/tensor_spec.h"
#include "base/buffer.h"
#include "job/plan/plan.pb.h"
#include "runtime/execute/bind.h"
#include "runtime/execute/fault_watch.h"
#include "runtime/execute/rank.h"

namespace troupe::api {

class Engine;
class Program;

// One allocation, which a tensor shares with its views.
struct Memory {
  Memory() = default;
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();

  std::byte* address = nullptr;
  int64_t version = 0;  // Counts changes in place, so that backward() can notice them.
  // Whose shard it holds.
  int rank = 0;
  int ranks = 1;

  // On a GPU: the block, and where it returns to.
  Buffer block;
  int64_t block_bytes = 0;
  std::shared_ptr<Engine> engine;
};

// This rank's shard of a tensor, which outside the placement is empty.
struct Data {
  SpecPointer spec;
  std::shared_ptr<Memory> memory;
  int64_t offset = 0;

  std::byte* address() const { return memory->address + offset; }
};
using DataList = absl::InlinedVector<Data, 4>;

// Local tensors have engines of their own, each the only rank of its world.
class Engine : public std::enable_shared_from_this<Engine> {
 public:
  // Every rank of `host` calls it. With `cuda` the device is a GPU.
  static absl::StatusOr<std::shared_ptr<Engine>> Open(std::shared_ptr<Transport> host,
                                                      std::shared_ptr<CudaBackend> cuda,
                                                      int threads);

  Rank& rank() const { return *rank_; }
  Stream& stream() const { return *rank_->streams[proto::Actor::COMPUTE]; }
  // All of its programs share these two.
  std::span<std::byte> workspace() const { return {workspace_.get(), workspace_bytes_}; }
  FaultWatch& faults() const { return *faults_; }

  // Has shape [0] outside the placement.
  Region ShardOf(const TensorSpec& spec) const;
  int64_t ShardBytes(const TensorSpec& spec) const;

  // Neither clears the memory.
  absl::StatusOr<std::shared_ptr<Memory>> Allocate(int64_t bytes);
  absl::StatusOr<Data> Allocate(const SpecPointer& spec);
  // Between any two of this device and the host. Returns when it is done.
  absl::Status Copy(void* to, const void* from, int64_t bytes) const;

  // This rank's plan for the memory of a graph's variables, and for its instructions if wanted.
  // Those have no names, because an eager op's errors are put at the caller's path.
  proto::Plan Lower(const troupe::Graph& graph, int rank,
                    Instructions* instructions = nullptr) const;

  // The program with this key. All ranks ask for the same keys, so all compile at the same time.
  absl::StatusOr<std::shared_ptr<Program>> Cached(
      const std::string& key,
      absl::FunctionRef<absl::StatusOr<std::shared_ptr<Program>>()> compile);
  int64_t compilations() const { return compilations_; }

 private:
  friend struct Memory;

  absl::StatusOr<Buffer> TakeBlock(int64_t bytes);

  std::shared_ptr<Transport> host_;
  std::shared_ptr<CudaBackend> cuda_;
  std::unique_ptr<Rank> rank_;
  Buffer workspace_;
  size_t workspace_bytes_ = 0;
  std::unique_ptr<FaultWatch> faults_;
  std::unordered_map<std::string, std::shared_ptr<Program>> programs_;
  int64_t compilations_ = 0;

  // Freeing GPU memory waits for the device. One stream orders all its uses, so a block can be
  // handed out again at once.
  std::mutex blocks_mutex_;
  std::multimap<int64_t, Buffer> free_blocks_;
};

// Prints a notice to the standard error stream, as the command does.
void PrintNotice(const std::string& notice);

}  // namespace troupe::api
