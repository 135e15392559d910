// cuDNN's graph API, for the three convolutions.

#include <cudnn_graph.h>
#include <cudnn_version.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <vector>

#include "tests/emulator/convolution.h"
#include "tests/emulator/machine.h"
#include "tests/emulator/violation.h"

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

struct cudnnContext {
  int gpu = 0;
  cudaStream_t stream = nullptr;
};

namespace troupe::emulator {
namespace {

using Name = cudnnBackendAttributeName_t;

// In the order in which the heuristics offer them. As in the real library, the first choices are
// ones that a job may not allow, or that its workspace may not hold.
enum class Engine : uint8_t { kNondeterministic, kTensorCores, kPlain };

// Like the real ones, it refers to its parts and does not own them.
struct Descriptor {
  template <typename T>
  std::vector<T> All(Name name, cudnnBackendAttributeType_t wanted) const {
    const auto found = attributes.find(name);
    if (found == attributes.end() || found->second.type != wanted) {
      Violation("cuDNN: attribute ", static_cast<int>(name), " is missing or has the wrong type");
    }
    std::vector<T> values(found->second.bytes.size() / sizeof(T));
    std::memcpy(static_cast<void*>(values.data()), found->second.bytes.data(),
                found->second.bytes.size());
    return values;
  }
  std::vector<int64_t> Integers(Name name) const { return All<int64_t>(name, CUDNN_TYPE_INT64); }
  template <size_t kCount>
  std::array<int64_t, kCount> Exactly(Name name) const {
    const std::vector<int64_t> values = Integers(name);
    if (values.size() != kCount) Violation("cuDNN: only two-dimensional convolutions are emulated");
    std::array<int64_t, kCount> result;
    std::ranges::copy(values, result.begin());
    return result;
  }
  const Descriptor& Part(Name name) const {
    const Descriptor* part = All<const Descriptor*>(name, CUDNN_TYPE_BACKEND_DESCRIPTOR).at(0);
    if (!part->finalized) Violation("cuDNN: a descriptor is used before it is finalized");
    return *part;
  }

  struct Attribute {
    cudnnBackendAttributeType_t type;
    std::vector<std::byte> bytes;
  };

  cudnnBackendDescriptorType_t type;
  std::map<Name, Attribute> attributes;
  bool finalized = false;
  // Of an engine, or of a configuration of one.
  Engine engine = Engine::kPlain;
  const Descriptor* operation = nullptr;
};

// A convolution as an operation's descriptor has it, with each tensor's id and alignment.
struct Operation {
  explicit Operation(const Descriptor& operation) {
    // Each kind of operation has its own names for x, the weight, y, the window and beta.
    std::array names = {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA};
    if (operation.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR) {
      convolution.result = Convolution::kX;
      names = {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA};
    } else if (operation.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR) {
      convolution.result = Convolution::kWeight;
      names = {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA};
    }
    for (size_t role = 0; role < ids.size(); ++role) {
      const Descriptor& tensor = operation.Part(names[role]);
      const cudnnDataType_t dtype =
          tensor.All<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE).at(0);
      convolution.tensors[role] = {tensor.Exactly<4>(CUDNN_ATTR_TENSOR_DIMENSIONS),
                                   tensor.Exactly<4>(CUDNN_ATTR_TENSOR_STRIDES),
                                   {.is_bf16 = dtype == CUDNN_DATA_BFLOAT16}};
      ids[role] = tensor.Integers(CUDNN_ATTR_TENSOR_UNIQUE_ID).at(0);
      alignments[role] = tensor.Integers(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT).at(0);
    }
    const Descriptor& window = operation.Part(names[3]);
    convolution.padding = window.Exactly<2>(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS);
    convolution.stride = window.Exactly<2>(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES);
    convolution.dilation = window.Exactly<2>(CUDNN_ATTR_CONVOLUTION_DILATIONS);
    convolution.accumulates = operation.All<float>(names[4], CUDNN_TYPE_FLOAT).at(0) != 0;
  }

  std::vector<Engine> Engines() const {
    if (Machine::Get().settings().no_tensor_core_convolutions) return {Engine::kPlain};
    return {Engine::kNondeterministic, Engine::kTensorCores, Engine::kPlain};
  }

  // Tensor cores work on copies of the tensors that do not have their channels last, in eights.
  int64_t WorkspaceBytes(Engine engine) const {
    int64_t bytes = 0;
    for (const Convolution::Tensor& tensor : convolution.tensors) {
      if (engine == Engine::kPlain || (tensor.strides[1] == 1 && tensor.sizes[1] % 8 == 0))
        continue;
      bytes += tensor.count() * static_cast<int64_t>(tensor.elements.element_bytes());
    }
    return bytes;
  }

  Convolution convolution;
  std::array<int64_t, 3> ids = {};
  std::array<int64_t, 3> alignments = {};
};

Descriptor& DescriptorAt(cudnnBackendDescriptor_t opaque) {
  return *static_cast<Descriptor*>(opaque);
}

// Fills the caller's blank descriptors, and returns how many there are to fill.
int64_t GiveEngines(const std::vector<Engine>& engines, const Descriptor* operation,
                    int64_t capacity, void* blanks) {
  for (int64_t index = 0; index < std::min(capacity, std::ssize(engines)); ++index) {
    Descriptor& blank = DescriptorAt(static_cast<cudnnBackendDescriptor_t*>(blanks)[index]);
    blank.engine = engines[index];
    blank.operation = operation;
    blank.finalized = true;
  }
  return std::ssize(engines);
}

}  // namespace

extern "C" {

size_t cudnnGetVersion() { return CUDNN_VERSION; }

const char* cudnnGetErrorString(cudnnStatus_t status) {
  return status == CUDNN_STATUS_BAD_PARAM ? "CUDNN_STATUS_BAD_PARAM" : "CUDNN_STATUS_NOT_SUPPORTED";
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = new cudnnContext{Machine::CurrentGpu()};
  return CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  delete handle;
  return CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t* descriptor) {
  *descriptor = new Descriptor{type};
  return CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  delete &DescriptorAt(descriptor);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t opaque, Name name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* values) {
  Descriptor& descriptor = DescriptorAt(opaque);
  if (descriptor.finalized) Violation("cuDNN: a finalized descriptor is changed");
  const bool is_wide = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_VOID_PTR ||
                       type == CUDNN_TYPE_HANDLE || type == CUDNN_TYPE_BACKEND_DESCRIPTOR;
  const auto* first = static_cast<const std::byte*>(values);
  descriptor.attributes[name] = {type, {first, first + count * (is_wide ? 8 : 4)}};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t opaque) {
  Descriptor& descriptor = DescriptorAt(opaque);
  if (descriptor.type == CUDNN_BACKEND_TENSOR_DESCRIPTOR &&
      std::ranges::min(descriptor.Integers(CUDNN_ATTR_TENSOR_DIMENSIONS)) < 1) {
    return CUDNN_STATUS_BAD_PARAM;
  }
  if (descriptor.type == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR &&
      !Operation(descriptor.Part(CUDNN_ATTR_OPERATIONGRAPH_OPS)).convolution.IsValid()) {
    return CUDNN_STATUS_BAD_PARAM;
  }
  if (descriptor.type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
    Machine::Get().Count(&Counts::library_plans);
  }
  descriptor.finalized = true;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t opaque, Name name,
                                       cudnnBackendAttributeType_t /*type*/, int64_t capacity,
                                       int64_t* count, void* values) {
  const Descriptor& descriptor = DescriptorAt(opaque);
  if (!descriptor.finalized) Violation("cuDNN: a descriptor is read before it is finalized");
  if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS) {
    const Descriptor& operation =
        descriptor.Part(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH).Part(CUDNN_ATTR_OPERATIONGRAPH_OPS);
    *count = GiveEngines(Operation(operation).Engines(), &operation, capacity, values);
  } else if (name == CUDNN_ATTR_ENGINECFG_ENGINE) {
    *count = GiveEngines({descriptor.engine}, descriptor.operation, capacity, values);
  } else if (name == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE) {
    std::vector<cudnnBackendNumericalNote_t> notes;
    if (descriptor.engine != Engine::kPlain) notes.push_back(CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
    if (descriptor.engine == Engine::kNondeterministic) {
      notes.push_back(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC);
    }
    *count = std::ssize(notes);
    std::copy_n(notes.begin(), std::min(capacity, *count),
                static_cast<cudnnBackendNumericalNote_t*>(values));
  } else if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) {
    const Descriptor& chosen = descriptor.Part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
    *static_cast<int64_t*>(values) = Operation(*chosen.operation).WorkspaceBytes(chosen.engine);
    *count = 1;
  } else {
    Violation("cuDNN: reading attribute ", static_cast<int>(name), " is not emulated");
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t variant_pack) {
  const Descriptor& chosen = DescriptorAt(plan).Part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
  const Descriptor& pack = DescriptorAt(variant_pack);
  const std::vector<int64_t> ids = pack.Integers(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  const auto pointers = pack.All<void*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR);
  void* workspace = pack.All<void*>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR).at(0);
  Operation operation(*chosen.operation);
  for (size_t role = 0; role < operation.ids.size(); ++role) {
    operation.convolution.tensors[role].elements.data =
        pointers.at(std::ranges::find(ids, operation.ids[role]) - ids.begin());
  }
  Machine::Get().Launch(handle->stream, [=, engine = chosen.engine, gpu = handle->gpu] {
    for (size_t role = 0; role < operation.ids.size(); ++role) {
      const Convolution::Tensor& tensor = operation.convolution.tensors[role];
      Machine::Get().memory().CheckOnGpu("cuDNN: an operand", tensor.elements.data,
                                         tensor.count() * tensor.elements.element_bytes(), gpu,
                                         operation.alignments[role]);
    }
    UseWorkspace("cuDNN: the workspace", workspace, operation.WorkspaceBytes(engine), gpu);
    operation.convolution.Run();
    Machine::Get().Count(&Counts::library_calls);
  });
  return CUDNN_STATUS_SUCCESS;
}

}  // extern "C"
}  // namespace troupe::emulator

// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
