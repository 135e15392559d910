// A bad job is refused with its place and its reason.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "job/compile.h"
#include "job/format/job_file.h"

namespace troupe {
namespace {

using testing::HasSubstr;

constexpr std::string_view kStart =
    R"(input { name: "x" shape: [4, 3] } variable { name: "weight" shape: [5, 3] }
)";

void ExpectRefused(const std::string& text, const std::string& words) {
  const absl::StatusOr<JobFile> file = ParseJob(absl::StrCat(kStart, text), "job.txtpb");
  const absl::Status status = file.ok() ? CompileStep(*file, 2).status() : file.status();
  EXPECT_TRUE(absl::IsInvalidArgument(status)) << text << status;
  EXPECT_THAT(status.message(), HasSubstr(words)) << text;
}

TEST(Refusals, OfOps) {
  ExpectRefused(
      R"(op { output: "up" input: ["x", "weight"] matmul {} })",
      "job.txtpb:2: matmul 'up': cannot multiply [4, 3] by [5, 3]; did you mean transpose_b?");
  ExpectRefused(R"(op { output: "y" input: "wieght" relu {} })",
                "no tensor 'wieght'; did you mean 'weight'?");
  ExpectRefused(R"(op { output: "y" input: "x" rleu {} })", "'rleu'; did you mean 'relu'?");
  ExpectRefused(R"(op { output: "y" input: "y" relu {} })", "used before its definition");
  ExpectRefused(R"(op { output: "x" input: "x" relu {} })", "is taken by job.txtpb:1: input 'x'");
  ExpectRefused(R"(op { output: "y" input: "x" })", "needs a kind");
  ExpectRefused(R"(op { output: "y" input: "x" add {} })", "takes 2 inputs, but has 1");
  ExpectRefused(R"(op { output: "y" input: ["x", "weight"] add {} })",
                "cannot broadcast [4, 3] with [5, 3]");
  ExpectRefused(R"(op { output: "y" input: "x" softmax {} })", "needs an axis");
  ExpectRefused(R"(op { output: "y" input: "x" sum { axes: [1, -1] } })", "twice");
  ExpectRefused(R"(op { output: "y" input: "x" reshape { shape: [5, -1] } })",
                "cannot reshape [4, 3] to [5, -1]");
  ExpectRefused(R"(op { output: "y" input: "x" transpose { perm: [0, 0] } })", "each axis");
  ExpectRefused(R"(op { output: "y" input: "x" slice { stop: 5 } })", "cannot take 0 to 5");
  ExpectRefused(R"(op { output: "y" input: ["weight", "x"] embedding {} })", "must be I32 or I64");
  ExpectRefused(R"(op { output: "y" input: "x" dropout { rate: nan } })", "rate");
  ExpectRefused(R"(op { output: "y" constant { shape: [4000000000, 4000000000] } })",
                "more than 2^48");
  ExpectRefused(R"(op { output: "y" constant { dtype: I32 value: 0.5 } })", "0.5 is not an I32");
}

TEST(Refusals, OfVariablesAndLayouts) {
  ExpectRefused(R"(variable { name: "a" tied_to: "b" } variable { name: "b" tied_to: "a" })",
                "circle");
  ExpectRefused(R"(variable { name: "a" tied_to: "x" })", "'x', which is not a variable");
  ExpectRefused(R"(variable { name: "a" tied_to: "weight" shape: 3 })", "takes no shape");
  ExpectRefused(R"(variable { name: "a" shape: 3 sbp: "P" })", "cannot be P");
  ExpectRefused(R"x(variable { name: "a" shape: 3 sbp: "S(3)" })x",
                "\"S(3)\": shape [3] has no axis 3");
  ExpectRefused(R"(variable { name: "a" shape: 3 sbp: "B, B" })", "one entry for each axis");
  ExpectRefused(R"(variable { name: "a" shape: -3 })", "negative");
  ExpectRefused(R"(variable { name: "a" placement: "moon" })", "no placement 'moon'");
  ExpectRefused(R"(placement { name: "p" ranks: [0, 2] })",
                "names rank 2, but the run has 2 ranks");
  ExpectRefused(R"(placement { name: "p" ranks: [1, 1] })", "twice");
  ExpectRefused(R"(placement { name: "p" mesh: [3, -1] })",
                "cannot arrange 2 ranks as mesh [3, -1]");
}

TEST(Refusals, OfSettings) {
  ExpectRefused(R"(train { loss: "x" sgd {} })", "must be one F32 number");
  ExpectRefused(R"(train { loss: "x" })", "needs an optimiser");
  ExpectRefused(R"(train { loss: "x" adamw { beta1: 1 } })", "beta1");
  ExpectRefused(R"(train { loss: "x" sgd {} zero: 4 })", "zero must be");
  ExpectRefused(R"(train { loss: "x" sgd {} steps: 5 schedule { warmup_steps: 9 decay: COSINE } })",
                "9 warmup_steps");
  ExpectRefused(R"(output: "nothing")", "output: there is no tensor 'nothing'");
  ExpectRefused(R"(format_version: 2 novelty: 1)", "use a newer Troupe");
  ExpectRefused(R"(variable { name: "a" dtype: 9 })", "9 is not a value of dtype");
}

TEST(Refusals, OfWhatMicroBatchesWouldChange) {
  const auto refuse = [](const std::string& ops, int count, const std::string& words) {
    ExpectRefused(
        absl::StrCat(
            R"(op { output: "h" input: ["x", "weight"] matmul { transpose_b: true } })", ops,
            R"(op { output: "loss" input: "y" sum {} } train { loss: "loss" sgd {} micro_batches: )",
            count, "}"),
        words);
  };
  const std::string mean = R"(op { output: "m" input: "h" mean { axes: 0 } })";
  refuse(R"(op { output: "y" input: "h" relu {} })", 3, "input 'x': cannot run in 3 micro-batches");
  refuse(R"(op { output: "y" input: "h" softmax { axis: 0 } })", 2,
         "softmax 'y': cannot run in 2 micro-batches: it mixes");
  refuse(mean + R"(op { output: "y" input: ["h", "m"] sub {} })", 2,
         "sub 'y': cannot run in 2 micro-batches: it needs 'm'");
  refuse(mean + R"(op { output: "y" input: "m" exp {} })", 2,
         "exp 'y': cannot run in 2 micro-batches: the loss must be linear");
}

TEST(Refusals, OfLoops) {
  const auto refuse = [](const std::string& limit, const std::string& condition,
                         const std::string& body, const std::string& words) {
    ExpectRefused(absl::StrCat(R"(op { output: "y" input: "x" while_loop { )", limit,
                               R"( condition { input: "s" )", condition, R"( } body { input: "s" )",
                               body, "}}}"),
                  words);
  };
  const std::string always = R"(op { output: "c" constant { dtype: BOOL value: 1 } } output: "c")";
  refuse("", always, R"(output: "s")", "needs max_iterations");
  refuse("max_iterations: 2", R"(output: "s")", R"(output: "s")", "one BOOL element");
  refuse("max_iterations: 2", always, R"(output: "weight")", "a state must keep its type");
  refuse("max_iterations: 2", always, R"(output: "c")",
         "job.txtpb:2: while_loop 'y': body: there is no tensor 'c'");
}

TEST(JobFiles, AreReadInEveryForm) {
  const std::string binary = ParseJob(kStart, "")->job.SerializeAsString();
  EXPECT_EQ(ParseJob(binary, "")->job.SerializeAsString(), binary);
  EXPECT_EQ(ParseJob(absl::StrCat("\xEF\xBB\xBF# é\r\n", kStart), "")->job.SerializeAsString(),
            binary);
  const std::string json =
      R"({"input": [{"name": "x", "shape": [4, 3]}], "variable": [{"name": "weight", "shape": [5, 3]}]})";
  EXPECT_EQ(ParseJob(json, "")->job.SerializeAsString(), binary);
  EXPECT_THAT(ParseJob(binary + "\xF8\x07\x01", "job").status().message(),
              HasSubstr("no field number 127"));
  EXPECT_FALSE(ParseJob(binary.substr(0, binary.size() - 1), "job").ok());
  EXPECT_THAT(ReadJob("/no/such/job").status().message(), HasSubstr("No such file"));
}

}  // namespace
}  // namespace troupe
