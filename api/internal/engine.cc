#include "api/internal/engine.h"

#include <algorithm>
#include <bit>
#include <iostream>
#include <new>
#include <utility>

#include "base/byte_size.h"
#include "base/notice.h"
#include "job/lower/lower_nodes.h"
#include "runtime/options.pb.h"

namespace troupe::api {
namespace {

constexpr std::align_val_t kCacheLine{64};

// Eight sizes to each power of two, so that blocks are reused and little of one is wasted.
int64_t BlockBytes(int64_t bytes) {
  const auto grain = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)) / 8);
  return RoundUp(std::max<int64_t>(bytes, 1), std::max(grain, kBufferAlignment));
}

}  // namespace

void PrintNotice(const std::string& notice) { troupe::PrintNotice(std::cerr, notice); }

Memory::~Memory() {
  if (engine == nullptr) {
    ::operator delete(address, kCacheLine);
    return;
  }
  const std::scoped_lock lock(engine->blocks_mutex_);
  engine->free_blocks_.emplace(block_bytes, std::move(block));
}

absl::StatusOr<std::shared_ptr<Engine>> Engine::Open(std::shared_ptr<Transport> host,
                                                     std::shared_ptr<CudaBackend> cuda,
                                                     int threads) {
  auto engine = std::make_shared<Engine>();
  engine->host_ = std::move(host);
  engine->cuda_ = std::move(cuda);
  proto::RunOptions options;
  options.set_threads(threads);
  TROUPE_ASSIGN_OR_RETURN(engine->rank_, Rank::Open(*engine->host_, engine->cuda_.get(), options));
  troupe::Device& device = *engine->rank_->device;
  TROUPE_ASSIGN_OR_RETURN(engine->workspace_, device.Allocate(device.workspace_bytes()));
  engine->workspace_bytes_ = device.workspace_bytes();
  TROUPE_ASSIGN_OR_RETURN(engine->faults_, FaultWatch::Create(device));
  return engine;
}

Region Engine::ShardOf(const TensorSpec& spec) const {
  if (!spec.layout.placement->Contains(rank_->index())) return Region::Whole({0});
  return troupe::ShardOf(spec.type.shape, spec.layout, rank_->index());
}

int64_t Engine::ShardBytes(const TensorSpec& spec) const {
  return ElementCount(ShardOf(spec).shape) * SizeOf(spec.type.dtype);
}

absl::StatusOr<std::shared_ptr<Memory>> Engine::Allocate(int64_t bytes) {
  auto memory = std::make_shared<Memory>();
  memory->rank = host_->rank();
  memory->ranks = host_->size();
  if (cuda_ != nullptr) {
    memory->block_bytes = BlockBytes(bytes);
    TROUPE_ASSIGN_OR_RETURN(memory->block, TakeBlock(memory->block_bytes));
    memory->address = memory->block.get();
    memory->engine = shared_from_this();
    return memory;
  }
  memory->address = static_cast<std::byte*>(::operator new(bytes, kCacheLine, std::nothrow));
  if (memory->address != nullptr) return memory;
  return absl::ResourceExhaustedError(
      absl::StrCat("cannot allocate ", FormatBytes(bytes), " of host memory"));
}

absl::StatusOr<Data> Engine::Allocate(const SpecPointer& spec) {
  TROUPE_ASSIGN_OR_RETURN(std::shared_ptr<Memory> memory, Allocate(ShardBytes(*spec)));
  return Data{spec, std::move(memory)};
}

absl::StatusOr<Buffer> Engine::TakeBlock(int64_t bytes) {
  const std::scoped_lock lock(blocks_mutex_);
  if (auto free = free_blocks_.extract(bytes)) return std::move(free.mapped());
  if (absl::StatusOr<Buffer> block = rank_->device->Allocate(bytes); block.ok()) return block;
  TROUPE_RETURN_IF_ERROR(stream().Synchronize());
  free_blocks_.clear();
  return rank_->device->Allocate(bytes);
}

absl::Status Engine::Copy(void* to, const void* from, int64_t bytes) const {
  TROUPE_RETURN_IF_ERROR(stream().Bind());
  if (bytes > 0) TROUPE_RETURN_IF_ERROR(stream().Copy(to, from, bytes));
  return stream().Synchronize();
}

proto::Plan Engine::Lower(const troupe::Graph& graph, int rank, Instructions* instructions) const {
  proto::Job job;
  for (size_t index = 0; index < graph.variables.size(); ++index) job.add_variable();
  proto::Plan plan;
  plan.set_rank(rank);
  const auto threads = static_cast<int>(workspace_bytes_ / WorkspaceBytes(DeviceKind::kCpu, 1));
  for (Task& task : LowerNodes(graph, job, {rank, rank_->device->kind(), threads}, plan)) {
    task.instruction.clear_name();
    if (instructions != nullptr) instructions->Add(std::move(task.instruction));
  }
  return plan;
}

absl::StatusOr<std::shared_ptr<Program>> Engine::Cached(
    const std::string& key, absl::FunctionRef<absl::StatusOr<std::shared_ptr<Program>>()> compile) {
  // Shapes or numbers that never repeat must not fill the memory.
  constexpr size_t kMostPrograms = 8192;
  if (const auto found = programs_.find(key); found != programs_.end()) return found->second;
  TROUPE_RETURN_IF_ERROR(stream().Bind());
  TROUPE_ASSIGN_OR_RETURN(std::shared_ptr<Program> program, compile());
  ++compilations_;
  if (programs_.size() == kMostPrograms) {
    TROUPE_RETURN_IF_ERROR(stream().Synchronize());
    programs_.clear();
  }
  programs_.emplace(key, program);
  return program;
}

}  // namespace troupe::api
