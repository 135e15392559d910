// The two checks that every op gets. They report through GoogleTest.
#pragma once

#include <string>
#include <vector>

#include "tests/support/test_job.h"

namespace troupe {

struct OpCase {
  std::string kind;                  // As in "matmul { transpose_b: true }".
  std::vector<TestTensor> operands;  // Those that are F32 get gradients.
  // Operands that are frozen, and are never P.
  std::vector<int> frozen;
};

// The op's result and gradients on three ranks equal those on one, for every combination of the
// operands' SBPs, or a sample of 150 where there are more. The shards are uneven, and some empty.
void CheckInEveryLayout(const OpCase& test);

// The gradients agree with central differences along random directions.
void CheckGradient(const OpCase& test);

}  // namespace troupe
