#include "tests/runtime/cudnn/deviceless.h"

#include <cudnn_graph.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <map>
#include <string_view>

// NOLINTBEGIN(readability-identifier-naming): the linker's and cuDNN's names.

struct cudnnContext {
  cudaStream_t stream = nullptr;
};

extern "C" {
size_t __real_cudnnGetVersion();
decltype(cudnnBackendCreateDescriptor) __real_cudnnBackendCreateDescriptor;
decltype(cudnnBackendSetAttribute) __real_cudnnBackendSetAttribute;
}

namespace troupe {
namespace {

// An H100 SXM, in the form of CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION.
constexpr std::string_view kH100 = R"({
  "deviceName": "NVIDIA H100 80GB HBM3", "deviceVer": 900, "driverVer": 13000,
  "cudaDeviceId": 0, "pciDeviceId": 0, "isTccDriver": 0, "supportCoopLaunch": 1,
  "multiProcessorCount": 132, "smClockRateKHz": 1980000, "memClockRateKHz": 2619000,
  "totalGlobalMem": 85029158912, "l2CacheSize": 52428800,
  "warpSize": 32, "maxCtasPerSM": 32, "maxThreadsPerSM": 2048, "maxThreadsPerBlock": 1024,
  "maxRegistersPerSM": 65536, "regsPerBlock": 65536,
  "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": 232448,
  "reservedSharedMemoryPerBlock": 1024,
  "maxBlockSize": [1024, 1024, 64], "maxGridSize": [2147483647, 65535, 65535]
})";

cudnnBackendDescriptor_t NewDescriptor(cudnnBackendDescriptorType_t type) {
  cudnnBackendDescriptor_t descriptor = nullptr;
  EXPECT_EQ(__real_cudnnBackendCreateDescriptor(type, &descriptor), CUDNN_STATUS_SUCCESS);
  return descriptor;
}

cudnnStatus_t SetH100(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name) {
  static auto* const properties = [] {
    cudnnBackendDescriptor_t made = NewDescriptor(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR);
    EXPECT_EQ(
        __real_cudnnBackendSetAttribute(
            made, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, kH100.size() + 1,
            kH100.data()),  // NOLINT(bugprone-suspicious-stringview-data-usage)
        CUDNN_STATUS_SUCCESS);
    EXPECT_EQ(cudnnBackendFinalize(made), CUDNN_STATUS_SUCCESS);
    return made;
  }();
  return __real_cudnnBackendSetAttribute(descriptor, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
                                         static_cast<const void*>(&properties));
}

// Returns how many values the attribute has.
int64_t Get(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
            cudnnBackendAttributeType_t type, int64_t capacity, void* values) {
  int64_t count = 0;
  EXPECT_EQ(cudnnBackendGetAttribute(descriptor, name, type, capacity, &count, values),
            CUDNN_STATUS_SUCCESS);
  return count;
}

bool UsesTensorCores(cudnnBackendDescriptor_t plan) {
  cudnnBackendDescriptor_t configuration = NewDescriptor(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
  cudnnBackendDescriptor_t engine = NewDescriptor(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  Get(plan, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
      static_cast<void*>(&configuration));
  Get(configuration, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
      static_cast<void*>(&engine));
  std::vector<cudnnBackendNumericalNote_t> notes(CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  notes.resize(Get(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                   std::ssize(notes), notes.data()));
  cudnnBackendDestroyDescriptor(engine);
  cudnnBackendDestroyDescriptor(configuration);
  return std::ranges::count(notes, CUDNN_NUMERICAL_NOTE_TENSOR_CORE) > 0;
}

}  // namespace

DevicelessCudnn& DevicelessCudnn::Get() {
  static DevicelessCudnn cudnn;
  return cudnn;
}

extern "C" {

size_t __wrap_cudnnGetVersion() {
  return DevicelessCudnn::Get().claimed_version.value_or(__real_cudnnGetVersion());
}

cudnnStatus_t __wrap_cudnnCreate(cudnnHandle_t* handle) {
  *handle = new cudnnContext;
  return CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t __wrap_cudnnDestroy(cudnnHandle_t handle) {
  delete handle;
  return CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t __wrap_cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t __wrap_cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
  *stream = handle->stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t __wrap_cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                                  cudnnBackendDescriptor_t* descriptor) {
  const cudnnStatus_t status = __real_cudnnBackendCreateDescriptor(type, descriptor);
  if (status != CUDNN_STATUS_SUCCESS || type != CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR) return status;
  return SetH100(*descriptor, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP);
}

cudnnStatus_t __wrap_cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                              cudnnBackendAttributeName_t name,
                                              cudnnBackendAttributeType_t type, int64_t count,
                                              const void* values) {
  if (type != CUDNN_TYPE_HANDLE) {
    return __real_cudnnBackendSetAttribute(descriptor, name, type, count, values);
  }
  return name == CUDNN_ATTR_EXECUTION_PLAN_HANDLE
             ? SetH100(descriptor, CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP)
             : CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t __wrap_cudnnBackendExecute(cudnnHandle_t /*handle*/, cudnnBackendDescriptor_t plan,
                                         cudnnBackendDescriptor_t /*variant_pack*/) {
  DevicelessCudnn::Execution execution = {UsesTensorCores(plan)};
  Get(plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1,
      &execution.workspace_bytes);
  DevicelessCudnn::Get().executions.push_back(execution);
  return CUDNN_STATUS_SUCCESS;
}

}  // extern "C"
}  // namespace troupe

// NOLINTEND(readability-identifier-naming)
