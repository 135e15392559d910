// What the API's handles refer to.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "api/internal/engine.h"
#include "api/module.h"
#include "api/tensor.h"

namespace troupe::api {

class Recorder;
struct TapeEntry;

struct TensorState {
  absl::Status status;
  Data data;  // Only a spec while the tensor is lazy or deferred, and nothing if it failed.

  bool requires_grad = false;
  // False for what is computed from trained tensors alone. As in the compiler, its gradient stays a
  // partial sum until it reaches them.
  bool from_data = true;
  std::shared_ptr<TapeEntry> producer;
  Tensor grad;

  // How a job makes the first value, which a deferred tensor has not made yet. Giving the tensor
  // another value clears it, so that a job cannot quietly start from scratch instead.
  std::optional<Init> init;
  std::atomic<bool> deferred = false;
  std::mutex deferred_mutex;
  std::weak_ptr<ModuleState> owner;

  // Of a lazy tensor.
  std::string name;
  std::weak_ptr<Recorder> recorder;
  int block = 0;  // The block of a loop in which it was made. 0: none.
};

// Apart from its Module, so that moving that leaves all references valid.
struct ModuleState {
  // A tensor or a module.
  struct Member {
    std::string name;
    Tensor tensor;
    bool is_buffer = false;
    std::unique_ptr<Module> module;
  };

  const ModuleState& Root() const { return parent != nullptr ? parent->Root() : *this; }
  // From the root, which has no name.
  std::string Path() const;
  StateDict Tensors(bool with_buffers) const;

  std::string name;
  const ModuleState* parent = nullptr;
  std::deque<Member> members;
  bool training = true;
  bool recompute = false;
};

// With a dot between them, if there are two.
std::string JoinNames(std::string_view first, std::string_view second);

inline const TensorSpec& SpecOf(const Tensor& tensor) { return *tensor.state()->data.spec; }

Tensor NewTensor(Data data);
Tensor Failed(absl::Status status);
// A failure is put at `what` in the current scope.
Tensor OrFailed(std::string_view what, absl::StatusOr<Tensor> result);
Tensor Deferred(SpecPointer spec, Init init);

// This rank's shard, which is made now if it is deferred. Refuses a tensor without a value, and
// another rank's.
absl::StatusOr<const Data*> DataOf(const Tensor& tensor);
// A new tensor with this rank's shard from `from`, which is in host memory.
absl::StatusOr<Tensor> FromHost(const SpecPointer& spec, const void* from);
// Gives `tensor` and its gradient another spec, in place.
absl::Status Redistribute(const Tensor& tensor, const SpecPointer& spec);

}  // namespace troupe::api
