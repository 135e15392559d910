// Matrix products by oneDNN, which has code for the BF16 instructions of newer processors, and for
// products of very few rows.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "base/status.h"
#include "runtime/cpu/gemm.h"

namespace troupe {

class OneDnnProduct {
 public:
  // For a team of `threads`. Fails with kUnimplemented where oneDNN has no fast code, or wants more
  // workspace than a thread has.
  static absl::StatusOr<OneDnnProduct> Prepare(const ProductShape& shape, int threads);

  absl::Status Run(const void* a, const void* b, void* y, std::span<std::byte> workspace) const;

 private:
  // Each thread multiplies a slice by itself, so that OpenMP starts no second team.
  class Slice;
  std::vector<std::shared_ptr<const Slice>> slices_;
};

}  // namespace troupe
