// cuDNN's graph API describes everything, from a tensor to a plan, by attributes on a descriptor.
#pragma once

#include <cudnn_graph.h>

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/status.h"

namespace troupe::cuda {

// `action` completes "cannot ...".
absl::Status CudnnStatus(cudnnStatus_t status, const char* action);

// Owns a descriptor, and keeps alive those that it refers to. The first failure sticks and passes
// to whatever is built from it, so a chain of calls needs one check at its end.
class CudnnDescriptor {
 public:
  using Name = cudnnBackendAttributeName_t;

  explicit CudnnDescriptor(cudnnBackendDescriptorType_t type);

  template <typename T>
  CudnnDescriptor& Set(Name name, T value) {
    return SetArray(name, TypeOf(value), 1, &value);
  }
  CudnnDescriptor& Set(Name name, const CudnnDescriptor& part);
  CudnnDescriptor& SetIntegers(Name name, std::span<const int64_t> values);
  CudnnDescriptor& SetPointers(Name name, std::span<const void* const> values);
  CudnnDescriptor& Finalize();

  // These read a finalized descriptor.
  absl::StatusOr<int64_t> Integer(Name name) const;
  absl::StatusOr<std::vector<cudnnBackendNumericalNote_t>> NumericalNotes() const;
  absl::StatusOr<int64_t> CountParts(Name name) const;
  // The first `count` descriptors of an attribute, or as many as it has.
  absl::StatusOr<std::vector<CudnnDescriptor>> Parts(Name name, cudnnBackendDescriptorType_t type,
                                                     int64_t count) const;

  cudnnStatus_t status() const { return status_; }
  cudnnBackendDescriptor_t get() const { return descriptor_.get(); }

 private:
  using Type = cudnnBackendAttributeType_t;

  static Type TypeOf(int64_t /*value*/) { return CUDNN_TYPE_INT64; }
  static Type TypeOf(float /*value*/) { return CUDNN_TYPE_FLOAT; }
  static Type TypeOf(void* /*value*/) { return CUDNN_TYPE_VOID_PTR; }
  static Type TypeOf(cudnnHandle_t /*value*/) { return CUDNN_TYPE_HANDLE; }
  static Type TypeOf(cudnnDataType_t /*value*/) { return CUDNN_TYPE_DATA_TYPE; }
  static Type TypeOf(cudnnConvolutionMode_t /*value*/) { return CUDNN_TYPE_CONVOLUTION_MODE; }
  static Type TypeOf(cudnnBackendHeurMode_t /*value*/) { return CUDNN_TYPE_HEUR_MODE; }
  // cuDNN would read eight bytes of an int.
  template <typename T>
  static Type TypeOf(T value) = delete;

  CudnnDescriptor& SetArray(Name name, Type type, int64_t count, const void* values);
  // Gives the number of values that there are.
  absl::StatusOr<int64_t> GetArray(Name name, Type type, int64_t capacity, void* values) const;
  void KeepAlive(const CudnnDescriptor& other);

  cudnnStatus_t status_;
  std::vector<std::shared_ptr<void>> referred_;
  std::shared_ptr<void> descriptor_;
};

}  // namespace troupe::cuda
