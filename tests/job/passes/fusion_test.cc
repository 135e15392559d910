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

// Two products of x, which comes from a weight.
std::string Gated(const std::string& bias = "") {
  return Input("input", "4, 6") + Weight("w", "6") + Weight("a", "6, 8") + Weight("b", "6, 8") +
         Weight("c", "8, 3") + Weight("bias", "8") + Let("x", "mul {}", "input w") +
         Let("gate", "matmul {}", "x a") + Let("up", "matmul {}", "x b") +
         Let("biased", bias.empty() ? "identity {}" : "add {}", "up" + bias) +
         Let("s", "silu {}", "gate") + Let("h", "mul {}", "s biased") +
         Let("y", "matmul {}", "h c") + Let("loss", "sum {}", "y");
}

TEST(Neighbours, AddInAProductAndJoinSiblings) {
  EXPECT_THAT(ChangeBy("neighbours", Gated() + Train()),
              AllOf(Adds(R"(= matmul .*addend=#2)"), Removes("= add"),
                    Adds("= chain .*mul.*mul.*silu_backward")));
  const std::string sum = Input("x", "4, 6") + Weight("w", "6, 6") + Let("p", "matmul {}", "x w") +
                          Let("q", "matmul {}", "p w") + Let("y", "add {}", "p q") + Output("y");
  EXPECT_THAT(ChangeBy("neighbours", sum), LeavesAlone());
}

TEST(Rematerialize, CopiesOnlyWhatAGradientCanComputeFromItsOwnInputs) {
  EXPECT_THAT(ChangeBy("rematerialise", Gated() + Train(), 1, DeviceKind::kCuda),
              AllOf(Adds("%s/again = silu"), Adds(R"(%c/gradient = matmul .*\(%h/again, )")));
  const std::string rectified = Input("x", "4, 6") + Weight("w", "6, 6") +
                                Let("p", "matmul {}", "x w") + Let("r", "relu {}", "p") +
                                Let("y", "matmul {}", "r w") + Let("loss", "sum {}", "y");
  EXPECT_THAT(ChangeBy("rematerialise", rectified + Train(), 1, DeviceKind::kCuda), LeavesAlone());
}

TEST(ColumnSums, JoinTheChainOrTheNormThatMakesTheirTerms) {
  const auto change = [](const std::string& job) {
    return ChangeBy("column sums", job + Train(kMixed), 1, DeviceKind::kCuda);
  };
  EXPECT_THAT(change(Gated(" bias")), Adds(R"(= chain .*sums=true.*F32\[1, 8\])"));
  const std::string normed = Input("x", "4, 6") + Weight("w", "6, 6") + Weight("b", "6") +
                             Weight("g", "6") + Let("p", "matmul {}", "x w") +
                             Let("q", "add {}", "p b") + Let("n", "rms_norm {}", "q g") +
                             Let("loss", "sum {}", "n");
  EXPECT_THAT(change(normed), Adds("= rms_norm_backward .*bf16_copy=#.*column_sums=#"));
  EXPECT_THAT(change(Classifier("10")), LeavesAlone());
}

TEST(ChunkHeads, TakesLargeLogitsThatNothingElseReads) {
  const auto job = [](std::string_view rows) {
    return Input("x", absl::StrCat(rows, ", 6")) + Input("labels", rows, "dtype: I32") +
           Weight("w", "6, 5000") + Let("logits", "matmul {}", "x w") +
           Let("loss", "cross_entropy {}", "logits labels") + Train();
  };
  EXPECT_THAT(
      ChangeBy("chunk heads", job("4096")),
      AllOf(Adds("%logits = matmul .*in chunks"), Adds("%w/gradient = matmul .*in chunks")));
  EXPECT_THAT(ChangeBy("chunk heads", job("4000")), LeavesAlone());
  EXPECT_THAT(ChangeBy("chunk heads", job("4096") + Output("logits")), LeavesAlone());
}

TEST(Accumulate, MovesIntoAProductWhoseResultNothingElseReads) {
  const std::string job = Linear("sbp: 'S(0)'");
  EXPECT_THAT(ChangeBy("accumulate", job + Train("micro_batches: 2"), 2),
              Adds("= matmul .*accumulates=true"));
  EXPECT_THAT(ChangeBy("accumulate", job + Train("micro_batches: 2 zero: 2"), 2), LeavesAlone());
}

TEST(Overwrite, ReusesLogitsThatNothingElseNeeds) {
  EXPECT_THAT(ChangeBy("overwrite", Classifier("10") + Train()),
              Adds("cross_entropy_and_gradient .*overwrites"));
  EXPECT_THAT(ChangeBy("overwrite", Classifier("10") + Output("logits") + Train()), LeavesAlone());
}

TEST(BF16Copies, AreWrittenByTheUpdateOfAVariableOrOfItsShard) {
  const std::string job = Linear("sbp: 'S(0)'");
  EXPECT_THAT(ChangeBy("BF16 copies", job + Train(kMixed), 2),
              AllOf(Adds(R"(%w/bf16 = bf16_copy \(%w\))"), Adds("sgd_update .*bf16_copy=#")));
  EXPECT_THAT(ChangeBy("BF16 copies", job + Train(absl::StrCat(kMixed, " zero: 1")), 2),
              Adds(R"(bf16_copy \(%w\) : BF16\[6, 8\] S\(0\))"));
}

}  // namespace
}  // namespace troupe
