// The passes in job/passes/, one at a time.

#include "tests/job/passes/pass_text.h"

namespace troupe {
namespace {

using testing::AllOf;
using testing::Not;

constexpr const char* kRows = "sbp: 'S(0)'";

TEST(Import, MergesTiesAndFillsInDefaults) {
  const std::string job =
      Input("x", "4, 6") + Weight("w", "6") + "variable { name: 'tie' tied_to: 'w' }" +
      Let("y", "rms_norm {}", "x tie") + Let("z", "softmax { axis: -1 }", "y", kRows) + Output("z");
  EXPECT_EQ(ChangeBy("import", job, 2).after,
            R"(%x = input {type={dtype=F32 shape=[4, 6]} index=0} : F32[4, 6] B
%w = variable {type={dtype=F32 shape=[6]} index=0} : F32[6] B
%y, %y/rms_norm = rms_norm {eps=1e-05} (%x, %w) : F32[4, 6]; F32[4]
%z = softmax {axis=1} (%y) : F32[4, 6]  // wants=S(0)
output 'z': %z
)");
}

TEST(Import, PrintsALoopsBlocks) {
  const std::string job =
      Input("x", "1") +
      Let("y",
          absl::StrCat("while_loop { max_iterations: 3 condition { input: 's' ",
                       Let("more", "less {}", "s x"), " output: 'more' } body { input: 's' ",
                       Let("next", "neg {}", "s"), " output: 'next' } }"),
          "x") +
      Output("y");
  EXPECT_THAT(ChangeBy("import", job).after, testing::HasSubstr(R"(
  body {states=1 max_iterations=3}:
    %s = parameter {type={dtype=F32 shape=[1]} index=0} : F32[1]
    %next = neg (%s) : F32[1]
    output 'next': %next
)"));
}

TEST(Prune, RemovesOnlyWhatNoResultNeeds) {
  const std::string job = Input("x", "4") + Let("y", "relu {}", "x") + Let("z", "exp {}", "x");
  EXPECT_THAT(ChangeBy("prune", job + Output("y")), AllOf(Removes("exp"), Keeps("relu")));
  EXPECT_THAT(ChangeBy("prune", job + Output("y") + Output("z")), LeavesAlone());
}

TEST(Autograd, DifferentiatesOnlyTowardsTrainedVariables) {
  EXPECT_THAT(
      ChangeBy("autograd", Linear() + Train()),
      AllOf(Adds(R"(%w/gradient = matmul \{transpose_a=true .*\(%x, %h/gradient\) : F32\[6, 8\])"),
            Not(Adds("transpose_b"))));
  const std::string stopped = Input("x", "4") + Weight("w", "4") +
                              Let("s", "stop_gradient {}", "w") + Let("h", "mul {}", "x s") +
                              Let("loss", "sum {}", "h");
  EXPECT_THAT(ChangeBy("autograd", stopped + Train()), Not(Adds("gradient 'w'")));
}

TEST(Recompute, CopiesTheMarkedOpsThatTheBackwardPassReads) {
  const auto job = [](std::string_view first, std::string_view second) {
    return Weight("w", "4") + Let("a", "exp {}", "w", first) + Let("b", "neg {}", "a", second) +
           Let("loss", "sum {}", "b") + Train();
  };
  EXPECT_THAT(ChangeBy("recompute", job("recompute: true", "")),
              AllOf(Adds(R"(%a/again = exp \(%w\).*backward)"), Removes(R"(mul \(.*%a\))")));
  EXPECT_THAT(ChangeBy("recompute", job("", "recompute: true")), LeavesAlone());
}

TEST(MicroBatch, CutsTheBatchAndAccumulatesItsSums) {
  EXPECT_THAT(ChangeBy("micro-batch", Linear() + Output("h") + Train("micro_batches: 2")),
              AllOf(Adds(R"(%h = matmul .* F32\[2, 8\].*micro-batch)"),
                    Adds(R"(accumulate \(%w/gradient\))"),
                    Adds(R"(collect_micro_batches \{axis=0 count=2 span=1\} \(%h\) : F32\[4, 8\])"),
                    Keeps(R"(%w = variable .* B$)")));
  EXPECT_THAT(ChangeBy("micro-batch", Linear() + Train()), LeavesAlone());
}

TEST(Expand, ReplacesCompositions) {
  const std::string job = Input("x", "4, 6") +
                          "op { input: 'x' output: ['a', 'b'] split { axis: 1 sizes: [2, 4] } }" +
                          Output("b");
  EXPECT_THAT(ChangeBy("expand", job),
              AllOf(Removes("split "), Adds(R"(slice \{axis=1 start=2 size=4\} \(%x\))")));
  EXPECT_THAT(ChangeBy("expand", Linear() + Train()), LeavesAlone());
}

TEST(ChooseLayouts, ReshardsOnlyWhereAnOpNeedsIt) {
  const auto job = [](std::string_view axis) {
    return Input("x", "4, 6", kRows) + Let("y", absl::StrCat("softmax { axis: ", axis, " }"), "x") +
           Output("y");
  };
  EXPECT_THAT(
      ChangeBy("choose layouts", job("0"), 2),
      Adds(R"(reshard \(%x\) : F32\[4, 6\] S\(1\).*x is S\(0\) but softmax 'y' needs S\(1\))"));
  EXPECT_THAT(ChangeBy("choose layouts", job("1"), 2),
              AllOf(Adds(R"(softmax .* S\(0\))"), Not(Adds("reshard"))));
}

TEST(Outputs, SumsOnlyWhatIsPartial) {
  EXPECT_THAT(ChangeBy("outputs", Linear(kRows) + Output("loss"), 2),
              AllOf(Adds("reshard .* B .*the output loss is partial"), Adds("= output ")));
  EXPECT_THAT(ChangeBy("outputs", Linear(kRows) + Output("h"), 2),
              AllOf(Adds(R"(output \(%h\) .* S\(0\))"), Not(Adds("reshard"))));
  EXPECT_THAT(ChangeBy("outputs", Linear(kRows) + Train(), 2), LeavesAlone());
}

TEST(ReduceGradients, ReducesToWhereTheUpdateIs) {
  EXPECT_THAT(ChangeBy("reduce gradients", Linear(kRows) + Train(), 2),
              Adds(R"(reshard \(%w/gradient\) : F32\[6, 8\] B)"));
  EXPECT_THAT(ChangeBy("reduce gradients", Linear(kRows) + Train("zero: 1"), 2),
              Adds(R"(reshard \(%w/gradient\) : F32\[6, 8\] S\(0\))"));
  EXPECT_THAT(ChangeBy("reduce gradients", Linear() + Train(), 2), LeavesAlone());
}

TEST(ShardVariables, StoresShardsAndGathersThem) {
  EXPECT_THAT(ChangeBy("shard variables", Linear(kRows) + Train("zero: 3"), 2),
              AllOf(Adds(R"(%w = variable .* S\(0\))"), Adds(R"(reshard \(%w\) .* B .*ZeRO 3)")));
  EXPECT_THAT(ChangeBy("shard variables", Linear() + Train("zero: 3"), 2), LeavesAlone());
}

TEST(GradientNorms, CoverTheTrainedVariables) {
  EXPECT_THAT(ChangeBy("gradient norms", Linear() + Weight("fixed", "3", "frozen: true") + Train()),
              AllOf(Adds(R"(squared_norm \(%w/gradient\) : F32\[1\])"),
                    Adds("metric 'squared norm of w'"), Not(Adds("norm of fixed"))));
}

TEST(SummaryAndUpdates, UpdateOnlyInTraining) {
  EXPECT_THAT(ChangeBy("summary and updates", Linear() + Train()),
              AllOf(Adds("^report"), Adds(R"(sgd_update .*%w/gradient, %w\))")));
  EXPECT_THAT(ChangeBy("summary and updates", Linear() + Output("h")),
              AllOf(Adds("^report"), Not(Adds("sgd_update"))));
}

TEST(Precision, GivesProductsBF16AndKeepsGradientsF32) {
  EXPECT_THAT(ChangeBy("precision", Linear() + Train("precision: BF16")),
              AllOf(Adds(R"(%h = matmul .*\(%x/bf16, %w/bf16\) : BF16)"),
                    Keeps(R"(%w/gradient = matmul .* : F32)")));
  EXPECT_THAT(ChangeBy("precision", Linear() + Train("precision: TF32")),
              AllOf(Adds("tf32=true"), Not(Adds("BF16"))));
  EXPECT_THAT(ChangeBy("precision", Linear() + Train()), LeavesAlone());
}

TEST(Phases, FollowAMicroBatchThroughTheStages) {
  const std::string job =
      "placement { name: 'first' ranks: 0 } placement { name: 'second' ranks: 1 }" +
      Input("x", "4, 6") + Weight("w", "6, 8") + Let("h", "matmul {}", "x w") +
      Let("e", "exp {}", "h", "placement: 'second'") + Let("loss", "sum {}", "e") +
      Train("micro_batches: 2");
  EXPECT_THAT(
      ChangeBy("phases", job, 2),
      AllOf(Keeps("%h = matmul .*@first micro-batch$"), Adds(R"(reshard \(%h\).*phase=1 )"),
            Adds("%e = exp .*phase=2$"), Adds("= mul .*@second backward micro-batch phase=4$"),
            Adds("= matmul .*@first backward micro-batch phase=6$")));
  EXPECT_THAT(ChangeBy("phases", Linear() + Train()), LeavesAlone());
}

TEST(Buckets, JoinAllReducesButNotLargeScatters) {
  const std::string job = Input("x", "4, 6", kRows) + Weight("a", "6, 8") + Weight("b", "8, 2") +
                          Let("h", "matmul {}", "x a") + Let("y", "matmul {}", "h b") +
                          Let("loss", "sum {}", "y");
  EXPECT_THAT(ChangeBy("buckets", job + Train(), 2),
              Adds(R"(bucket \(%b/gradient, %a/gradient\))"));
  EXPECT_THAT(ChangeBy("buckets", job + Train("zero: 1"), 2), LeavesAlone());
}

TEST(Decode, TakesAPositionAtATimeAndLeavesTheWeightsOutside) {
  const std::string job = Input("ids", "2, 5", "dtype: I32") +
                          Input("labels", "2, 5", "dtype: I32") + Weight("table", "7, 7") +
                          Let("scaled", "exp {}", "table") +
                          Let("logits", "embedding {}", "scaled ids") +
                          Let("loss", "cross_entropy {}", "logits labels") + Train();
  const Change change =
      Observe("decode", job, [](const JobFile& file, const PassObserver& observer) {
        return CompileDecoder(file, 1, {}, {}, observer);
      });
  EXPECT_THAT(change,
              AllOf(Adds(R"(^    %logits = embedding .* F32\[1, 1, 7\])"),
                    Adds("^    .* = sample "), Keeps("^%scaled = exp"), Removes("cross_entropy")));
}

}  // namespace
}  // namespace troupe
