#include "api/internal/context.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/cleanup/cleanup.h"
#include "api/internal/recorder.h"
#include "api/internal/state.h"
#include "api/launch.h"
#include "comm/control/control_plane.h"
#include "comm/mpi_transport.h"
#include "comm/thread_transport.h"
#include "runtime/execute/rank.h"

namespace troupe::api {
namespace {

std::unique_ptr<Context>& OwnContext() {
  thread_local std::unique_ptr<Context> context;
  return context;
}

std::shared_ptr<Transport> Alone() { return std::move(NewThreadTransports(1)[0]); }

// The plug-in can be loaded only once, and a program that stays on the CPU never loads it.
absl::StatusOr<std::shared_ptr<CudaBackend>> ProcessCuda() {
  static const absl::NoDestructor<absl::StatusOr<std::shared_ptr<CudaBackend>>> kCuda(
      LoadCudaBackend());
  return *kCuda;
}

// One of the GPUs as the only one, since a rank takes a GPU by its place among the host's ranks.
class OneGpu final : public CudaBackend {
 public:
  OneGpu(std::shared_ptr<CudaBackend> all, int ordinal) : all_(std::move(all)), ordinal_(ordinal) {}

  int device_count() const override { return 1; }
  absl::StatusOr<std::string> DeviceIdentity(int /*ordinal*/) const override {
    return all_->DeviceIdentity(ordinal_);
  }
  absl::StatusOr<std::unique_ptr<troupe::Device>> NewDevice(int /*ordinal*/) override {
    return all_->NewDevice(ordinal_);
  }
  absl::StatusOr<std::unique_ptr<Transport>> NewNcclTransport(Transport& host, int /*ordinal*/,
                                                              bool shares_gpu) override {
    return all_->NewNcclTransport(host, ordinal_, shares_gpu);
  }

 private:
  std::shared_ptr<CudaBackend> all_;
  int ordinal_;
};

absl::Status RunUnderMpi(const LaunchOptions& options,
                         const std::function<absl::Status(Transport&)>& run) {
  constexpr uint32_t kSecondsToFinalize = 60;
  TROUPE_ASSIGN_OR_RETURN(std::unique_ptr<Transport> mpi, NewMpiTransport());
  const auto print = [](std::string_view lines) {
    std::fwrite(lines.data(), 1, lines.size(), stderr);
  };
  Activity activity;
  TROUPE_ASSIGN_OR_RETURN(const std::unique_ptr<ControlPlane> plane,
                          ControlPlane::Start(*mpi, activity,
                                              {options.stall_timeout, options.control_interface,
                                               print, [] { std::_Exit(1); }}));
  WatchedTransport world(*mpi, activity, [&](const absl::Status& reason) {
    std::fflush(stdout);
    plane == nullptr ? mpi->Abort(reason) : plane->Fail(reason);
  });
  absl::Status status = run(world);
  // Others may still wait for this rank, in a call that it never made.
  const auto done =
      activity.Attach(mpi->rank(), [] { return "has returned from launch's function"; });
  activity.BeginWait("MPI_Finalize", kSecondsToFinalize);
  mpi = nullptr;
  activity.EndWait();
  return status;
}

void Enter(ScopeFrame frame) {
  std::vector<ScopeFrame>& scopes = Context::Current().scopes;
  if (!scopes.empty()) {
    if (!frame.options.placement) frame.options.placement = scopes.back().options.placement;
    frame.options.recompute |= scopes.back().options.recompute;
  }
  scopes.push_back(std::move(frame));
}

}  // namespace

std::string UniqueNames::Take(const std::string& name) {
  std::string unique = name;
  while (!repeats_.try_emplace(unique).second) unique = absl::StrCat(name, "_", ++repeats_[name]);
  return unique;
}

OpNames OpNames::InBlock(const std::string& loop, std::string_view role) const {
  OpNames inner;
  inner.loops_ = FullName(loop) + "/";
  inner.prefix_ = absl::StrCat(prefix_, role, "/");
  return inner;
}

Context& Context::Current() {
  std::unique_ptr<Context>& context = OwnContext();
  if (context == nullptr) context = std::make_unique<Context>(Alone(), 0, ProcessCuda);
  return *context;
}

absl::Status Context::RunAsRank(Transport& world, int threads, const CudaSource& cuda,
                                const std::function<absl::Status()>& main) {
  const std::shared_ptr<Transport> borrowed(&world, [](Transport* /*unowned*/) {});
  std::unique_ptr<Context> outer =
      std::exchange(OwnContext(), std::make_unique<Context>(borrowed, threads, cuda));
  const absl::Cleanup restore = [&] { OwnContext() = std::move(outer); };
  // Ranks divide the cores among them now, so that no later call has to.
  absl::Status status = Current().EngineFor(Location(Placement::all())).status();
  if (status.ok()) status = main();
  if (!status.ok() && world.size() > 1) world.Abort(status);
  return status;
}

Context::Context(std::shared_ptr<Transport> world, int threads, CudaSource cuda)
    : world_(std::move(world)), threads_(threads), cuda_(std::move(cuda)) {}

// A graph or a GPU's tensor can keep an engine beyond the launch, whose transports end now.
Context::~Context() {
  for (const auto& [key, engine] : engines_) {
    if (engine == nullptr) continue;
    engine->rank().nccl = nullptr;
    engine->rank().watch = nullptr;
  }
}

absl::StatusOr<Engine*> Context::EngineFor(const Location& location) {
  if (location.is_global()) {
    TROUPE_RETURN_IF_ERROR(location.placement()->status());
    if (const int last = std::ranges::max(location.mesh()->ranks()); last >= world_->size()) {
      return Refusal("placement ", location.placement()->name(), " names rank ", last,
                     ", but the launch has ", world_->size(),
                     world_->size() == 1 ? " rank" : " ranks");
    }
  }
  std::shared_ptr<Engine>& engine =
      engines_[{location.is_global(), location.is_cuda(), location.device().index()}];
  if (engine == nullptr) {
    TROUPE_ASSIGN_OR_RETURN(engine, Open(location));
  }
  return engine.get();
}

absl::StatusOr<std::shared_ptr<Engine>> Context::Open(const Location& location) {
  std::shared_ptr<CudaBackend> gpus;
  if (location.is_cuda()) {
    absl::StatusOr<std::shared_ptr<CudaBackend>> cuda = cuda_();
    if (!cuda.ok()) return Refusal("cannot use cuda: ", cuda.status().message());
    gpus = *std::move(cuda);
  }
  if (location.is_global()) return Engine::Open(world_, std::move(gpus), threads_);
  if (gpus != nullptr) {
    const int index = location.device().index();
    if (index < 0 || index >= gpus->device_count()) {
      return Refusal("there is no ", location.device().name(), "; the GPUs are numbered 0 to ",
                     gpus->device_count() - 1);
    }
    gpus = std::make_shared<OneGpu>(std::move(gpus), index);
  }
  TROUPE_ASSIGN_OR_RETURN(const Engine* cpu, EngineFor(Location(Placement::all())));
  return Engine::Open(Alone(), std::move(gpus), cpu->rank().target.threads);
}

Device Context::DeviceOf(const Location& location) {
  if (!location.is_global() || !location.is_cuda()) return location.device();
  const absl::StatusOr<std::shared_ptr<CudaBackend>> cuda = cuda_();
  const absl::StatusOr<Engine*> cpu = EngineFor(Location(Placement::all()));
  if (!cuda.ok() || !cpu.ok()) return Device::cuda();
  const std::vector<int>& neighbours = (*cpu)->rank().sharers;
  const auto place = std::ranges::find(neighbours, world_->rank()) - neighbours.begin();
  return Device::cuda(static_cast<int>(place) % (*cuda)->device_count());
}

std::string Context::Path(std::string_view last) const {
  std::string path;
  // A module knows its path within its model, which follows the path at which that was entered.
  const ModuleState* model = nullptr;
  std::string around_model;
  for (const ScopeFrame& frame : scopes) {
    if (frame.module == nullptr) {
      path = JoinNames(path, frame.options.name);
      continue;
    }
    if (std::exchange(model, &frame.module->Root()) != &frame.module->Root()) around_model = path;
    path = JoinNames(around_model, frame.module->Path());
  }
  return JoinNames(path, last);
}

absl::Status Context::Locate(std::string_view what, const absl::Status& status) const {
  const std::string path = Path();
  const absl::Status named =
      status.message().starts_with(absl::StrCat(what, ": ")) ? status : Annotate(status, what);
  return path.empty() ? named : Annotate(named, path);
}

Scope::Scope(ScopeOptions options) { Enter({std::move(options)}); }

Scope::Scope(const Module& module) {
  Enter({{.recompute = module.state()->recompute}, module.state().get()});
  if (Recorder* recorder = Context::Current().recorder.get()) recorder->LearnNames(module.state());
}

Scope::~Scope() {
  Context& context = Context::Current();
  const bool recomputed = context.scopes.back().options.recompute;
  context.scopes.pop_back();
  const bool still = !context.scopes.empty() && context.scopes.back().options.recompute;
  if (context.recorder != nullptr && recomputed && !still) context.recorder->KeepLastOp();
}

NoGrad::NoGrad() : was_enabled_(std::exchange(Context::Current().gradients_enabled, false)) {}
NoGrad::~NoGrad() { Context::Current().gradients_enabled = was_enabled_; }

absl::Status launch(const LaunchOptions& options, const std::function<absl::Status()>& main) {
  constexpr int kMostThreadRanks = 256;
  constexpr int kMostThreads = 1024;
  constexpr int kMostSeconds = 1'000'000;
  if (options.ranks < 1 || options.ranks > kMostThreadRanks) {
    return Refusal("launch: ranks must be from 1 to ", kMostThreadRanks, ", not ", options.ranks);
  }
  if (options.threads < 0 || options.threads > kMostThreads) {
    return Refusal("launch: threads must be from 0 to ", kMostThreads, ", not ", options.threads);
  }
  if (!(options.stall_timeout >= 0 && options.stall_timeout <= kMostSeconds)) {
    return Refusal("launch: stall_timeout must be from 0 to ", kMostSeconds, ", not ",
                   options.stall_timeout);
  }
  const auto run = [&](Transport& world) {
    return Context::RunAsRank(world, options.threads, ProcessCuda, main);
  };
  return LaunchedByMpi() ? RunUnderMpi(options, run) : RunOnThreads(options.ranks, run);
}

int rank() { return Context::Current().world().rank(); }
int world_size() { return Context::Current().world().size(); }

void manual_seed(uint64_t seed) {
  Context& context = Context::Current();
  context.local_draws = context.global_draws = {.seed = seed};
}

}  // namespace troupe::api
