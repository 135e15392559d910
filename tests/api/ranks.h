// Runs a test's body on several ranks, with their traffic counted and an emulated GPU to share.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <functional>
#include <memory>
#include <numeric>
#include <string>
#include <vector>

#include "api/creation.h"
#include "api/internal/context.h"
#include "api/launch.h"
#include "api/ops.h"
#include "runtime/execute/rank.h"
#include "tests/emulator/emulated_gpus.h"

#define ASSERT_OK(...) ASSERT_EQ((__VA_ARGS__), absl::OkStatus())

namespace troupe::api {

class CountingTransport final : public Transport {
 public:
  explicit CountingTransport(Transport& inner) : inner_(inner) {}

  int rank() const override { return inner_.rank(); }
  int size() const override { return inner_.size(); }
  absl::StatusOr<std::vector<GroupId>> Connect(std::span<const Group> groups,
                                               std::span<const int> peers) override {
    ++calls;
    return inner_.Connect(groups, peers);
  }
  absl::Status AllReduce(GroupId group, const void* input, void* output, int64_t count, DType dtype,
                         Stream& stream) override {
    ++calls;
    reduced.push_back(count);
    return inner_.AllReduce(group, input, output, count, dtype, stream);
  }
  absl::Status ReduceScatter(GroupId group, const void* input, void* output,
                             std::span<const int64_t> counts, DType dtype,
                             Stream& stream) override {
    ++calls;
    reduced.push_back(std::reduce(counts.begin(), counts.end()));
    return inner_.ReduceScatter(group, input, output, counts, dtype, stream);
  }
  absl::Status AllGather(GroupId group, const void* input, void* output,
                         std::span<const int64_t> counts, DType dtype, Stream& stream) override {
    ++calls;
    return inner_.AllGather(group, input, output, counts, dtype, stream);
  }
  absl::Status Exchange(std::span<const Message> sends, std::span<const Message> receives,
                        Stream& stream) override {
    ++calls;
    return inner_.Exchange(sends, receives, stream);
  }
  void Abort(const absl::Status& reason) override { inner_.Abort(reason); }

  int64_t calls = 0;
  std::vector<int64_t> reduced;  // The elements of each reduction.

 private:
  Transport& inner_;
};

inline absl::StatusOr<std::shared_ptr<CudaBackend>> EmulatedCuda() {
  return EmulatedGpus().backend();
}

inline void OnRanks(int ranks, const std::function<void(CountingTransport&)>& body,
                    const CudaSource& cuda = EmulatedCuda) {
  ASSERT_OK(RunOnThreads(ranks, [&](Transport& world) {
    SCOPED_TRACE(absl::StrCat("rank ", world.rank(), " of ", ranks));
    CountingTransport counted(world);
    return Context::RunAsRank(counted, 1, cuda, [&] {
      body(counted);
      return absl::OkStatus();
    });
  }));
}

inline void OnRanks(int ranks, const std::function<void()>& body) {
  OnRanks(ranks, [&](CountingTransport& /*traffic*/) { body(); });
}

using Floats = std::vector<float>;

inline Floats Values(const Tensor& tensor) {
  const absl::StatusOr<Floats> values = tensor.values<float>();
  EXPECT_EQ(values.status(), absl::OkStatus());
  return values.value_or(Floats());
}

inline testing::Matcher<const Floats&> Near(const Floats& expected, float tolerance = 1e-4F) {
  return testing::Pointwise(testing::FloatNear(tolerance), expected);
}

inline std::string ErrorOf(const absl::Status& status) { return std::string(status.message()); }
template <typename Result>
std::string ErrorOf(const Result& result) {
  return ErrorOf(result.status());
}

// Values between -1 and 1 that depend only on the position and on `phase`.
inline Tensor Waves(const Shape& shape, const TensorOptions& options = {}, float phase = 0) {
  Floats values(ElementCount(shape));
  for (size_t index = 0; index < values.size(); ++index) {
    values[index] = std::sin(phase + 1.7F * static_cast<float>(index * index % 101));
  }
  return from_values(values, shape, options);
}

inline std::string ScratchFile(const std::string& name) { return testing::TempDir() + "/" + name; }

}  // namespace troupe::api
