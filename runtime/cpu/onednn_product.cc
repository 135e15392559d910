// This uses oneDNN's C interface, which returns its errors where the C++ one throws them. oneDNN
// caches primitives, so slices of one shape share their generated code.

#include "runtime/cpu/onednn_product.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <string_view>
#include <utility>

#include "base/shape.h"
#include "job/kinds/device_kind.h"
#include "oneapi/dnnl/dnnl.h"
#include "oneapi/dnnl/dnnl_debug.h"
#include "runtime/cpu/openmp.h"
#include "runtime/cpu/parallel.h"

namespace troupe {
namespace {

constexpr int64_t kThreadWorkspaceBytes = WorkspaceBytes(DeviceKind::kCpu, 1);

absl::Status Check(dnnl_status_t status) {
  if (status == dnnl_success) return absl::OkStatus();
  return {
      status == dnnl_unimplemented ? absl::StatusCode::kUnimplemented : absl::StatusCode::kInternal,
      absl::StrCat("oneDNN failed: ", dnnl_status2str(status))};
}

// Calls create(&object, arguments...), and takes charge of the object.
template <typename T, typename Create, typename... Arguments>
absl::StatusOr<std::shared_ptr<T>> Make(Create create, dnnl_status_t (*destroy)(T*),
                                        Arguments... arguments) {
  T* object = nullptr;
  TROUPE_RETURN_IF_ERROR(Check(create(&object, arguments...)));
  return std::shared_ptr<T>(object, destroy);
}

// While this lives, oneDNN fits its code to one thread, and runs it on the caller.
class OnOneThread {
 public:
  OnOneThread() { omp_set_num_threads(1); }
  OnOneThread(const OnOneThread&) = delete;
  OnOneThread& operator=(const OnOneThread&) = delete;
  ~OnOneThread() { omp_set_num_threads(previous_); }

 private:
  int previous_ = omp_get_max_threads();
};

// A batch stride of 0 repeats one matrix.
absl::StatusOr<std::shared_ptr<dnnl_memory_desc>> Describe(const MatrixLayout& layout,
                                                           int64_t batch, int64_t rows,
                                                           int64_t columns) {
  const bool repeats = layout.batch_stride == 0;
  const std::array shape = {repeats ? 1 : batch, rows, columns};
  const std::array strides = {
      repeats ? std::max(rows * layout.row_stride, columns * layout.column_stride)
              : layout.batch_stride,
      layout.row_stride, layout.column_stride};
  return Make(dnnl_memory_desc_create_with_strides, dnnl_memory_desc_destroy, 3, shape.data(),
              layout.dtype == DType::kBF16 ? dnnl_bf16 : dnnl_f32, strides.data());
}

// Strict float32, the same bits on every run, and scratch memory from the caller.
absl::StatusOr<std::shared_ptr<dnnl_primitive_attr>> Settings(bool accumulate) {
  TROUPE_ASSIGN_OR_RETURN(auto settings,
                          Make(dnnl_primitive_attr_create, dnnl_primitive_attr_destroy));
  TROUPE_RETURN_IF_ERROR(
      Check(dnnl_primitive_attr_set_scratchpad_mode(settings.get(), dnnl_scratchpad_mode_user)));
  TROUPE_RETURN_IF_ERROR(
      Check(dnnl_primitive_attr_set_fpmath_mode(settings.get(), dnnl_fpmath_mode_strict)));
  TROUPE_RETURN_IF_ERROR(Check(dnnl_primitive_attr_set_deterministic(settings.get(), 1)));
  if (accumulate) {
    TROUPE_ASSIGN_OR_RETURN(const auto sum, Make(dnnl_post_ops_create, dnnl_post_ops_destroy));
    TROUPE_RETURN_IF_ERROR(Check(dnnl_post_ops_append_sum(sum.get(), 1, 0, dnnl_data_type_undef)));
    TROUPE_RETURN_IF_ERROR(Check(dnnl_primitive_attr_set_post_ops(settings.get(), sum.get())));
  }
  return settings;
}

// Whether it is one of the plain loops that oneDNN falls back on.
bool IsReference(const dnnl_primitive_desc* description) {
  const char* name = "";
  dnnl_primitive_desc_query(description, dnnl_query_impl_info_str, 0, static_cast<void*>(&name));
  return std::string_view(name).starts_with("ref");
}

}  // namespace

class OneDnnProduct::Slice {
 public:
  // `first` is the matrix, the row and the column of y at which it starts.
  absl::Status Prepare(const ProductShape& shape, const std::array<int64_t, 3>& first) {
    const auto [matrix, row, column] = first;
    offsets_ = {shape.a.At(matrix, row, 0) * SizeOf(shape.a.dtype),
                shape.b.At(matrix, 0, column) * SizeOf(shape.b.dtype),
                shape.y.At(matrix, row, column) * SizeOf(shape.y.dtype), 0};
    const OnOneThread alone;
    TROUPE_ASSIGN_OR_RETURN(engine_,
                            Make(dnnl_engine_create, dnnl_engine_destroy, dnnl_cpu, size_t{0}));
    TROUPE_ASSIGN_OR_RETURN(const auto a, Describe(shape.a, shape.batch, shape.m, shape.k));
    TROUPE_ASSIGN_OR_RETURN(const auto b, Describe(shape.b, shape.batch, shape.k, shape.n));
    TROUPE_ASSIGN_OR_RETURN(const auto y, Describe(shape.y, shape.batch, shape.m, shape.n));
    TROUPE_ASSIGN_OR_RETURN(const auto settings, Settings(shape.accumulate));
    TROUPE_ASSIGN_OR_RETURN(
        const auto description,
        Make(dnnl_matmul_primitive_desc_create, dnnl_primitive_desc_destroy, engine_.get(), a.get(),
             b.get(), nullptr, y.get(), settings.get()));
    const auto layout_of = [&](int argument) {
      return dnnl_primitive_desc_query_md(description.get(), dnnl_query_exec_arg_md, argument);
    };
    if (IsReference(description.get()) ||
        dnnl_memory_desc_get_size(layout_of(DNNL_ARG_SCRATCHPAD)) > kThreadWorkspaceBytes) {
      return Check(dnnl_unimplemented);
    }
    TROUPE_ASSIGN_OR_RETURN(stream_, Make(dnnl_stream_create, dnnl_stream_destroy, engine_.get(),
                                          dnnl_stream_default_flags));
    TROUPE_ASSIGN_OR_RETURN(primitive_,
                            Make(dnnl_primitive_create, dnnl_primitive_destroy, description.get()));
    for (const int argument : {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST, DNNL_ARG_SCRATCHPAD}) {
      TROUPE_ASSIGN_OR_RETURN(memories_.emplace_back(),
                              Make(dnnl_memory_create, dnnl_memory_destroy, layout_of(argument),
                                   engine_.get(), nullptr));
      arguments_.push_back({argument, memories_.back().get()});
    }
    return absl::OkStatus();
  }

  // On the whole a, b and y, and its own workspace.
  dnnl_status_t Run(const std::array<const void*, 4>& operands) const {
    const OnOneThread alone;
    for (size_t index = 0; index < operands.size(); ++index) {
      const std::byte* start = static_cast<const std::byte*>(operands[index]) + offsets_[index];
      const dnnl_status_t status =
          dnnl_memory_set_data_handle(memories_[index].get(), const_cast<std::byte*>(start));
      if (status != dnnl_success) return status;
    }
    return dnnl_primitive_execute(primitive_.get(), stream_.get(),
                                  static_cast<int>(arguments_.size()), arguments_.data());
  }

 private:
  std::array<int64_t, 4> offsets_ = {};  // In bytes.
  std::shared_ptr<dnnl_engine> engine_;
  std::shared_ptr<dnnl_stream> stream_;
  std::shared_ptr<dnnl_primitive> primitive_;
  std::vector<std::shared_ptr<dnnl_memory>> memories_;
  std::vector<dnnl_exec_arg_t> arguments_;
};

absl::StatusOr<OneDnnProduct> OneDnnProduct::Prepare(const ProductShape& shape, int threads) {
  constexpr int64_t kSmallestSlice = 1 << 16;  // In multiplications.
  constexpr int64_t kTile = 32;
  const int axis = shape.batch >= threads ? 0 : shape.m > shape.n ? 1 : 2;
  const auto size = std::array{&ProductShape::batch, &ProductShape::m, &ProductShape::n}[axis];
  const int64_t count =
      std::clamp<int64_t>(shape.batch * shape.m * shape.n * shape.k / kSmallestSlice, 1, threads);
  const int64_t length = RoundUp(DivideRoundingUp(shape.*size, count), axis == 0 ? 1 : kTile);
  OneDnnProduct product;
  for (std::array<int64_t, 3> first = {}; first[axis] < shape.*size; first[axis] += length) {
    ProductShape part = shape;
    part.*size = std::min(length, shape.*size - first[axis]);
    auto slice = std::make_shared<Slice>();
    TROUPE_RETURN_IF_ERROR(slice->Prepare(part, first));
    product.slices_.push_back(std::move(slice));
  }
  return product;
}

absl::Status OneDnnProduct::Run(const void* a, const void* b, void* y,
                                std::span<std::byte> workspace) const {
  std::atomic<dnnl_status_t> failure = dnnl_success;
  const int parts = std::min(static_cast<int>(slices_.size()), TeamSize());
  RunTasks(std::ssize(slices_), parts, [&](int64_t slice, int part) {
    const dnnl_status_t status =
        slices_[slice]->Run({a, b, y, &workspace[part * kThreadWorkspaceBytes]});
    if (status != dnnl_success) failure = status;
  });
  return Check(failure);
}

}  // namespace troupe
