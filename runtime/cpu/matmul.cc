// Matrix products through oneDNN.

#include "runtime/cpu/matmul.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "job/kinds/device_kind.h"
#include "runtime/cpu/families.h"
#include "runtime/cpu/kernel_body.h"
#include "runtime/kernels/chain_plan.h"

namespace troupe {
namespace {

using onednn::Handle;

// A batch of [rows, columns] matrices. A stride of 0 repeats one matrix.
absl::StatusOr<onednn::Layout> Matrices(int64_t batch, int64_t stride, int64_t rows,
                                        int64_t columns, bool transposed, DType dtype) {
  return onednn::StridedLayout(
      {stride == 0 ? 1 : batch, rows, columns},
      {stride == 0 ? rows * columns : stride, transposed ? 1 : columns, transposed ? rows : 1},
      dtype);
}

absl::StatusOr<onednn::Description> Describe(const Handle<dnnl_engine>& engine, const Gemm& gemm,
                                             bool accumulate) {
  TROUPE_ASSIGN_OR_RETURN(const auto a, Matrices(gemm.batch, gemm.a_stride, gemm.m, gemm.k,
                                                 gemm.transpose_a, gemm.factor_dtype));
  TROUPE_ASSIGN_OR_RETURN(const auto b, Matrices(gemm.batch, gemm.b_stride, gemm.k, gemm.n,
                                                 gemm.transpose_b, gemm.factor_dtype));
  TROUPE_ASSIGN_OR_RETURN(
      const auto y, Matrices(gemm.batch, gemm.y_stride, gemm.m, gemm.n, false, gemm.result_dtype));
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
    const bool in_bf16 = gemm.factor_dtype == DType::kBF16;
    if (!in_bf16 && PrefersSgemm(gemm)) return product;

    const absl::StatusOr<onednn::Description> offer = Describe(engine, gemm, accumulate);
    // oneDNN multiplies BF16 only on processors with AVX-512 or later.
    if (in_bf16 && (!offer.ok() || offer->IsReference())) return product;
    TROUPE_RETURN_IF_ERROR(offer.status());
    const onednn::Description& description = *offer;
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

  absl::Status Run(FloatPointer a, FloatPointer b, FloatPointer y,
                   std::span<std::byte> workspace) const {
    if (primitive_.has_value()) return primitive_->Run({a.data, b.data, y.data, workspace.data()});
    if (a.is_bf16) return MultiplyWidened(gemm_, a, b, y, accumulate_, workspace);
    return RunSgemm(a.floats(), b.floats(), y.floats());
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
  const int64_t bytes = ElementCount(result.shape) * SizeOf(result.dtype);
  return KernelFromBody(
      [=](const Launch& launch) { std::fill_n(launch.Output<std::byte>(0), bytes, std::byte{0}); });
}

KernelOrError NewMatmul(const KernelSpec& spec, const Handle<dnnl_engine>& engine, int threads) {
  MatmulPlan plan = PlanMatmul(spec);
  if (plan.calls.empty()) return NewEmptyProduct(spec.outputs[0]);
  TROUPE_ASSIGN_OR_RETURN(Product write, Product::Prepare(engine, plan.gemm, false, threads));
  Product add;
  if (std::ranges::any_of(plan.calls, &GemmCall::accumulate)) {
    TROUPE_ASSIGN_OR_RETURN(add, Product::Prepare(engine, plan.gemm, true, threads));
  }
  return KernelFrom([calls = std::move(plan.calls), write = std::move(write), add = std::move(add),
                     float_operands = FloatOperands(spec)](const Launch& launch) {
    for (const GemmCall& call : calls) {
      const Product& product = call.accumulate ? add : write;
      TROUPE_RETURN_IF_ERROR(product.Run(float_operands.Input(launch, 0) + call.a_offset,
                                         float_operands.Input(launch, 1) + call.b_offset,
                                         float_operands.Output(launch, 0) + call.y_offset,
                                         launch.workspace));
    }
    return absl::OkStatus();
  });
}

void AddMatmulKernels(KernelTable& table, int threads) {
  const auto engine = onednn::NewEngine();
  const auto product = [=](const KernelSpec& spec) -> KernelOrError {
    TROUPE_RETURN_IF_ERROR(engine.status());
    return NewMatmul(spec, *engine, threads);
  };
  AddProductKinds(
      table, [=](const KernelSpec& spec) { return ProductThenChain(spec, product, NewChain); });
}

}  // namespace troupe
