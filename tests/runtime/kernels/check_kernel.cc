#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

#include "gtest/gtest.h"
#include "tests/runtime/kernels/cases.h"
#include "tests/runtime/kernels/reference.h"

namespace troupe {
namespace {

using Bytes = std::vector<std::byte>;

// Reads as NaN, as -1, and as no valid BOOL.
constexpr std::byte kPoison{0xFF};
constexpr int64_t kGuardBytes = kBufferAlignment;
constexpr double kRelativeError = 5e-5;
constexpr double kSmallestNormal = 0x1p-126;

// Calls visit(zero) with a zero of the dtype's C++ type; for BF16, of its bits.
template <typename Visit>
void WithType(DType dtype, Visit visit) {
  if (dtype == DType::kF32) visit(float{});
  if (dtype == DType::kBF16) visit(uint16_t{});
  if (dtype == DType::kI32) visit(int32_t{});
  if (dtype == DType::kI64) visit(int64_t{});
  if (dtype == DType::kBool) visit(uint8_t{});
}

// A tensor without values is all poison.
Bytes Encode(const TestTensor& tensor) {
  Bytes bytes(ElementCount(tensor.shape) * SizeOf(tensor.dtype), kPoison);
  WithType(tensor.dtype, [&]<typename T>(T element) {
    for (size_t i = 0; i < tensor.values.size(); ++i) {
      const double value = tensor.values[i];
      element = tensor.dtype == DType::kBF16
                    ? static_cast<T>(std::bit_cast<uint32_t>(static_cast<float>(value)) >> 16U)
                    : static_cast<T>(value);
      std::memcpy(&bytes.at(i * sizeof(T)), &element, sizeof(T));
    }
  });
  return bytes;
}

std::vector<double> Decode(const Bytes& bytes, DType dtype) {
  std::vector<double> values(bytes.size() / SizeOf(dtype));
  WithType(dtype, [&]<typename T>(T element) {
    for (size_t i = 0; i < values.size(); ++i) {
      std::memcpy(&element, &bytes[i * sizeof(T)], sizeof(T));
      values[i] = dtype == DType::kBF16
                      ? std::bit_cast<float>(static_cast<uint32_t>(element) << 16U)
                      : static_cast<double>(element);
    }
  });
  return values;
}

// Host bytes that are laid out between guards, and go to the device and back as one piece.
class Image {
 public:
  struct Part {
    int64_t offset;
    int64_t size;
  };

  // The part starts `shift` bytes after an aligned address.
  Part Append(const Bytes& contents, int64_t shift) {
    const Part part = {std::ssize(bytes_) + shift, std::ssize(contents)};
    bytes_.resize(RoundUp(part.offset + part.size, kGuardBytes) + kGuardBytes, kPoison);
    Write(part, contents);
    return part;
  }
  Bytes Read(Part part) const {
    return {bytes_.begin() + part.offset, bytes_.begin() + part.offset + part.size};
  }
  void Write(Part part, const Bytes& contents) {
    std::ranges::copy(contents, bytes_.begin() + part.offset);
  }
  Bytes& bytes() { return bytes_; }

 private:
  Bytes bytes_ = Bytes(kGuardBytes, kPoison);
};

// The bytes of each output, and then of the fault.
absl::StatusOr<std::vector<Bytes>> Run(Device& device, Stream& stream, Kernel& kernel,
                                       std::span<std::byte> workspace, const KernelCase& test,
                                       KernelRun run) {
  const bool aligned = run != KernelRun::kUnaligned;
  Image before;
  const auto append = [&](const std::vector<TestTensor>& tensors) {
    std::vector<Image::Part> parts;
    parts.reserve(tensors.size());
    for (const TestTensor& tensor : tensors) {
      parts.push_back(before.Append(Encode(tensor), aligned ? 0 : SizeOf(tensor.dtype)));
    }
    return parts;
  };
  const std::vector<Image::Part> inputs = append(test.inputs);
  std::vector<Image::Part> written = append(test.outputs);
  const auto fault = std::as_bytes(std::span(&test.fault, 1));
  written.push_back(before.Append({fault.begin(), fault.end()}, 0));

  const StepCounters counters = {test.step, test.micro_batch};
  const auto counter_bytes = std::as_bytes(std::span(&counters, 1));
  const Image::Part counter_part = before.Append({counter_bytes.begin(), counter_bytes.end()}, 0);

  const int64_t size = std::ssize(before.bytes());
  TROUPE_ASSIGN_OR_RETURN(const Buffer memory, device.Allocate(size));
  std::vector<void*> pointers;
  for (const std::vector<Image::Part>& parts : {inputs, written}) {
    for (const Image::Part& part : parts) pointers.push_back(memory.get() + part.offset);
  }
  Image after = before;
  TROUPE_RETURN_IF_ERROR(stream.Copy(memory.get(), before.bytes().data(), size));
  const auto launch = [&](Stream& on) {
    return kernel.Run(
        {.inputs = std::span(pointers).first(inputs.size()),
         .outputs = std::span(pointers).subspan(inputs.size(), test.outputs.size()),
         .stream = &on,
         .workspace = workspace,
         .fault = static_cast<Fault*>(pointers.back()),
         .counters = reinterpret_cast<StepCounters*>(memory.get() + counter_part.offset)});
  };
  std::unique_ptr<Kernel> recording;
  if (run == KernelRun::kRepeated && device.records()) {
    TROUPE_ASSIGN_OR_RETURN(recording, device.Record(launch));
  }
  TROUPE_RETURN_IF_ERROR(recording ? recording->Run({.stream = &stream}) : launch(stream));
  TROUPE_RETURN_IF_ERROR(stream.Copy(after.bytes().data(), memory.get(), size));
  TROUPE_RETURN_IF_ERROR(stream.Synchronize());

  std::vector<Bytes> results;
  for (const Image::Part& part : written) {
    results.push_back(after.Read(part));
    before.Write(part, results.back());
  }
  if (std::memcmp(before.bytes().data(), after.bytes().data(), size) != 0) {
    return absl::DataLossError("wrote to an input or a guard");
  }
  return results;
}

absl::Status CompareOutput(const std::vector<double>& actual, const TestTensor& expected,
                           double slack) {
  double largest = 0;
  for (const double value : expected.values) {
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
  }
  for (size_t i = 0; i < actual.size(); ++i) {
    const double wanted = expected.values[i];
    if (actual[i] == wanted || (std::isnan(actual[i]) && std::isnan(wanted))) continue;
    double allowed = kRelativeError * std::abs(wanted) + slack * largest + kSmallestNormal;
    if (expected.dtype == DType::kBF16) {
      if (actual[i] == RoundedToBF16(wanted)) continue;
      // The error of float arithmetic may tip the rounding the other way.
      allowed = 2 * allowed + std::abs(RoundedToBF16(wanted) - wanted);
    }
    if (!IsFloat(expected.dtype) || !std::isfinite(wanted) ||
        !(std::abs(actual[i] - wanted) <= allowed)) {
      return absl::InternalError(absl::StrCat("element ", i, " is ", actual[i], ", not ", wanted));
    }
  }
  return absl::OkStatus();
}

absl::Status Compare(const std::vector<Bytes>& results, const KernelCase& expected) {
  for (size_t i = 0; i < expected.outputs.size(); ++i) {
    const TestTensor& output = expected.outputs[i];
    TROUPE_RETURN_IF_ERROR(
        Annotate(CompareOutput(Decode(results[i], output.dtype), output, expected.slack),
                 absl::StrCat("output ", i)));
  }
  if (std::memcmp(results.back().data(), &expected.fault, sizeof(Fault)) != 0) {
    return absl::InternalError(absl::StrCat("the fault should be value ", expected.fault.value,
                                            " from kernel ", expected.fault.kernel));
  }
  return absl::OkStatus();
}

absl::Status Check(Device& device, const KernelCase& test,
                   const std::function<void(KernelRun)>& before_run) {
  TROUPE_ASSIGN_OR_RETURN(const auto kernel, device.NewKernel(test.Spec()));
  TROUPE_ASSIGN_OR_RETURN(const auto stream, device.NewStream(Device::StreamRole::kCompute));
  TROUPE_RETURN_IF_ERROR(stream->Bind());
  const int64_t workspace_bytes = test.workspace_bytes.value_or(device.workspace_bytes());
  TROUPE_ASSIGN_OR_RETURN(const Buffer scratch, device.Allocate(workspace_bytes + kGuardBytes));
  const std::span<std::byte> workspace(scratch.get(), workspace_bytes);
  const auto run = [&](KernelRun which) {
    if (before_run) before_run(which);
    return Run(device, *stream, *kernel, workspace, test, which);
  };

  const KernelCase expected = RunReference(test);
  TROUPE_ASSIGN_OR_RETURN(const auto first, run(KernelRun::kFirst));
  TROUPE_RETURN_IF_ERROR(Compare(first, expected));
  // The workspace was zero, which a kernel must not count on.
  const Bytes poison(std::min<int64_t>(workspace_bytes, 1 << 18), kPoison);
  TROUPE_RETURN_IF_ERROR(stream->Copy(workspace.data(), poison.data(), std::ssize(poison)));
  TROUPE_ASSIGN_OR_RETURN(const auto second, run(KernelRun::kRepeated));
  if (first != second) return absl::InternalError("a second run gave other bits");
  TROUPE_ASSIGN_OR_RETURN(const auto shifted, run(KernelRun::kUnaligned));
  TROUPE_RETURN_IF_ERROR(Annotate(Compare(shifted, expected), "with unaligned operands"));

  Bytes guard(kGuardBytes);
  TROUPE_RETURN_IF_ERROR(stream->Copy(guard.data(), scratch.get() + workspace_bytes, kGuardBytes));
  TROUPE_RETURN_IF_ERROR(stream->Synchronize());
  if (guard != Bytes(kGuardBytes)) return absl::DataLossError("wrote past the workspace");
  return absl::OkStatus();
}

}  // namespace

void CheckKernel(Device& device, const KernelCase& test,
                 const std::function<void(KernelRun)>& before_run) {
  const absl::Status status = Check(device, test, before_run);
  EXPECT_TRUE(status.ok()) << test.Name() << ": " << status.message();
}

}  // namespace troupe
