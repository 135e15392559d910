#include <filesystem>
#include <sstream>
#include <thread>

#include "api/graph.h"
#include "api/scope.h"
#include "comm/mpi_transport.h"
#include "job/kinds/elementwise.h"
#include "runtime/cpu/cpu_device.h"
#include "tests/api/ranks.h"
#include "tests/comm/subprocess.h"

namespace troupe::api {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

std::string Printed(const Tensor& tensor) { return (std::ostringstream() << tensor).str(); }

TEST(TensorTest, IsLocalOnTheCpuByDefault) {
  const Tensor x = arange(1, 7, 2);
  EXPECT_FALSE(x.is_global());
  EXPECT_EQ(x.device(), Device::cpu());
  EXPECT_THAT(Values(2 * x - ones({3}, {.device = Device::cpu()})), ElementsAre(1, 5, 9));
  EXPECT_EQ(Printed(arange(20, {DType::kI64})),
            "tensor([0, 1, 2, ..., 17, 18, 19], I64 [20], cpu)");
  EXPECT_EQ(sum(x).item().value_or(0), 9);
}

TEST(TensorTest, EverySourceChecksItsOptions) {
  const Placement one("cpu", {0});
  const std::vector<std::function<Tensor(const TensorOptions&)>> sources = {
      [](const TensorOptions& options) { return ones({2}, options); },
      [](const TensorOptions& options) { return zeros({2}, options); },
      [](const TensorOptions& options) { return full({2}, 3, options); },
      [](const TensorOptions& options) { return arange(2, options); },
      [](const TensorOptions& options) { return randn({2}, options); },
      [](const TensorOptions& options) { return from_local(ones({2}), options); },
      [](const TensorOptions& options) { return from_values<float>({1, 2}, {2}, options); }};
  const std::vector<std::pair<TensorOptions, std::string>> refused = {
      {{.device = Device::cpu(), .placement = one},
       "a device or a placement, not both cpu and cpu[0]"},
      {{.placement = one, .sbp = "B, B"}, "needs one entry for each axis of mesh [1]"},
      {{.placement = one, .sbp = "S(1)"}, "axis 1"},
      {{.sbp = "B"}, "needs a placement"},
      {{.placement = Placement("cpu", {0, 1})}, "names rank 1, but the launch has 1 rank"},
      {{.placement = Placement("cpu", {0, 0})}, "names rank 0 twice"},
      {{.placement = Placement("cpu", {})}, "needs one or more ranks"},
      {{.placement = Placement("tpu", {0})}, "not \"tpu\""}};
  for (const auto& source : sources) {
    EXPECT_FALSE(source({}).is_global());
    EXPECT_TRUE(source({.placement = one, .sbp = "B"}).is_global());
    for (const auto& [options, why] : refused)
      EXPECT_THAT(ErrorOf(source(options)), HasSubstr(why));
  }
}

TEST(TensorTest, PlacementsAreInterned) {
  static_assert(sizeof(Placement) == sizeof(void*) && sizeof(Device) <= sizeof(void*));
  EXPECT_EQ(Placement("cpu", {0, 1, 2, 3}, {2, -1}), Placement("cpu", {0, 1, 2, 3}, {2, 2}));
  EXPECT_NE(Placement("cpu", {0, 1}), Placement("cpu", {1, 0}));
  EXPECT_NE(Placement("cpu", {0, 1}), Placement("cuda", {0, 1}));
}

TEST(TensorTest, CreationSendsNothingAndNoLayoutChangesAValue) {
  manual_seed(7);
  const Floats normals = Values(randn({5, 3}, {.placement = Placement::all()}));
  EXPECT_NE(Values(randn({5, 3}, {.placement = Placement::all()})), normals);
  for (int ranks = 1; ranks <= 4; ++ranks) {
    OnRanks(ranks, [&](CountingTransport& traffic) {
      for (const char* sbp : {"B", "S(0)", "S(-1)", "P"}) {
        const TensorOptions options = {.placement = Placement::all(), .sbp = sbp};
        const int64_t calls = traffic.calls;
        manual_seed(7);
        const Tensors made = {ones({5, 3}, options),
                              zeros({5, 3}, options),
                              full({5, 3}, 2.5, options),
                              arange(3, options),
                              randn({5, 3}, options),
                              Waves({5, 3}, options),
                              from_local(ones({2, 2}), options)};
        EXPECT_EQ(traffic.calls, calls) << sbp;
        EXPECT_EQ(Values(made[0]), Floats(15, 1)) << sbp;
        EXPECT_EQ(Values(made[1]), Floats(15, 0));
        EXPECT_EQ(Values(made[2]), Floats(15, 2.5));
        EXPECT_THAT(Values(made[3]), ElementsAre(0, 1, 2));
        EXPECT_EQ(Values(made[4]), normals);
        EXPECT_EQ(Values(made[5]), Values(Waves({5, 3})));
        EXPECT_EQ(Values(sum(made[6])), Floats{4.0F * (sbp[0] == 'B' ? 1 : ranks)});
      }
    });
  }
}

TEST(TensorTest, MovesBetweenAnyTwoLayouts) {
  SKIP_WITHOUT_EMULATOR();
  OnRanks(4, [] {
    const Placement square = Placement::all("cpu", {2, 2});
    const std::vector<std::pair<Placement, std::string>> layouts = {
        {Placement::all(), "B"},
        {Placement::all(), "S(0)"},
        {Placement::all(), "S(1)"},
        {Placement::all(), "P"},
        {square, "S(0), S(1)"},
        {square, "P, S(0)"},
        {Placement("cpu", {3, 1}), "S(1)"},
        {Placement("cpu", {0, 1, 2}), "P"},
        {Placement("cpu", {2}), "B"},
        {Placement("cuda", {1, 2}), "S(0)"}};
    const Floats expected = Values(Waves({5, 3}));
    for (const auto& [from, from_sbp] : layouts) {
      const Tensor x = Waves({5, 3}, {.placement = from, .sbp = from_sbp});
      for (const auto& [to, to_sbp] : layouts) {
        const Tensor y = x.to_global(to, to_sbp);
        EXPECT_EQ(y.placement(), to);
        EXPECT_EQ(y.sbp(), to_sbp);
        EXPECT_EQ(Values(y), expected) << from.name() << from_sbp << to.name() << to_sbp;
      }
    }
  });
}

TEST(TensorTest, ShardsAndPrintsInsideAndOutsideThePlacement) {
  OnRanks(3, [](CountingTransport& traffic) {
    const TensorOptions options = {.placement = Placement("cpu", {2, 0}), .sbp = "S(0)"};
    const Tensor x = arange(3, options);
    const int64_t calls = traffic.calls;
    const std::vector<Floats> shards = {{2}, {}, {0, 1}};
    const std::vector<std::string> texts = {"rank 0 has from [2]: [2]", "nothing on rank 1",
                                            "rank 2 has from [0]: [0, 1]"};
    EXPECT_EQ(x.shape(), Shape{3});
    EXPECT_EQ(Values(x.to_local()), shards[rank()]);
    EXPECT_EQ(Printed(x), "tensor(" + texts[rank()] + ", F32 [3], S(0) on cpu[2, 0])");
    EXPECT_EQ(traffic.calls, calls);
    EXPECT_EQ(Printed(x.whole()), "tensor([0, 1, 2], F32 [3], cpu)");
    EXPECT_THAT(Values(from_local(x.to_local() * 2, options, Shape{3})), ElementsAre(0, 2, 4));
    EXPECT_EQ(from_local(ones({5}), options, Shape{3}).ok(), rank() == 1);
  });
}

TEST(TensorTest, RefusesMixedInputsAndNamesBoth) {
  SKIP_WITHOUT_EMULATOR();
  OnRanks(2, [] {
    const Tensor everywhere = ones({2}, {.placement = Placement::all()});
    EXPECT_EQ(ErrorOf(ones({2}) + everywhere),
              "add: input 0 is local on cpu, but input 1 is global on cpu[0, 1]; move one with "
              "to_global");
    const Tensor second = ones({2}, {.placement = Placement("cpu", {1})});
    EXPECT_THAT(ErrorOf(everywhere * second),
                HasSubstr("input 0 is global on cpu[0, 1], but input 1 is global on cpu[1]"));
    EXPECT_THAT(ErrorOf(ones({2}) - ones({2}, {.device = Device::cuda()})),
                HasSubstr("local on cpu, but input 1 is local on cuda:0"));
    const Scope moved({.placement = Placement("cpu", {0})});
    EXPECT_EQ((everywhere + second).placement(), Placement("cpu", {0}));
  });
}

// Computes on the CPU, but is planned for and allocated from as a GPU is. It lacks `sin`.
class FakeGpu final : public troupe::Device {
 public:
  DeviceKind kind() const override { return DeviceKind::kCuda; }
  std::string description() const override { return "a stand-in"; }
  int64_t workspace_bytes() const override { return cpu_->workspace_bytes(); }
  absl::StatusOr<int64_t> AvailableBytes() const override { return cpu_->AvailableBytes(); }
  absl::StatusOr<Buffer> Allocate(int64_t bytes) override { return cpu_->Allocate(bytes); }
  absl::StatusOr<Buffer> AllocateHost(int64_t bytes) override { return Allocate(bytes); }
  absl::StatusOr<std::unique_ptr<Stream>> NewStream(StreamRole role) override {
    return cpu_->NewStream(role);
  }
  KernelOrError NewKernel(const KernelSpec& spec) override {
    if (spec.op.Is(ops::kSin)) return Refusal("there is no CUDA kernel for 'sin'");
    return cpu_->NewKernel(spec);
  }

 private:
  std::unique_ptr<troupe::Device> cpu_ = *NewCpuDevice(1);
};

class FakeCuda final : public CudaBackend {
 public:
  int device_count() const override { return 1; }
  absl::StatusOr<std::string> DeviceIdentity(int /*ordinal*/) const override { return "only"; }
  absl::StatusOr<std::unique_ptr<troupe::Device>> NewDevice(int /*ordinal*/) override {
    return std::make_unique<FakeGpu>();
  }
  absl::StatusOr<std::unique_ptr<Transport>> NewNcclTransport(Transport& /*host*/, int /*ordinal*/,
                                                              bool /*shares_gpu*/) override {
    return absl::UnimplementedError("threads that share a GPU need none");
  }
};

TEST(TensorTest, EveryRankRefusesAnOpThatTheDeviceLacks) {
  const auto body = [](CountingTransport& /*traffic*/) {
    const Tensor x = zeros({2}, {.placement = Placement("cuda", {1})});
    EXPECT_EQ(ErrorOf(sin(x)), "sin: there is no CUDA kernel for 'sin'");
    EXPECT_THAT(Values(cos(x)), Each(1));
    EXPECT_THAT(ErrorOf(ones({1}, {.device = Device::cuda(3)})), HasSubstr("there is no cuda:3"));
  };
  OnRanks(2, body, [] { return std::make_shared<FakeCuda>(); });
}

TEST(TensorTest, AnErrorPassesThroughLaterCalls) {
  const Tensor bad = matmul(ones({2, 3}), ones({2, 3}));
  ASSERT_THAT(ErrorOf(bad), testing::StartsWith("matmul: cannot multiply [2, 3] by [2, 3]"));
  const Tensor later = sum(relu(bad) * 2).to_local().to(Device::cpu()).detach();
  EXPECT_EQ(later.backward(), bad.status());
  EXPECT_EQ(later.item().status(), bad.status());
  EXPECT_THAT(Printed(later), HasSubstr("error: matmul"));
  EXPECT_EQ(ErrorOf(relu(Tensor())), "relu: the tensor is not defined");
  EXPECT_FALSE(concat({}, 0).ok());
  EXPECT_FALSE(ones({-1}).ok());
  EXPECT_FALSE(ones({int64_t{1} << 40, int64_t{1} << 40}).ok());
  EXPECT_THAT(ErrorOf(from_values<float>({1}, {2})), HasSubstr("needs 2 values, not 1"));
}

TEST(TensorTest, OneRanksBadIdFailsTheOpOnAll) {
  OnRanks(3, [] {
    const Tensor table = ones({4, 2}, {.placement = Placement::all()});
    const TensorOptions rows = {.placement = Placement::all(), .sbp = "S(0)"};
    EXPECT_EQ(ErrorOf(embedding(table, from_values<int32_t>({0, 9, 1}, {3}, rows))),
              "embedding: takes ids from 0 to 3, but got 9");
    EXPECT_TRUE(embedding(table, from_values<int32_t>({0, 3, 1}, {3}, rows)).ok());
  });
}

TEST(TensorTest, InferenceIsCachedByOpAttributesAndLayouts) {
  OnRanks(2, [] {
    const Tensor rows = ones({4, 4}, {.placement = Placement::all(), .sbp = "S(0)"});
    const Tensor other_rows = rows * 3;
    const Tensor columns = rows.to_global("S(1)");
    const Engine& engine = **Context::Current().EngineFor(Location(Placement::all()));
    const int64_t before = engine.compilations();
    const auto compiled = [&](const Tensor& result) {
      return std::pair(result.sbp(), engine.compilations() - before);
    };
    EXPECT_THAT(compiled(sum(rows, {0})), testing::Pair("P", 1));
    EXPECT_THAT(compiled(sum(other_rows, {0})), testing::Pair("P", 1));
    EXPECT_THAT(compiled(sum(rows, {1})), testing::Pair("S(0)", 2));
    EXPECT_THAT(compiled(sum(columns, {1})), testing::Pair("P", 3));
    EXPECT_THAT(compiled(mean(columns, {1})), testing::Pair("P", 4));
    EXPECT_THAT(compiled(sum(rows, {0})), testing::Pair("P", 4));
  });
}

TEST(TensorTest, OnlyLocalTensorsPassBetweenRanksThreads) {
  OnRanks(2, [] {
    const Tensor global = ones({2}, {.placement = Placement::all()});
    Tensor loaded;
    std::thread([&] {
      loaded = arange(2);
      EXPECT_THAT(ErrorOf(relu(global)), HasSubstr("but this thread is rank 0 of 1"));
    }).join();
    EXPECT_THAT(Values(loaded.to_global(Placement::all(), "S(0)")), ElementsAre(0, 1, 0, 1));
  });
}

TEST(LaunchTest, AFailingRankEndsTheOthersWaits) {
  const absl::Status status = launch({.ranks = 3, .threads = 1}, [] {
    if (rank() == 1) return Refusal("rank 1 gives up");
    return ones({3}, {.placement = Placement::all(), .sbp = "P"}).whole().status();
  });
  EXPECT_EQ(status.message(), "rank 1 gives up");
  EXPECT_THAT(ErrorOf(launch({.ranks = 0}, absl::OkStatus)), HasSubstr("ranks must be from 1"));
}

TEST(LaunchTest, WhatOutlivesALaunchIsRefused) {
  SKIP_WITHOUT_EMULATOR();
  std::array<Tensor, 2> kept;
  std::vector<Graph> graphs;
  for (Tensor& tensor : kept) graphs.emplace_back(GraphOptions(), [&] { return tensor + 1; });
  OnRanks(2, [&] {
    kept[rank()] = ones({2}, {.placement = Placement::all("cuda")});
    EXPECT_THAT(Values(graphs[rank()]()), Each(2));
  });
  EXPECT_THAT(ErrorOf(relu(kept[1])), HasSubstr("holds the shard of rank 1 of 2"));
  EXPECT_THAT(ErrorOf(graphs[0]()), HasSubstr("but the launch has 1 rank"));
}

// Starts itself under mpirun, where each rank waits for a tensor that the other never sends.
TEST(LaunchTest, RanksThatWaitForEachOtherEndWithAReport) {
  if (LaunchedByMpi()) {
    launch({.stall_timeout = 2}, [] {
      const Tensor x = ones({1}, {.placement = Placement("cpu", {1 - rank()})});
      return x.to_global(Placement("cpu", {rank()})).status();
    }).IgnoreError();
    return;
  }
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "Open MPI is not built with ThreadSanitizer";
#endif
  const ProcessResult result = RunProcess(UnderMpirun(
      2, {std::filesystem::read_symlink("/proc/self/exe"), "--gtest_filter=*WaitForEachOther*"}));
  EXPECT_EQ(result.exit_status, 1);
  EXPECT_THAT(result.errors, HasSubstr("waits for other ranks"));
}

}  // namespace
}  // namespace troupe::api
