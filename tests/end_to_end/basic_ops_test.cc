// The basic ops, each in every layout and against finite differences. tests/job/ops has the others.

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "tests/support/op_checks.h"

namespace troupe {
namespace {

std::vector<OpCase> Cases() {
  std::mt19937 random(3);
  const auto any = [&](const Shape& shape) { return Uniform(shape, random); };
  const auto positive = [&](const Shape& shape) { return Uniform(shape, random, 0.5, 1.5); };
  const TestTensor labels = {{2, 3}, {1, -100, 4, 0, 2, 2}, DType::kI64};
  std::vector<OpCase> cases = {
      {"identity {}", {any({5, 2})}},
      {"gelu { tanh: true }", {any({5, 2})}},
      {"dropout { rate: 0.3 }", {any({5, 7})}},
      {"log {}", {positive({5, 2})}},
      {"sqrt {}", {positive({5, 2})}},
      {"less {}", {any({5, 2}), any({2})}},
      {"cast { to: F32 }", {RandomIds({5, 2}, random, 9)}},
      {"reshape { shape: [-1, 2, 2] }", {any({6, 4})}},
      {"reshape { shape: [10, 3] }", {any({5, 2, 3})}},
      {"reshape { shape: [1, 6, 4] }", {any({4, 1, 6})}},
      {"transpose { perm: [2, 0, 1] }", {any({2, 5, 4})}},
      {"slice { axis: -1 start: 1 stop: 3 }", {any({5, 4})}},
      {"concat { axis: 0 }", {any({2, 4}), any({0, 4}), any({5, 4})}},
      {"softmax { axis: 0 }", {any({5, 4})}},
      {"softmax { axis: -1 }", {any({5, 4})}},
      {"matmul {}", {any({5, 4}), any({4, 2})}},
      {"matmul { transpose_a: true transpose_b: true }", {any({4, 5}), any({2, 4})}},
      {"matmul { transpose_b: true }", {any({2, 1, 4, 3}), any({5, 2, 3})}},
      {"layer_norm {}", {any({2, 5, 4}), any({4}), any({4})}},
      {"layer_norm { eps: 0.5 }", {any({5, 4}), any({4})}},
      {"rms_norm {}", {any({5, 4}), any({4})}},
      {"embedding {}", {any({7, 4}), RandomIds({2, 5}, random, 7)}},
      {"cross_entropy {}", {any({2, 3, 5}), labels}},
      {"attention { causal: true dropout: 0.2 }",
       {any({2, 4, 5, 4}), any({2, 4, 5, 4}), any({2, 4, 5, 4})}},
      {"attention { scale: 0.7 }", {any({2, 8, 3, 4}), any({2, 4, 5, 4}), any({2, 4, 5, 2})}},
      {"batch_norm {}", {any({5, 4, 2, 3}), any({4}), any({4}), any({4}), positive({4})}, {3, 4}},
      {"batch_norm { eps: 0.1 }",
       {any({5, 2}), any({2}), any({2}), any({2}), positive({2})},
       {3, 4}},
      {"batch_norm { frozen: true }",
       {any({5, 4, 2}), any({4}), any({4}), any({4}), positive({4})}},
  };
  for (const std::string kind : {"relu", "gelu", "silu", "tanh", "sigmoid", "exp", "neg"}) {
    cases.push_back({kind + " {}", {any({5, 2})}});
  }
  for (const std::string kind : {"add", "sub", "mul", "div"}) {
    cases.push_back({kind + " {}", {any({5, 2}), positive({5, 2})}});
    cases.push_back({kind + " {}", {any({5, 1}), positive({4})}});
    cases.push_back({kind + " {}", {any({}), positive({2, 4})}});
  }
  for (const std::string kind : {"sum", "mean", "max"}) {
    for (const std::string axes : {"", "axes: 0", "axes: [-1, 1] keep_dims: true"}) {
      cases.push_back({absl::StrCat(kind, " { ", axes, " }"), {any({2, 5, 4})}});
    }
  }
  return cases;
}

// By index, so that GoogleTest has nothing large to print.
class BasicOp : public testing::TestWithParam<size_t> {};

TEST_P(BasicOp, AgreesWithOneRankInEveryLayout) { CheckInEveryLayout(Cases()[GetParam()]); }
TEST_P(BasicOp, HasTheGradientOfItsResult) { CheckGradient(Cases()[GetParam()]); }

INSTANTIATE_TEST_SUITE_P(All, BasicOp, testing::Range<size_t>(0, Cases().size()),
                         [](const auto& test) {
                           const std::string kind = Cases()[test.index].kind;
                           return absl::StrCat(kind.substr(0, kind.find(' ')), "_", test.index);
                         });

}  // namespace
}  // namespace troupe
