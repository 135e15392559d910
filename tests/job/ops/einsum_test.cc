#include <algorithm>
#include <map>

#include "absl/strings/str_join.h"
#include "job/ops/builder.h"
#include "job/ops/contraction_order.h"
#include "job/ops/einsum_equation.h"
#include "job/ops/job_op.h"
#include "job/ops/registry.h"
#include "tests/job/ops/fixture.h"

namespace troupe {
namespace {

std::string Einsum(const std::string& equation) {
  return absl::StrCat("einsum { equation: \"", equation, "\" }");
}

// Visits every combination of the labels' values. Gives what OpTest::ResultAndGradients does.
TestTensors EvaluateNaively(const Equation& equation, const std::vector<TestTensor>& operands,
                            const TestTensor& weights) {
  const auto zeros = [](const TestTensor& like) {
    return TestTensor{like.shape, std::vector<double>(like.values.size())};
  };
  TestTensors results = {{"y", zeros(weights)}};
  for (size_t index = 0; index < operands.size(); ++index) {
    results[absl::StrCat("v", index)] = zeros(operands[index]);
  }
  int64_t combinations = 1;
  for (const auto& [label, size] : equation.sizes) combinations *= size;
  for (int64_t combination = 0; combination < combinations; ++combination) {
    std::map<char, int64_t> at;
    for (int64_t rest = combination; const auto& [label, size] : equation.sizes) {
      at[label] = rest % size;
      rest /= size;
    }
    const auto offset = [&](const std::string& labels, const Shape& shape) {
      int64_t position = 0;
      for (size_t axis = 0; axis < shape.size(); ++axis) {
        position = position * shape[axis] + at[labels[axis]] % shape[axis];
      }
      return position;
    };
    std::vector<int64_t> offsets(operands.size());
    for (size_t index = 0; index < operands.size(); ++index) {
      offsets[index] = offset(equation.operands[index], operands[index].shape);
    }
    const auto product_without = [&](size_t skipped) {
      double product = 1;
      for (size_t index = 0; index < operands.size(); ++index) {
        if (index != skipped) product *= operands[index].values[offsets[index]];
      }
      return product;
    };
    const int64_t output = offset(equation.output, weights.shape);
    results["y"].values[output] += product_without(operands.size());
    for (size_t index = 0; index < operands.size(); ++index) {
      results[absl::StrCat("v", index)].values[offsets[index]] +=
          weights.values[output] * product_without(index);
    }
  }
  return results;
}

// Has repeated labels, broadcast axes, scalars and now and then an empty axis. The labels X and Y
// are written as an ellipsis, and `meaning` has them spelt out.
struct RandomEquation {
  std::string text;
  Equation meaning;
  std::vector<TestTensor> operands;

  RandomEquation(size_t count, std::mt19937& random) {
    std::map<char, int64_t> sizes;
    for (const char label : std::string("abcdXY")) {
      sizes[label] = random() % 40 == 0 ? 0 : 1 + static_cast<int64_t>(random() % 3);
    }
    while (operands.size() < count) AddOperand(sizes, random);
    std::string ellipsis;
    std::string letters;
    const bool is_implicit = random() % 4 == 0;
    for (const auto& [label, size] : meaning.sizes) {
      if (label < 'a') {
        ellipsis += label;
      } else if (is_implicit ? std::ranges::count(text, label) == 1 : random() % 2 == 0) {
        letters += label;
      }
    }
    meaning.output = ellipsis + letters;
    if (is_implicit) return;
    std::ranges::shuffle(letters, random);
    const size_t place = random() % (letters.size() + 1);
    meaning.output = std::string(letters).insert(place, ellipsis);
    text += "->" + letters.insert(place, "...");
  }

  void AddOperand(const std::map<char, int64_t>& sizes, std::mt19937& random) {
    std::string written(random() % 4, ' ');
    for (char& label : written) label = static_cast<char>('a' + random() % 4);
    std::string labels = written;
    if (random() % 3 == 0) {
      const size_t place = random() % (written.size() + 1);
      labels.insert(place, std::string("XY").substr(random() % 3));
      written.insert(place, "...");
    }
    const char broadcast =
        labels.empty() || random() % 3 != 0 ? ' ' : labels[random() % labels.size()];
    Shape shape;
    for (const char label : labels) {
      shape.push_back(label == broadcast ? 1 : sizes.at(label));
      if (label != broadcast || !meaning.sizes.contains(label)) meaning.sizes[label] = shape.back();
    }
    text += (operands.empty() ? "" : ",") + written;
    meaning.operands.push_back(labels);
    operands.push_back(Uniform(shape, random));
  }
};

// The kinds of the nodes that an equation becomes.
std::string StepsOf(const std::string& equation, const std::vector<Shape>& shapes) {
  Graph graph;
  graph.origins.emplace_back();
  ValueIds inputs;
  inputs.reserve(shapes.size());
  for (const Shape& shape : shapes) inputs.push_back(graph.AddValue({"x", {DType::kF32, shape}}));
  Builder builder(graph, {});
  proto::Op op;
  op.mutable_einsum()->set_equation(equation);
  const absl::Status status = FindJobOp(op.kind_case())->build(builder, inputs, op).status();
  if (!status.ok()) return std::string(status.message());
  return absl::StrJoin(graph.nodes, " ",
                       [](std::string* text, const Node& node) { *text += node.op.name(); });
}

// Each pair with its smaller number first.
ContractionOrder OrderOf(const std::string& equation, const std::vector<Shape>& shapes) {
  ContractionOrder order = ChooseContractionOrder(*ParseEquation(equation, shapes));
  for (auto& [first, second] : order) {
    if (first > second) std::swap(first, second);
  }
  return order;
}

TEST_F(OpTest, EinsumKnownValues) {
  const TestTensor m = {{2, 2}, {1, 2, 3, 4}};
  ExpectResult(Einsum("ii"), {m}, {{}, {5}});
  ExpectResult(Einsum("ij"), {m}, m);
  ExpectResult(Einsum("aZ"), {m}, {{2, 2}, {1, 3, 2, 4}});
  ExpectResult(Einsum("i j , j k"), {m, m}, {{2, 2}, {7, 10, 15, 22}});
  ExpectResult(Einsum("...i->i"), {m}, {{2}, {4, 6}});
  ExpectResult(Einsum(""), {{{}, {3}}}, {{}, {3}});
  ExpectResult(Einsum("ij,jk"), {Floats({1, 0}), Floats({0, 2})}, {{1, 2}, {0, 0}});
}

TEST_F(OpTest, RandomEinsumsAgreeWithNaiveEvaluation) {
  for (int trial = 0; trial < 300; ++trial) {
    const RandomEquation equation(trial % 20 == 0 ? 10 : 1 + trial % 4, random_);
    const TestTensor weights = Floats(equation.meaning.ShapeOf(equation.meaning.output));
    TestTensors got = ResultAndGradients(Einsum(equation.text), equation.operands, weights);
    for (const auto& [name, wanted] :
         EvaluateNaively(equation.meaning, equation.operands, weights)) {
      ASSERT_EQ(Difference(got[name], wanted), "") << name << " of " << equation.text;
    }
  }
}

TEST_F(OpTest, EinsumInEveryLayout) {
  CheckLayoutsAndGradient(Einsum("bqhd,bkhd->bhqk"), {Floats({2, 3, 4, 2}), Floats({2, 5, 4, 2})});
  CheckInEveryLayout({Einsum("ijk,lij->lk"), {Floats({4, 2, 5}), Floats({3, 4, 2})}});
  CheckInEveryLayout({Einsum("iji->j"), {Floats({4, 5, 4})}});
  CheckInEveryLayout({Einsum("...j,j...,k"), {Floats({1, 4}), Floats({4, 5}), Floats({2})}});
}

TEST(EinsumTest, CopiesOnlyWhatTheKernelCannotTranspose) {
  const Shape matrix = {2, 2};
  const Shape cube = {2, 2, 2};
  for (const std::string equation : {"ik,kj->ij", "ki,kj->ij", "ik,jk->ij", "ki,jk->ji"}) {
    EXPECT_EQ(StepsOf(equation, {matrix, matrix}), "contract") << equation;
  }
  EXPECT_EQ(StepsOf("bqd,bkd->bkq", {cube, cube}), "contract");
  EXPECT_EQ(StepsOf("ij,j->ij", {matrix, {2}}), "mul");
  EXPECT_EQ(StepsOf("ijk,lkj->il", {cube, cube}), "transpose contract");
  EXPECT_EQ(StepsOf("ijk,k->ji", {cube, {2}}), "contract transpose");
}

TEST(EinsumTest, ChoosesACheapOrder) {
  EXPECT_EQ(OrderOf("ab,bc,c", {{9, 9}, {9, 9}, {9}}), ContractionOrder({{1, 2}, {0, 3}}));
  EXPECT_EQ(OrderOf("ab,bc,cd", {{2, 9}, {9, 9}, {9, 9}}), ContractionOrder({{0, 1}, {2, 3}}));
  // Too many for the full search. Starting at the vector, every product is a vector.
  std::vector<Shape> chain(9, {9, 9});
  chain.push_back({9});
  const ContractionOrder order = OrderOf("ab,bc,cd,de,ef,fg,gh,hi,ij,j", chain);
  for (int step = 0; step < 9; ++step) EXPECT_EQ(order.at(step), std::pair(8 - step, 9 + step));
}

TEST(EinsumTest, PointsAtWhatIsWrong) {
  const std::vector<Shape> shapes = {{2, 3}, {3, 4}};
  const std::map<std::string, std::string> messages = {
      {"ij,jk->il", R"('l' at character 9 of "ij,jk->il" is in no operand)"},
      {"ij,jk->ii", R"('i' at character 9 of "ij,jk->ii" is in the output twice)"},
      {"ij,kj",
       R"('j' at character 5 of "ij,kj" has size 4 in [3, 4], but 3 in an earlier operand)"},
      {"ii,jk",
       R"('i' at character 2 of "ii,jk" takes a diagonal of [2, 3], but has sizes 2 and 3)"},
      {"ijk,jk", R"('k' at character 3 of "ijk,jk" ends 3 labels for an operand of shape [2, 3])"},
      {"ij,j", R"(operand 2 of "ij,j" has 1 label, but its shape is [3, 4])"},
      {"ij", R"("ij" has 1 operand, but the op has 2)"},
      {"i1,jk", R"('1' at character 2 of "i1,jk" must be a letter, ',', '...' or '->')"},
      {"..i,jk", R"('.' at character 1 of "..i,jk" must be a letter, ',', '...' or '->')"},
      {"......,j", R"('...' at character 4 of "......,j" is its term's second ellipsis)"},
      {"...,...",
       R"('...' at character 5 of "...,..." has size 3 in [3, 4], but 2 in an earlier operand)"},
      {"ij,jk->->", R"('->' at character 8 of "ij,jk->->" is the second arrow)"},
      {"ij,jk->i,k", R"(',' at character 9 of "ij,jk->i,k" starts a second output)"},
  };
  for (const auto& [equation, message] : messages) EXPECT_EQ(StepsOf(equation, shapes), message);
  const Shape five(5, 1);
  EXPECT_EQ(StepsOf("abcde,fghij", {five, five}),
            "shape [1, 1, 1, 1, 1, 1, 1, 1, 1, 1] has more than 8 axes");
}

}  // namespace
}  // namespace troupe
