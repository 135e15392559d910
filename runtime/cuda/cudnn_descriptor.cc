#include "runtime/cuda/cudnn_descriptor.h"

#include <algorithm>

namespace troupe::cuda {

absl::Status CudnnStatus(cudnnStatus_t status, const char* action) {
  if (status == CUDNN_STATUS_SUCCESS) return absl::OkStatus();
  return absl::InternalError(
      absl::StrCat("cuDNN cannot ", action, ": ", cudnnGetErrorString(status)));
}

CudnnDescriptor::CudnnDescriptor(cudnnBackendDescriptorType_t type) {
  cudnnBackendDescriptor_t descriptor = nullptr;
  status_ = cudnnBackendCreateDescriptor(type, &descriptor);
  if (status_ == CUDNN_STATUS_SUCCESS) descriptor_.reset(descriptor, cudnnBackendDestroyDescriptor);
}

CudnnDescriptor& CudnnDescriptor::Set(Name name, const CudnnDescriptor& part) {
  if (status_ == CUDNN_STATUS_SUCCESS) status_ = part.status_;
  KeepAlive(part);
  cudnnBackendDescriptor_t value = part.get();
  return SetArray(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, static_cast<const void*>(&value));
}

CudnnDescriptor& CudnnDescriptor::SetIntegers(Name name, std::span<const int64_t> values) {
  return SetArray(name, CUDNN_TYPE_INT64, std::ssize(values), values.data());
}

CudnnDescriptor& CudnnDescriptor::SetPointers(Name name, std::span<const void* const> values) {
  return SetArray(name, CUDNN_TYPE_VOID_PTR, std::ssize(values),
                  static_cast<const void*>(values.data()));
}

CudnnDescriptor& CudnnDescriptor::Finalize() {
  if (status_ == CUDNN_STATUS_SUCCESS) status_ = cudnnBackendFinalize(get());
  return *this;
}

absl::StatusOr<int64_t> CudnnDescriptor::Integer(Name name) const {
  int64_t value = 0;
  TROUPE_RETURN_IF_ERROR(GetArray(name, CUDNN_TYPE_INT64, 1, &value).status());
  return value;
}

absl::StatusOr<std::vector<cudnnBackendNumericalNote_t>> CudnnDescriptor::NumericalNotes() const {
  std::vector<cudnnBackendNumericalNote_t> notes(CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  TROUPE_ASSIGN_OR_RETURN(const int64_t count,
                          GetArray(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                                   std::ssize(notes), notes.data()));
  notes.resize(std::min(count, std::ssize(notes)));
  return notes;
}

absl::StatusOr<int64_t> CudnnDescriptor::CountParts(Name name) const {
  return GetArray(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, nullptr);
}

absl::StatusOr<std::vector<CudnnDescriptor>> CudnnDescriptor::Parts(
    Name name, cudnnBackendDescriptorType_t type, int64_t count) const {
  // cuDNN fills descriptors that its caller has made.
  std::vector<CudnnDescriptor> parts;
  std::vector<cudnnBackendDescriptor_t> blanks;
  for (int64_t i = 0; i < count; ++i) {
    CudnnDescriptor& part = parts.emplace_back(type);
    TROUPE_RETURN_IF_ERROR(CudnnStatus(part.status_, "make a descriptor"));
    part.KeepAlive(*this);
    blanks.push_back(part.get());
  }
  TROUPE_ASSIGN_OR_RETURN(const int64_t filled, GetArray(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, count,
                                                         static_cast<void*>(blanks.data())));
  parts.erase(parts.begin() + std::min(filled, count), parts.end());
  return parts;
}

CudnnDescriptor& CudnnDescriptor::SetArray(Name name, Type type, int64_t count,
                                           const void* values) {
  if (status_ == CUDNN_STATUS_SUCCESS) {
    status_ = cudnnBackendSetAttribute(get(), name, type, count, values);
  }
  return *this;
}

absl::StatusOr<int64_t> CudnnDescriptor::GetArray(Name name, Type type, int64_t capacity,
                                                  void* values) const {
  TROUPE_RETURN_IF_ERROR(CudnnStatus(status_, "complete a descriptor"));
  int64_t count = 0;
  TROUPE_RETURN_IF_ERROR(CudnnStatus(
      cudnnBackendGetAttribute(get(), name, type, capacity, &count, values), "read a descriptor"));
  return count;
}

void CudnnDescriptor::KeepAlive(const CudnnDescriptor& other) {
  referred_.insert(referred_.end(), other.referred_.begin(), other.referred_.end());
  referred_.push_back(other.descriptor_);
}

}  // namespace troupe::cuda
