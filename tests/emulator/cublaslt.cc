// The part of cuBLASLt that Troupe calls. Matrices are column-major, as in the real one.

#include <cublasLt.h>

#include <array>
#include <cmath>
#include <cstring>
#include <numbers>
#include <utility>

#include "tests/emulator/machine.h"
#include "tests/emulator/matrix.h"
#include "tests/emulator/violation.h"

namespace troupe::emulator {
namespace {

struct Layout {
  // Seen as row-major, it is the transpose of matrix `index` of the batch.
  MatrixView Transposed(const void* data, int64_t index) const {
    return {{const_cast<void*>(data), is_bf16}, index * stride, columns, rows, leading};
  }
  size_t bytes() const {
    return ((batch - 1) * stride + (columns - 1) * leading + rows) * (is_bf16 ? 2 : 4);
  }

  bool is_bf16 = false;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t leading = 0;
  int32_t batch = 1;
  int64_t stride = 0;
};

struct Description {
  bool Has(uint32_t part) const { return (epilogue & part) == part; }

  int32_t transpose_a = CUBLAS_OP_N;
  int32_t transpose_b = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  int64_t aux_leading = 0;
  void* bias = nullptr;
  void* aux = nullptr;
};

// It also serves as the algorithm, which then needs all that it was promised.
struct Preference {
  uint64_t workspace_bytes = 0;
  uint32_t reduction_schemes = CUBLASLT_REDUCTION_SCHEME_MASK;
  std::array<uint32_t, 4> alignments = {256, 256, 256, 256};  // Of A, B, C and D.
};
static_assert(sizeof(Preference) <= sizeof(cublasLtMatmulAlgo_t));

// The library's opaque types are large enough to hold ours.
template <typename T, typename Opaque>
T Read(const Opaque* opaque) {
  static_assert(sizeof(T) <= sizeof(Opaque));
  T value;
  std::memcpy(static_cast<void*>(&value), opaque, sizeof(T));
  return value;
}
template <typename T, typename Opaque>
cublasStatus_t Write(Opaque* opaque, const T& value) {
  std::memcpy(opaque, &value, sizeof(T));
  return CUBLAS_STATUS_SUCCESS;
}

template <typename T>
void Set(T& field, const void* value, size_t bytes) {
  if (bytes != sizeof(T)) Violation("cuBLASLt: an attribute of ", sizeof(T), " bytes gets ", bytes);
  std::memcpy(static_cast<void*>(&field), value, bytes);
}

float Activate(const Description& description, float x) {
  if (description.Has(CUBLASLT_EPILOGUE_RELU)) return x < 0 ? 0 : x;
  if (!description.Has(CUBLASLT_EPILOGUE_GELU)) return x;
  // 0.5 (1 + tanh(z)) as a sigmoid, which keeps its precision for negative x.
  const float z = std::sqrt(2 * std::numbers::inv_pi_v<float>) * (x + 0.044715F * x * x * x);
  return x / (1 + std::exp(-2 * z));
}

// D = epilogue(alpha op(A) op(B) + beta C), where C has D's layout.
struct Matmul {
  bool IsValid() const {
    const auto [m, k] =
        description.transpose_a != 0 ? std::pair(a.columns, a.rows) : std::pair(a.rows, a.columns);
    const auto [depth, n] =
        description.transpose_b != 0 ? std::pair(b.columns, b.rows) : std::pair(b.rows, b.columns);
    if (m != d.rows || n != d.columns || k != depth) return false;
    if (a.batch != d.batch || b.batch != d.batch) return false;
    if (a.is_bf16 != b.is_bf16 || (d.is_bf16 && !a.is_bf16)) return false;
    return !description.Has(CUBLASLT_EPILOGUE_GELU_AUX) ||
           (description.aux_leading % 8 == 0 && description.aux_leading >= d.rows);
  }

  void CheckMemory(const Preference& algorithm, int gpu) const {
    const Memory& memory = Machine::Get().memory();
    memory.CheckOnGpu("cuBLASLt: A", a_data, a.bytes(), gpu, algorithm.alignments[0]);
    memory.CheckOnGpu("cuBLASLt: B", b_data, b.bytes(), gpu, algorithm.alignments[1]);
    memory.CheckOnGpu("cuBLASLt: C", c_data, d.bytes(), gpu, algorithm.alignments[2]);
    memory.CheckOnGpu("cuBLASLt: D", d_data, d.bytes(), gpu, algorithm.alignments[3]);
    const size_t element = d.is_bf16 ? 2 : 4;
    if (description.Has(CUBLASLT_EPILOGUE_BIAS)) {
      memory.CheckOnGpu("cuBLASLt: the bias", description.bias, d.rows * element, gpu, element);
    }
    if (description.Has(CUBLASLT_EPILOGUE_GELU_AUX)) {
      memory.CheckOnGpu("cuBLASLt: the auxiliary output", description.aux,
                        d.columns * description.aux_leading * element, gpu, 16);
    }
  }

  void Run() const {
    const Elements bias = {description.bias, d.is_bf16};
    const Elements aux = {description.aux, d.is_bf16};
    for (int64_t index = 0; index < d.batch; ++index) {
      Matrix result = Product({b.Transposed(b_data, index).Load(), description.transpose_b != 0},
                              {a.Transposed(a_data, index).Load(), description.transpose_a != 0});
      const MatrixView c = d.Transposed(c_data, index);
      result.ForEach([&](int64_t column, int64_t row, float& value) {
        value *= alpha;
        if (beta != 0) value += beta * c.elements.Load(c.offset + column * d.leading + row);
        if (description.Has(CUBLASLT_EPILOGUE_BIAS)) value += bias.Load(row);
        if (description.Has(CUBLASLT_EPILOGUE_GELU_AUX)) {
          aux.Store(column * description.aux_leading + row, value);
        }
        value = Activate(description, value);
      });
      d.Transposed(d_data, index).Store(result);
    }
  }

  Description description;
  Layout a, b, d;
  const void* a_data = nullptr;
  const void* b_data = nullptr;
  const void* c_data = nullptr;
  void* d_data = nullptr;
  float alpha = 1;
  float beta = 0;
};

}  // namespace
}  // namespace troupe::emulator

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

struct cublasLtContext {
  int gpu = 0;
};

namespace troupe::emulator {
extern "C" {

size_t cublasLtGetVersion() { return CUBLAS_VERSION; }

const char* cublasLtGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED ? "the requested functionality is not supported"
                                               : "an unsupported value or parameter was passed";
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  *handle = new cublasLtContext{Machine::CurrentGpu()};
  return CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
  if (rows == 0 || columns == 0 || std::cmp_less(leading, rows)) return CUBLAS_STATUS_INVALID_VALUE;
  *layout = new cublasLtMatrixLayoutOpaque_t;
  return Write(*layout, Layout{type == CUDA_R_16BF, static_cast<int64_t>(rows),
                               static_cast<int64_t>(columns), leading});
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  delete layout;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t opaque,
                                                cublasLtMatrixLayoutAttribute_t name,
                                                const void* value, size_t bytes) {
  auto layout = Read<Layout>(opaque);
  if (name == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) {
    Set(layout.batch, value, bytes);
  } else if (name == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET) {
    Set(layout.stride, value, bytes);
  } else {
    Violation("cuBLASLt: layout attribute ", static_cast<int>(name), " is not emulated");
  }
  return Write(opaque, layout);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* description,
                                        cublasComputeType_t /*arithmetic*/,
                                        cudaDataType_t /*scale_type*/) {
  *description = new cublasLtMatmulDescOpaque_t;
  return Write(*description, Description());
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t description) {
  delete description;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t opaque,
                                              cublasLtMatmulDescAttributes_t name,
                                              const void* value, size_t bytes) {
  auto description = Read<Description>(opaque);
  if (name == CUBLASLT_MATMUL_DESC_TRANSA) {
    Set(description.transpose_a, value, bytes);
  } else if (name == CUBLASLT_MATMUL_DESC_TRANSB) {
    Set(description.transpose_b, value, bytes);
  } else if (name == CUBLASLT_MATMUL_DESC_EPILOGUE) {
    Set(description.epilogue, value, bytes);
  } else if (name == CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD) {
    Set(description.aux_leading, value, bytes);
  } else if (name == CUBLASLT_MATMUL_DESC_BIAS_POINTER) {
    Set(description.bias, value, bytes);
  } else if (name == CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER) {
    Set(description.aux, value, bytes);
  } else {
    Violation("cuBLASLt: matmul attribute ", static_cast<int>(name), " is not emulated");
  }
  return Write(opaque, description);
}

cublasStatus_t cublasLtMatmulPreferenceInit_internal(cublasLtMatmulPreference_t preference,
                                                     size_t /*bytes*/) {
  return Write(preference, Preference());
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t opaque,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void* value, size_t bytes) {
  auto preference = Read<Preference>(opaque);
  const size_t operand = name - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
  if (name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) {
    Set(preference.workspace_bytes, value, bytes);
  } else if (name == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK) {
    Set(preference.reduction_schemes, value, bytes);
  } else if (operand < preference.alignments.size()) {
    Set(preference.alignments[operand], value, bytes);
  } else {
    Violation("cuBLASLt: preference ", static_cast<int>(name), " is not emulated");
  }
  return Write(opaque, preference);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t description, cublasLtMatrixLayout_t a,
    cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t /*c*/, cublasLtMatrixLayout_t d,
    cublasLtMatmulPreference_t opaque, int wanted, cublasLtMatmulHeuristicResult_t* results,
    int* found) {
  const Matmul matmul = {Read<Description>(description), Read<Layout>(a), Read<Layout>(b),
                         Read<Layout>(d)};
  if (!matmul.IsValid()) return CUBLAS_STATUS_INVALID_VALUE;
  Machine::Get().Count(&Counts::library_plans);
  const Settings settings = Machine::Get().settings();
  const auto preference = Read<Preference>(opaque);
  const bool fuses = matmul.description.epilogue != CUBLASLT_EPILOGUE_DEFAULT;
  const bool unaligned = preference.alignments[0] < 16;
  const bool has_none =
      (fuses && settings.no_epilogues) || (unaligned && settings.no_unaligned_products);
  *found = has_none ? 0 : std::min(wanted, 3);
  for (cublasLtMatmulHeuristicResult_t& result : std::span(results, *found)) {
    result.workspaceSize = preference.workspace_bytes;
    Write(&result.algo, preference);
  }
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t description,
                              const void* alpha, const void* a_data, cublasLtMatrixLayout_t a,
                              const void* b_data, cublasLtMatrixLayout_t b, const void* beta,
                              const void* c_data, cublasLtMatrixLayout_t /*c*/, void* d_data,
                              cublasLtMatrixLayout_t d, const cublasLtMatmulAlgo_t* opaque,
                              void* workspace, size_t workspace_bytes, cudaStream_t stream) {
  const Matmul matmul = {Read<Description>(description),
                         Read<Layout>(a),
                         Read<Layout>(b),
                         Read<Layout>(d),
                         a_data,
                         b_data,
                         c_data,
                         d_data,
                         *static_cast<const float*>(alpha),
                         *static_cast<const float*>(beta)};
  if (!matmul.IsValid()) return CUBLAS_STATUS_INVALID_VALUE;
  const auto algorithm = Read<Preference>(opaque);
  if (workspace_bytes < algorithm.workspace_bytes) Violation("cuBLASLt: too little workspace");
  Machine::Get().Launch(stream, [=, gpu = handle->gpu] {
    matmul.CheckMemory(algorithm, gpu);
    UseWorkspace("cuBLASLt: the workspace", workspace, workspace_bytes, gpu);
    matmul.Run();
    Machine::Get().Count(&Counts::library_calls);
  });
  return CUBLAS_STATUS_SUCCESS;
}

}  // extern "C"
}  // namespace troupe::emulator

// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
