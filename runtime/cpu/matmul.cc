// Matrix products through oneDNN. It caches primitives by shape and thread count, so kernels of one
// shape share their generated code.

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "job/device_kind.h"
#include "oneapi/dnnl/dnnl.h"
#include "oneapi/dnnl/dnnl_debug.h"
#include "runtime/cpu/families.h"
#include "runtime/cpu/kernel_body.h"
#include "runtime/cpu/parallel.h"
#include "runtime/kernels/matmul_plan.h"

namespace troupe {
namespace {

// oneDNN's C interface returns its errors, where the C++ one throws them.
absl::Status Check(dnnl_status_t status) {
  if (status == dnnl_success) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("oneDNN failed: ", dnnl_status2str(status)));
}

template <typename T>
using Handle = std::shared_ptr<T>;

// Calls create(&object, arguments...), and takes charge of the object.
template <typename T, typename Create, typename... Arguments>
absl::StatusOr<Handle<T>> Make(Create create, dnnl_status_t (*destroy)(T*),
                               Arguments... arguments) {
  T* object = nullptr;
  TROUPE_RETURN_IF_ERROR(Check(create(&object, arguments...)));
  return Handle<T>(object, destroy);
}

// oneDNN fits a primitive to the team of the thread that creates it, not of the one that runs it.
class ScopedTeamSize {
 public:
  explicit ScopedTeamSize(int threads) { SetTeamSize(threads); }
  ScopedTeamSize(const ScopedTeamSize&) = delete;
  ScopedTeamSize& operator=(const ScopedTeamSize&) = delete;
  ~ScopedTeamSize() { SetTeamSize(previous_); }

 private:
  int previous_ = TeamSize();
};

// A batch of [rows, columns] matrices. A stride of 0 repeats one matrix.
absl::StatusOr<Handle<dnnl_memory_desc>> Describe(int64_t batch, int64_t stride, int64_t rows,
                                                  int64_t columns, bool transposed) {
  const dnnl_dims_t shape = {stride == 0 ? 1 : batch, rows, columns};
  const dnnl_dims_t strides = {stride == 0 ? rows * columns : stride, transposed ? 1 : columns,
                               transposed ? rows : 1};
  return Make(dnnl_memory_desc_create_with_strides, dnnl_memory_desc_destroy, 3, shape, dnnl_f32,
              strides);
}

absl::StatusOr<Handle<dnnl_primitive_desc>> Describe(dnnl_engine_t engine, const Gemm& gemm,
                                                     bool accumulate) {
  TROUPE_ASSIGN_OR_RETURN(const auto a,
                          Describe(gemm.batch, gemm.a_stride, gemm.m, gemm.k, gemm.transpose_a));
  TROUPE_ASSIGN_OR_RETURN(const auto b,
                          Describe(gemm.batch, gemm.b_stride, gemm.k, gemm.n, gemm.transpose_b));
  TROUPE_ASSIGN_OR_RETURN(const auto y, Describe(gemm.batch, gemm.y_stride, gemm.m, gemm.n, false));
  TROUPE_ASSIGN_OR_RETURN(const auto settings,
                          Make(dnnl_primitive_attr_create, dnnl_primitive_attr_destroy));
  TROUPE_RETURN_IF_ERROR(
      Check(dnnl_primitive_attr_set_scratchpad_mode(settings.get(), dnnl_scratchpad_mode_user)));
  TROUPE_RETURN_IF_ERROR(
      Check(dnnl_primitive_attr_set_fpmath_mode(settings.get(), dnnl_fpmath_mode_strict)));
  if (accumulate) {
    TROUPE_ASSIGN_OR_RETURN(const auto sum, Make(dnnl_post_ops_create, dnnl_post_ops_destroy));
    TROUPE_RETURN_IF_ERROR(Check(dnnl_post_ops_append_sum(sum.get(), 1, 0, dnnl_f32)));
    TROUPE_RETURN_IF_ERROR(Check(dnnl_primitive_attr_set_post_ops(settings.get(), sum.get())));
  }
  return Make(dnnl_matmul_primitive_desc_create, dnnl_primitive_desc_destroy, engine, a.get(),
              b.get(), nullptr, y.get(), settings.get());
}

// The matmul primitive is the default, because it takes its scratch memory from the caller, where
// dnnl_sgemm allocates on every call. On a Zen 4 core it also leads when b is transposed. On other
// large products, such as GPT-2's, dnnl_sgemm is 10% to 35% faster.
bool PrefersSgemm(const Gemm& gemm) {
  constexpr int64_t kLargeProduct = 1 << 26;
  return !gemm.transpose_b && gemm.batch == 1 && gemm.m * gemm.n * gemm.k >= kLargeProduct;
}

// One Gemm, ready to run on any memory.
class Product {
 public:
  static absl::StatusOr<Product> Prepare(const Handle<dnnl_engine>& engine, const Gemm& gemm,
                                         bool accumulate, int threads) {
    const ScopedTeamSize team(threads);
    Product product;
    product.gemm_ = gemm;
    product.accumulate_ = accumulate;
    if (PrefersSgemm(gemm)) return product;

    TROUPE_ASSIGN_OR_RETURN(const auto description, Describe(engine.get(), gemm, accumulate));
    const auto layout = [&](int argument) {
      return dnnl_primitive_desc_query_md(description.get(), dnnl_query_exec_arg_md, argument);
    };
    const auto scratch_bytes =
        static_cast<int64_t>(dnnl_memory_desc_get_size(layout(DNNL_ARG_SCRATCHPAD)));
    // dnnl_sgemm also takes the shapes that want more scratch memory than the plan sets aside.
    if (scratch_bytes > WorkspaceBytes(DeviceKind::kCpu, threads)) return product;

    product.engine_ = engine;
    TROUPE_ASSIGN_OR_RETURN(product.stream_, Make(dnnl_stream_create, dnnl_stream_destroy,
                                                  engine.get(), dnnl_stream_default_flags));
    TROUPE_ASSIGN_OR_RETURN(product.primitive_,
                            Make(dnnl_primitive_create, dnnl_primitive_destroy, description.get()));
    for (size_t i = 0; i < kArguments.size(); ++i) {
      TROUPE_ASSIGN_OR_RETURN(product.memories_[i],
                              Make(dnnl_memory_create, dnnl_memory_destroy, layout(kArguments[i]),
                                   engine.get(), nullptr));
    }
    return product;
  }

  absl::Status Run(float* a, float* b, float* y, void* scratch) const {
    if (primitive_ == nullptr) return RunSgemm(a, b, y);
    const std::array<void*, kArguments.size()> pointers = {a, b, y, scratch};
    std::array<dnnl_exec_arg_t, kArguments.size()> arguments;
    for (size_t i = 0; i < kArguments.size(); ++i) {
      TROUPE_RETURN_IF_ERROR(Check(dnnl_memory_set_data_handle(memories_[i].get(), pointers[i])));
      arguments[i] = {kArguments[i], memories_[i].get()};
    }
    return Check(dnnl_primitive_execute(primitive_.get(), stream_.get(), arguments.size(),
                                        arguments.data()));
  }

 private:
  static constexpr std::array kArguments = {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST,
                                            DNNL_ARG_SCRATCHPAD};

  absl::Status RunSgemm(const float* a, const float* b, float* y) const {
    const Gemm& gemm = gemm_;
    for (int64_t i = 0; i < gemm.batch; ++i) {
      TROUPE_RETURN_IF_ERROR(Check(dnnl_sgemm(
          gemm.transpose_a ? 'T' : 'N', gemm.transpose_b ? 'T' : 'N', gemm.m, gemm.n, gemm.k, 1,
          a + i * gemm.a_stride, gemm.transpose_a ? gemm.m : gemm.k, b + i * gemm.b_stride,
          gemm.transpose_b ? gemm.k : gemm.n, accumulate_ ? 1 : 0, y + i * gemm.y_stride, gemm.n)));
    }
    return absl::OkStatus();
  }

  Gemm gemm_;
  bool accumulate_ = false;
  Handle<dnnl_engine> engine_;
  Handle<dnnl_stream> stream_;
  Handle<dnnl_primitive> primitive_;  // Null where dnnl_sgemm does the work.
  std::array<Handle<dnnl_memory>, kArguments.size()> memories_;
};

KernelOrError NewMatmul(const KernelSpec& spec, const Handle<dnnl_engine>& engine, int threads) {
  MatmulPlan plan = PlanMatmul(spec);
  if (plan.calls.empty()) {
    return KernelFromBody([count = ElementCount(spec.outputs[0].shape)](const Launch& launch) {
      std::fill_n(launch.Output<float>(0), count, 0.0F);
    });
  }
  TROUPE_ASSIGN_OR_RETURN(Product write, Product::Prepare(engine, plan.gemm, false, threads));
  Product add;
  if (std::ranges::any_of(plan.calls, &GemmCall::accumulate)) {
    TROUPE_ASSIGN_OR_RETURN(add, Product::Prepare(engine, plan.gemm, true, threads));
  }
  return KernelFrom([calls = std::move(plan.calls), write = std::move(write),
                     add = std::move(add)](const Launch& launch) {
    for (const GemmCall& call : calls) {
      const Product& product = call.accumulate ? add : write;
      TROUPE_RETURN_IF_ERROR(product.Run(static_cast<float*>(launch.inputs[0]) + call.a_offset,
                                         static_cast<float*>(launch.inputs[1]) + call.b_offset,
                                         launch.Output<float>(0) + call.y_offset,
                                         launch.workspace.data()));
    }
    return absl::OkStatus();
  });
}

}  // namespace

void AddMatmulKernels(KernelTable& table, int threads) {
  const auto engine = Make(dnnl_engine_create, dnnl_engine_destroy, dnnl_cpu, size_t{0});
  table.Add("matmul", [=](const KernelSpec& spec) -> KernelOrError {
    TROUPE_RETURN_IF_ERROR(engine.status());
    return NewMatmul(spec, *engine, threads);
  });
  table.Add("contract", [=](const KernelSpec& spec) -> KernelOrError {
    TROUPE_RETURN_IF_ERROR(engine.status());
    return NewMatmul(ContractAsMatmul(spec), *engine, threads);
  });
}

}  // namespace troupe
