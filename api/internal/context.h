// What a thread's calls go by: its rank, its engines, its scopes and the graph that it is building.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "api/internal/engine.h"
#include "api/scope.h"

namespace troupe::api {

class Recorder;
struct ModuleState;

// Gives "name", then "name_1", and so on.
class UniqueNames {
 public:
  std::string Take(const std::string& name);

 private:
  std::unordered_map<std::string, int64_t> repeats_;
};

// Names the ops of a job, or of one block of a loop in it. A block sees the tensors around it by
// name, so its own names start with its role, as in "body/add", and hide none of those.
class OpNames {
 public:
  std::string Take(const std::string& name) { return prefix_ + unique_.Take(name); }
  const std::string& prefix() const { return prefix_; }
  // What the compiler calls the op of this name, as in "while_loop/body/add".
  std::string FullName(const std::string& name) const { return loops_ + name; }
  // For the "condition" or the "body" of the loop that has taken the name `loop` here.
  OpNames InBlock(const std::string& loop, std::string_view role) const;

 private:
  std::string loops_;
  std::string prefix_;
  UniqueNames unique_;
};

// Random numbers are keyed as in a job, by seed, name and step. Eager code names its draws as a
// graph of the same code would, and so gets the same numbers.
struct Generator {
  uint64_t seed = 0;
  int64_t step = 0;
  OpNames ops;          // In this step.
  UniqueNames tensors;  // Since the seed was set.

  void NextStep() {
    ++step;
    ops = {};
  }
};

struct ScopeFrame {
  ScopeOptions options;  // With the placement and the recomputation of the frames around it.
  const ModuleState* module = nullptr;
};

// Gives the GPUs, or why there are none.
using CudaSource = std::function<absl::StatusOr<std::shared_ptr<CudaBackend>>()>;

class Context {
 public:
  static Context& Current();
  // Runs `main` on this thread as the rank that `world` belongs to.
  static absl::Status RunAsRank(Transport& world, int threads, const CudaSource& cuda,
                                const std::function<absl::Status()>& main);

  Context(std::shared_ptr<Transport> world, int threads, CudaSource cuda);
  ~Context();

  const Transport& world() const { return *world_; }
  // For a global location on GPUs, the first call connects them, and so every rank must make it.
  absl::StatusOr<Engine*> EngineFor(const Location& location);
  // Where this rank has its shards of the location's tensors.
  Device DeviceOf(const Location& location);

  // Local tensors count apart, so that what one rank does alone cannot change a global draw.
  Generator& GeneratorFor(const Location& location) {
    return location.is_global() ? global_draws : local_draws;
  }

  // As in "blocks.3.mlp.up", with `last` as one more part.
  std::string Path(std::string_view last = {}) const;
  // Puts the path and `what` in front of an error.
  absl::Status Locate(std::string_view what, const absl::Status& status) const;

  Generator local_draws;
  Generator global_draws;
  std::vector<ScopeFrame> scopes;
  bool gradients_enabled = true;
  std::shared_ptr<Recorder> recorder;  // Null outside a build.
  int64_t taped_ops = 0;
  std::string key;  // Of the op that is being looked up. Kept for its capacity.

 private:
  absl::StatusOr<std::shared_ptr<Engine>> Open(const Location& location);

  std::shared_ptr<Transport> world_;
  int threads_;
  CudaSource cuda_;
  // By whether it is global, whether it is a GPU, and a local GPU's index.
  std::map<std::tuple<bool, bool, int>, std::shared_ptr<Engine>> engines_;
};

}  // namespace troupe::api
