// What holds for every row of the table of scalar functions, and the values of some.

#include "job/kinds/scalar_functions.h"

#include <cmath>
#include <limits>

#include "job/ops.pb.h"
#include "tests/job/ops/fixture.h"

namespace troupe {
namespace {

TEST_F(OpTest, EachScalarFunctionHasItsGradientInEveryLayout) {
  int checked = 0;
  for (const ScalarFunction& function : ScalarFunctions()) {
    const std::string name(function.kind.name());
    if (function.is_special || function.compares() ||
        proto::Op::descriptor()->FindFieldByName(name) == nullptr) {
      continue;
    }
    SCOPED_TRACE(name);
    Operands operands;
    if (function.selects()) operands.push_back(Flags({5, 2}));
    while (operands.size() < function.arity) {
      operands.push_back(Uniform(operands.empty() ? Shape{5, 2} : Shape{2}, random_, 0.3, 0.9));
    }
    CheckLayoutsAndGradient(name + " {}", operands);
    ++checked;
  }
  EXPECT_GE(checked, 22);
}

// Within rounding of each element's own size, so that tiny values count.
void ExpectClose(const TestTensor& got, const std::vector<double>& wanted) {
  ASSERT_EQ(got.values.size(), wanted.size());
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (std::isnan(wanted[i])) {
      EXPECT_TRUE(std::isnan(got.values[i])) << "element " << i;
    } else if (got.values[i] != wanted[i]) {
      EXPECT_NEAR(got.values[i] / wanted[i], 1, 1e-6) << "element " << i;
    }
  }
}

TEST_F(OpTest, FunctionsAreAccurateAtTheEdges) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
  const TestTensor x = {{9}, {1e-30, -0.5, -1, 1.5, -30, 1e30, kInfinity, -kInfinity, kNan}};
  ExpectClose(ResultOf("erf {}", {x}),
              {1.12837917e-30, -0.52049988, -0.84270079, 0.96610515, -1, 1, 1, -1, kNan});
  ExpectClose(ResultOf("log1p {}", {x}),
              {1e-30, -0.69314718, -kInfinity, 0.91629073, kNan, 69.077553, kInfinity, kNan, kNan});
  ExpectClose(ResultOf("floor {}", {x}), {0, -1, -1, 1, -30, 1e30, kInfinity, -kInfinity, kNan});
  ExpectClose(ResultOf("softplus {}", {x}), {0.69314718, 0.47407698, 0.31326169, 1.70141328,
                                             9.3576230e-14, 1e30, kInfinity, 0, kNan});
  ExpectError("floor {}", {Ids({2}, 2)}, "must be F32");
}

TEST_F(OpTest, GradientsStayFiniteFarOut) {
  const TestTensor x = {{2}, {-200, 200}};
  EXPECT_EQ(ResultAndGradients("softplus {}", {x})["v0"].values, std::vector<double>({0, 1}));
  EXPECT_EQ(ResultAndGradients("erf {}", {x})["v0"].values, std::vector<double>({0, 0}));
}

// The square root's slope at 0 is infinite.
TEST_F(OpTest, FloorHasAGradientOfZeroWhateverFollows) {
  TestJob job = JobOf("floor {}", {{{2}, {0.5, 2.5}}});
  job.Train(job.Op("sum {}", {job.Op("sqrt {}", {"y"})}));
  EXPECT_EQ(Succeed(job).weights["v0"].values, std::vector<double>({0.5, 2.5}));
}

}  // namespace
}  // namespace troupe
