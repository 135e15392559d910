// Matrix products through oneDNN.

#include "runtime/cpu/matmul.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "job/device_kind.h"
#include "runtime/cpu/families.h"
#include "runtime/cpu/kernel_body.h"
#include "runtime/kernels/matmul_plan.h"

namespace troupe {
namespace {

using onednn::Handle;

// A batch of [rows, columns] matrices. A stride of 0 repeats one matrix.
absl::StatusOr<onednn::Layout> Matrices(int64_t batch, int64_t stride, int64_t rows,
                                        int64_t columns, bool transposed) {
  return onednn::StridedLayout(
      {stride == 0 ? 1 : batch, rows, columns},
      {stride == 0 ? rows * columns : stride, transposed ? 1 : columns, transposed ? rows : 1});
}

absl::StatusOr<onednn::Description> Describe(const Handle<dnnl_engine>& engine, const Gemm& gemm,
                                             bool accumulate) {
  TROUPE_ASSIGN_OR_RETURN(const auto a,
                          Matrices(gemm.batch, gemm.a_stride, gemm.m, gemm.k, gemm.transpose_a));
  TROUPE_ASSIGN_OR_RETURN(const auto b,
                          Matrices(gemm.batch, gemm.b_stride, gemm.k, gemm.n, gemm.transpose_b));
  TROUPE_ASSIGN_OR_RETURN(const auto y, Matrices(gemm.batch, gemm.y_stride, gemm.m, gemm.n, false));
  TROUPE_ASSIGN_OR_RETURN(const auto settings, onednn::Settings(accumulate));
  TROUPE_ASSIGN_OR_RETURN(
      const auto handle,
      onednn::Make(dnnl_matmul_primitive_desc_create, dnnl_primitive_desc_destroy, engine.get(),
                   a.get(), b.get(), nullptr, y.get(), settings.get()));
  return onednn::Description{engine, handle};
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
    const onednn::ScopedTeamSize team(threads);
    Product product;
    product.gemm_ = gemm;
    product.accumulate_ = accumulate;
    if (PrefersSgemm(gemm)) return product;

    TROUPE_ASSIGN_OR_RETURN(const auto description, Describe(engine, gemm, accumulate));
    // dnnl_sgemm also takes the shapes that want more scratch memory than the plan sets aside.
    if (description.BytesOf(DNNL_ARG_SCRATCHPAD) > WorkspaceBytes(DeviceKind::kCpu, threads)) {
      return product;
    }
    TROUPE_ASSIGN_OR_RETURN(
        product.primitive_,
        onednn::Primitive::Prepare(
            description, {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST, DNNL_ARG_SCRATCHPAD}));
    return product;
  }

  absl::Status Run(float* a, float* b, float* y, void* scratch) const {
    return primitive_.has_value() ? primitive_->Run({a, b, y, scratch}) : RunSgemm(a, b, y);
  }

 private:
  absl::Status RunSgemm(const float* a, const float* b, float* y) const {
    const Gemm& gemm = gemm_;
    for (int64_t i = 0; i < gemm.batch; ++i) {
      TROUPE_RETURN_IF_ERROR(onednn::Check(dnnl_sgemm(
          gemm.transpose_a ? 'T' : 'N', gemm.transpose_b ? 'T' : 'N', gemm.m, gemm.n, gemm.k, 1,
          a + i * gemm.a_stride, gemm.transpose_a ? gemm.m : gemm.k, b + i * gemm.b_stride,
          gemm.transpose_b ? gemm.k : gemm.n, accumulate_ ? 1 : 0, y + i * gemm.y_stride, gemm.n)));
    }
    return absl::OkStatus();
  }

  Gemm gemm_;
  bool accumulate_ = false;
  std::optional<onednn::Primitive> primitive_;  // Absent where dnnl_sgemm does the work.
};

}  // namespace

std::unique_ptr<Kernel> NewEmptyProduct(const Operand& result) {
  return KernelFromBody([count = ElementCount(result.shape)](const Launch& launch) {
    std::fill_n(launch.Output<float>(0), count, 0.0F);
  });
}

KernelOrError NewMatmul(const KernelSpec& spec, const Handle<dnnl_engine>& engine, int threads) {
  MatmulPlan plan = PlanMatmul(spec);
  if (plan.calls.empty()) return NewEmptyProduct(spec.outputs[0]);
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

void AddMatmulKernels(KernelTable& table, int threads) {
  const auto engine = onednn::NewEngine();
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
