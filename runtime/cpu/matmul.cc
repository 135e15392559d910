// Matrix products, each by oneDNN or in blocks, whichever is faster for its dtype and shape.

#include <algorithm>
#include <optional>
#include <utility>

#include "job/kinds/products.h"
#include "runtime/cpu/families.h"
#include "runtime/cpu/gemm.h"
#include "runtime/cpu/kernel_body.h"
#include "runtime/cpu/onednn_product.h"
#include "runtime/kernels/chain_plan.h"
#include "runtime/kernels/float_pointer.h"
#include "runtime/kernels/matmul_plan.h"

namespace troupe {
namespace {

// One Gemm, ready to run on any memory.
struct Product {
  ProductShape shape;
  std::optional<OneDnnProduct> library;

  static absl::StatusOr<Product> Prepare(const Gemm& gemm, bool accumulate, int threads) {
    constexpr int64_t kFewRows = 4;  // Too few to pay for packing b, as in decoding.
    const auto factor = [&](int64_t rows, int64_t columns, bool transposed, int64_t stride) {
      return MatrixLayout{transposed ? 1 : columns, transposed ? rows : 1, stride,
                          gemm.factor_dtype};
    };
    Product product = {{gemm.m,
                        gemm.n,
                        gemm.k,
                        factor(gemm.m, gemm.k, gemm.transpose_a, gemm.a_stride),
                        factor(gemm.k, gemm.n, gemm.transpose_b, gemm.b_stride),
                        {gemm.n, 1, gemm.y_stride, gemm.result_dtype},
                        accumulate,
                        gemm.batch}};
    if (gemm.factor_dtype != DType::kBF16 && gemm.m > kFewRows) return product;
    absl::StatusOr<OneDnnProduct> offer = OneDnnProduct::Prepare(product.shape, threads);
    // It multiplies BF16 only on processors with AVX-512 or later.
    if (absl::IsUnimplemented(offer.status())) return product;
    TROUPE_ASSIGN_OR_RETURN(product.library, std::move(offer));
    return product;
  }

  absl::Status Run(const void* a, const void* b, void* y, std::span<std::byte> workspace) const {
    if (library) return library->Run(a, b, y, workspace);
    MultiplyInBlocks(shape, a, b, y, workspace);
    return absl::OkStatus();
  }
};

KernelOrError NewMatmul(const KernelSpec& spec, int threads) {
  const Addend addend(spec.op.As<ops::Matmul>(), spec.outputs[0]);
  MatmulPlan plan = PlanMatmul(spec);
  if (plan.calls.empty()) {
    return KernelFromBody([addend, zeros = Zeros(spec.outputs[0])](const Launch& launch) {
      if (!addend.Load(launch)) zeros(launch);
    });
  }
  TROUPE_ASSIGN_OR_RETURN(Product write, Product::Prepare(plan.gemm, false, threads));
  Product add;
  if (addend.may_exist() || std::ranges::any_of(plan.calls, &GemmCall::accumulate)) {
    TROUPE_ASSIGN_OR_RETURN(add, Product::Prepare(plan.gemm, true, threads));
  }
  return KernelFrom([addend, calls = std::move(plan.calls), write = std::move(write),
                     add = std::move(add), operands = FloatOperands(spec)](const Launch& launch) {
    const bool adds = addend.Load(launch);
    for (const GemmCall& call : calls) {
      const Product& product = adds || call.accumulate ? add : write;
      TROUPE_RETURN_IF_ERROR(product.Run((operands.Input(launch, 0) + call.a_offset).data,
                                         (operands.Input(launch, 1) + call.b_offset).data,
                                         (operands.Output(launch, 0) + call.y_offset).data,
                                         launch.workspace));
    }
    return absl::OkStatus();
  });
}

}  // namespace

void AddMatmulKernels(KernelTable& table, int threads) {
  const auto product = [=](const KernelSpec& spec) { return NewMatmul(spec, threads); };
  AddProductKinds(
      table, [=](const KernelSpec& spec) { return ProductThenChain(spec, product, NewChain); });
}

}  // namespace troupe
