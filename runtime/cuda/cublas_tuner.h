#pragma once

#include <optional>
#include <string>

#include "runtime/cuda/cublas_gemm.h"

namespace troupe::cuda {

// Times cuBLASLt's best few algorithms for a product, and keeps the choice in a file. Algorithms
// round differently, so it is the file that makes ranks agree and later runs repeat.
class CublasTuner {
 public:
  // For the file that TROUPE_CUBLAS_TUNING names, which it makes if there is none. Unset without
  // it.
  static absl::StatusOr<std::optional<CublasTuner>> FromEnvironment(int ordinal);

  // Selects the plan's algorithm. On failure that is the first.
  absl::Status Tune(const Gemm& gemm, const CublasGemm::Settings& settings, CublasGemm& plan) const;

 private:
  int ordinal_ = 0;
  std::string path_;
  std::string machine_;  // A choice holds for one kind of GPU and one release of the library.
};

}  // namespace troupe::cuda
