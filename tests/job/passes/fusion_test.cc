// The passes in job/fusion/, one at a time.

#include "tests/job/passes/pass_text.h"

namespace troupe {
namespace {

using testing::AllOf;

constexpr const char* kMixed = "precision: BF16";

std::string Classifier(std::string_view classes, std::string_view weight = "") {
  return Input("x", "4, 6") + Input("labels", "4", "dtype: I32") +
         Weight("w", absl::StrCat("6, ", classes), weight) + Let("logits", "matmul {}", "x w") +
         Let("loss", "cross_entropy {}", "logits labels");
}

TEST(JoinProducts, JoinsThoseOfOneInputWhereItPays) {
  const auto job = [](std::string_view rows) {
    return Input("x", absl::StrCat(rows, ", 64")) + Weight("a", "64, 8") + Weight("b", "64, 8") +
           Let("p", "matmul {}", "x a") + Let("q", "matmul {}", "x b") + Let("y", "mul {}", "p q") +
           Let("loss", "sum {}", "y") + Train(kMixed);
  };
  EXPECT_THAT(ChangeBy("join products", job("256")),
              AllOf(Adds(R"(concat \{axis=1\} \(%a, %b\))"),
                    Adds(R"(%q = slice \{axis=1 start=8 size=8\})")));
  EXPECT_THAT(ChangeBy("join products", job("2")), LeavesAlone());
}

TEST(HeadsInPlace, CancelsTheTransposesAroundAttention) {
  constexpr const char* kSwap = "transpose { perm: [0, 2, 1, 3] }";
  const std::string x = Input("x", "2, 5, 3, 4");
  EXPECT_THAT(
      ChangeBy("heads in place", x + Let("q", kSwap, "x") + Let("a", "attention {}", "q q q") +
                                     Let("y", kSwap, "a") + Output("y")),
      AllOf(Removes("= transpose"), Adds(R"(time_major=true\} \(%x, %x, %x\))")));
  EXPECT_THAT(ChangeBy("heads in place", x + Let("y", "attention {}", "x x x") + Output("y")),
              LeavesAlone());
}

TEST(MergeCrossEntropy, NeedsWholeClasses) {
  EXPECT_THAT(ChangeBy("cross-entropy", Classifier("10") + Train()),
              AllOf(Adds("= cross_entropy_and_gradient"), Removes("= log_sum_exp"),
                    Removes("= cross_entropy_backward")));
  EXPECT_THAT(ChangeBy("cross-entropy", Classifier("10", "sbp: 'S(1)'") + Train(), 2),
              LeavesAlone());
}

TEST(PadClasses, PadsOnlyManyUnalignedClassesThatNothingElseReads) {
  EXPECT_THAT(ChangeBy("pad classes", Classifier("1001") + Train(kMixed)),
              AllOf(Adds(R"(pad \{axis=1 before=0 after=23\} \(%w\))"), Adds("classes=1001"),
                    Adds(R"(%w/gradient.* = slice .* F32\[6, 1001\])")));
  for (const std::string& job :
       {Classifier("1008"), Classifier("101"), Classifier("1001") + Output("logits")}) {
    EXPECT_THAT(ChangeBy("pad classes", job + Train(kMixed)), LeavesAlone());
  }
}

TEST(ChannelsLast, MovesConvolutionsAndWhatReadsThem) {
  const auto job = [](const std::string& first) {
    return Input("x", "2, 3, 6, 6") + Weight("w", "4, 3, 3, 3") + first +
           Let("p", "max_pool2d { kernel: [2, 2] }", "c") + Let("loss", "sum {}", "p") +
           Train(kMixed);
  };
  EXPECT_THAT(ChangeBy("channels last", job(Let("c", "conv2d {}", "x w")), 1, DeviceKind::kCuda),
              AllOf(Adds(R"(= conv2d .*channels_last=true)"),
                    Adds(R"(= max_pool2d .*channels_last=true.* F32\[2, 2, 2, 4\])"),
                    Adds(R"(transpose \{perm=\[0, 2, 3, 1\]\} \(%x\))")));
  EXPECT_THAT(ChangeBy("channels last", job(Let("c", "relu {}", "x")), 1, DeviceKind::kCuda),
              LeavesAlone());
}

TEST(Neighbours, EndAProductUnlessItsResultIsNeeded) {
  const std::string job = Input("x", "4, 6") + Weight("w", "6, 8") + Weight("b", "8") +
                          Let("h", "matmul {}", "x w") + Let("s", "add {}", "h b");
  EXPECT_THAT(
      ChangeBy("neighbours", job + Let("y", "relu {}", "s") + Output("y")),
      AllOf(Adds(R"(%y = matmul \{bias=#2 activation=relu\} \(%x, %w, %b\))"), Removes("= add")));
  EXPECT_THAT(ChangeBy("neighbours", job + Output("h") + Output("s")), LeavesAlone());
}

TEST(Neighbours, ChainFunctionsButNotAcrossAReduction) {
  const std::string job = Input("x", "4, 6") + Let("e", "exp {}", "x");
  EXPECT_THAT(ChangeBy("neighbours", job + Let("y", "tanh {}", "e") + Output("y")),
              AllOf(Adds(R"(%y = chain .*exp.*tanh.*\(%x\))"), Removes("%e")));
  EXPECT_THAT(ChangeBy("neighbours", job + Let("s", "softmax { axis: 1 }", "e") +
                                         Let("y", "tanh {}", "s") + Output("y")),
              LeavesAlone());
}

TEST(Overwrite, ReusesLogitsThatNothingElseNeeds) {
  EXPECT_THAT(ChangeBy("overwrite", Classifier("10") + Train()),
              Adds("cross_entropy_and_gradient .*overwrites"));
  EXPECT_THAT(ChangeBy("overwrite", Classifier("10") + Output("logits") + Train()), LeavesAlone());
}

TEST(BF16Copies, AreWrittenByAnUpdateOfTheWholeVariable) {
  const std::string job = Linear("sbp: 'S(0)'");
  EXPECT_THAT(ChangeBy("BF16 copies", job + Train(kMixed), 2),
              AllOf(Adds(R"(%w/bf16 = bf16_copy \(%w\))"), Adds("sgd_update .*bf16_copy=#")));
  EXPECT_THAT(ChangeBy("BF16 copies", job + Train(absl::StrCat(kMixed, " zero: 1")), 2),
              LeavesAlone());
}

}  // namespace
}  // namespace troupe
