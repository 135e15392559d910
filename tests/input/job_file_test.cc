// Jobs as people type and save them, their mistakes, and the limits.

#include "job/format/job_file.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <fstream>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_replace.h"
#include "google/protobuf/json/json.h"
#include "job/layout/layout.h"
#include "job/passes/import.h"
#include "tests/support/test_job.h"

namespace troupe {
namespace {

using std::string_literals::operator""s;
using testing::ElementsAre;
using testing::HasSubstr;
using Cases = std::vector<std::pair<std::string, std::string>>;

constexpr std::string_view kText = R"(input { name: "é #1//" shape: [4, 3] dtype: I32 }
op { output: "y" input: "é #1//" sum { keep_dims: true } }
)";
constexpr std::string_view kJson =
    R"({"input": [{"name": "é #1//", "shape": [4, 3], "dtype": "I32"}],
"op": [{"output": ["y"], "input": ["é #1//"], "sum": {"keep_dims": true}}]}
)";

// The job in binary, or why it is refused.
std::string Read(std::string_view contents) {
  const absl::StatusOr<JobFile> file = ParseJob(contents, "job");
  const absl::Status status = file.ok() ? Import(*file, {}).status() : file.status();
  if (status.ok()) return file->job.SerializeAsString();
  EXPECT_TRUE(absl::IsInvalidArgument(status)) << status;
  return std::string(status.message());
}

void ExpectRefused(const Cases& cases) {
  for (const auto& [contents, words] : cases) EXPECT_THAT(Read(contents), HasSubstr(words));
}

std::string Repeat(std::string_view piece, int times) {
  std::string text;
  while (times-- > 0) text += piece;
  return text;
}

TEST(JobFile, ReadsAsACleanOneHoweverItWasSaved) {
  const std::string clean = ParseJob(kText, "job").value().job.SerializeAsString();
  const Cases changes = {{"\n", "\r\n"},
                         {"\n", "\r"},
                         {"\n", " # it's \"{\r"},
                         {"\n", " // a comment in Latin-1: \xE9\n\n"},
                         {"\n", " /* two\n lines } */"},
                         {": ", ":\u00A0"},
                         {": ", ":\t"},
                         {"\n", "\n\uFEFF"},
                         {"\"", "'"}};
  for (const std::string_view notation : {kText, kJson}) {
    for (const std::string_view start : {"", "\uFEFF", "\n# {\n", "\uFEFF// note\r\n"}) {
      for (const auto& [from, to] : changes) {
        const std::string text = absl::StrCat(start, absl::StrReplaceAll(notation, {{from, to}}));
        EXPECT_EQ(Read(text), clean) << text;
      }
    }
  }
  EXPECT_EQ(Read(absl::StrReplaceAll(kJson, {{"keep_dims", "keepDims"}, {"é", "\\u00e9"}})), clean);
  EXPECT_EQ(Read(absl::StrReplaceAll(kText, {{"{", "<"}, {"}", ">;"}, {"é", "\\303\" \"\\251"}})),
            clean);
  EXPECT_EQ(Read(clean), clean);
}

TEST(JobFile, ReadsEveryOpAsProtobufWritesItInJson) {
  const proto::Job job = ReadJob("tests/input/format1/job.binpb").value().job;
  std::string json;
  ASSERT_TRUE(
      google::protobuf::json::MessageToJsonString(job, &json, {.add_whitespace = true}).ok());
  EXPECT_EQ(Read(json), job.SerializeAsString());
  EXPECT_EQ(ParseJob(json, "job").value().op_lines.size(), job.op_size());
}

TEST(JobFile, KnowsTheLineOfEachOp) {
  for (const char* text : {"/*\n*/ op\n{ while_loop { body { op {} } } }\nop {}",
                           "op: [\r\n{},\r\n\r\n{}]", "{\"op\": [\r{},\r\r{}]}"}) {
    EXPECT_THAT(ParseJob(text, "job").value().op_lines, ElementsAre(2, 4)) << text;
  }
}

TEST(JobFile, GivesAnUnknownNameItsPlaceAndTheNearestOne) {
  ExpectRefused({
      {"\nop { rleu\n{} }", "job:2:6: Op has no kind or field 'rleu'; did you mean 'relu'?"},
      {"op { MatMul {} }", "job:1:6: Op has no kind or field 'MatMul'; did you mean 'matmul'?"},
      {"train { adamw { ler: 1 } }", "job:1:17: AdamW has no field 'ler'; did you mean 'lr'?"},
      {"train { sgd { rate: 1 } }", "no field 'rate'; it has lr, momentum, weight_decay"},
      {"op { relu {}\nop {}", "job:2:1: Op has no kind or field 'op'; is a '}' missing"},
      {"input { dtype: f32 }", "job:1:16: dtype has no value 'f32'; did you mean 'F32'?"},
      {"input { dtype: float }", "no value 'float'; it takes F32, BF16, I32, I64, BOOL"},
      {"{\"op\": [\n{\"rleu\": {}}]}",
       "job:2:2: Op has no kind or field 'rleu'; did you mean 'relu'?"},
      {R"({"train": {"clipNrom": 1}})",
       "job:1:12: Train has no field 'clipNrom'; did you mean 'clip_norm'?"},
      {R"({"input": [{"dtype": "i32"}]})",
       "job:1:22: dtype has no value 'i32'; did you mean 'I32'?"},
      {"{\"op\": [\n{\"output\": [\"y\"], \"input\": [\"x\"], \"relu\": {}}]}",
       "job:2: relu 'y': there is no tensor 'x'"},
      {R"({"input": [{"dtype": 2}, {"dtype": " I32"}]})", "job:1:36: dtype has no value ' I32'"},
      {R"(variable { name: "table" } variable { name: "head" tied_to: "tabel" })",
       "not a variable; did you mean 'table'?"},
      {"\x32\x00\x32\x05\xE2\x03\x02\x38\x01"s, "job: op[1]: matmul: Matmul has no field number 7"},
  });
}

TEST(JobFile, SaysWhereAndWhyItCannotBeRead) {
  ExpectRefused({
      {"", "job: the job is empty"},
      {"# only this", "job: the job is empty"},
      {"op output: \"y\" relu {} }", "job:1:4: Expected \"{\""},
      {"\nname: \"open\nseed: 1", "job:2:7: this string has no closing quote"},
      {"seed: 1 /* open", "job:1:9: this comment has no closing */"},
      {"name: \u201Ccurly\u201D", "job:1:7: a character that is not ASCII"},
      {"name: \"caf\xE9\"", "job:1:7: this string is not UTF-8"},
      {R"(output: "caf\351")", "job: output[0]: is not UTF-8"},
      {"\x0A\x01\xE9", "job: name: is not UTF-8"},
      {"\xFF\xFEo\0p\0"s, "UTF-16"},
      {"o\0p\0{\0}\0"s, "UTF-16"},
      {"seed: 1\n\x1A", "line 2 has the control byte 26"},
      {"\x32\x05\x12\x01", "neither a whole binary protobuf nor text"},
      {"{\n\"seed\" 1}", "job:2:8: "},
      {"{\"seed\": 1}\n{}", "job:2:1: there is more after"},
      {"\nseed: 18446744073709551616", "job:2:7: Integer out of range"},
      {R"(input { name: "x" shape: 1 file: "data\train.npy" })",
       R"("data\train.npy" has a control)"},
      {R"(input { name: "x" shape: 1 evaluation_file: "a\0b" })", "has a control character"},
  });
}

TEST(JobFile, OfANewerFormatSaysSoWhateverElseItHolds) {
  for (const std::string& job :
       {"novelty { depth: 1 } input { dtype: F4 } format_version: 2 @include"s,
        "format_version: 0x2"s, R"({"novelty": [{}], "formatVersion": 2})"s,
        R"({"format_version": "2", "novelty": 1})"s, "\xF8\x07\x01\x48\x02"s}) {
    EXPECT_THAT(Read(job), HasSubstr("format_version is 2, but this release reads up to 1"));
  }
}

TEST(Limits, OfSize) {
  const ScratchFolder folder;
  std::ofstream(folder / "job").put('#');
  std::filesystem::resize_file(folder / "job", (256 << 20) + 1);
  EXPECT_THAT(ReadJob(folder / "job").status().message(), HasSubstr("at most 256 MiB"));
  EXPECT_THAT(ReadJob(folder.path()).status().message(), HasSubstr("Is a directory"));
  EXPECT_TRUE(ParseJob("name: \"" + Repeat("n", 4096) + "\"", "job").ok());
  ExpectRefused({{"name: \"" + Repeat("n", 4097) + "\"", "name: a string may have at most 4096"}});
}

TEST(Limits, OfCounts) {
  const std::string too_many = "at most 1000000 ops, inputs, variables and placements";
  ExpectRefused({
      {Repeat("op{}\n", 1'000'001), "job:1000001:3: a job may have " + too_many},
      {"op{while_loop{body{op:[" + Repeat("{},", 1'000'000), too_many},
      {"{\"variable\":[" + Repeat("{},", 1'000'001), too_many},
      {Repeat("\x32\x00"s, 1'000'001), too_many},
      // An input with a packed shape of 2^24 sizes.
      {"\x22\x85\x80\x80\x08\x1A\x80\x80\x80\x08" + std::string(size_t{1} << 24U, 1),
       "at most 10000000 values"},
  });
}

TEST(Limits, OfNesting) {
  const auto nested = [](int loops) {
    proto::Job job;
    proto::Op* op = job.add_op();
    while (loops-- > 0) op = op->mutable_while_loop()->mutable_body()->add_op();
    return job.SerializeAsString();
  };
  const auto text = [](int loops) {
    return "op{" + Repeat("while_loop{body{op{", loops) + Repeat("}}}", loops) + "}";
  };
  EXPECT_TRUE(ParseJob(nested(21), "job").ok());
  EXPECT_TRUE(ParseJob(text(21), "job").ok());
  const std::string too_deep = "at most 64 messages deep";
  ExpectRefused({{nested(22), too_deep},
                 {text(22), too_deep},
                 {Repeat("novelty{", 100'000), too_deep},
                 {Repeat("{\"a\":", 100'000), too_deep},
                 {"{\"op\":" + Repeat("[", 100'000), "job:1:"}});
}

TEST(Limits, OfTensors) {
  const auto with_shape = [](const std::string& shape, const std::string& op = "") {
    return absl::StrCat("variable { name: 'v' shape: ", shape, " } ",
                        op.empty() ? "" : "op { output: 'y' input: 'v' " + op + " }");
  };
  const std::string most = "9223372036854775807";
  EXPECT_TRUE(Import(ParseJob(with_shape("[16777216, 16777216]"), "job").value(), {}).ok());
  ExpectRefused({
      {with_shape("[16777216, 16777217]"), "more than 2^48 elements"},
      {with_shape("[4294967296, 4294967296]"), "more than 2^48 elements"},
      {with_shape("[0, " + most + ", " + most + "]"), "more than 2^48 elements"},
      {with_shape("[1, 1, 1, 1, 1, 1, 1, 1, 1]"), "more than 8 axes"},
      {with_shape("[33554432, 1]", "input: 'v' matmul { transpose_b: true }"), "more than 2^48"},
      {with_shape("1", "pad { axis: 0 before: " + most + " after: " + most + " }"),
       "more than 2^48"},
      {with_shape("1", "expand { shape: [" + most + ", 2] }"), "more than 2^48"},
  });
}

TEST(Limits, OfAllTensorsTogether) {
  std::string text;
  for (int index = 0; index < 64; ++index) {
    absl::StrAppend(&text, "variable { name: 'v", index, "' shape: [16777216, 16777216] }");
  }
  EXPECT_TRUE(Import(ParseJob(text, "job").value(), {}).ok());
  ExpectRefused({{text + "variable { name: 'more' shape: 1024 }", "more than 2^56 bytes"}});
}

TEST(JobFile, IsRefusedRatherThanRunAsAnother) {
  ExpectRefused({
      {"variable { name: 'v' dtype: BF16 }", "only a frozen variable can be BF16"},
      {"input { name: 'x' shape: 1 dtype: BF16 }", "only a frozen variable can be BF16"},
      {"variable { name: 'v' frozen: true } variable { name: 'w' tied_to: 'v' dtype: BF16 }",
       "has another dtype than 'v', which is F32"},
      {"variable { name: 'v' } variable { name: 'w' tied_to: 'v' dtype: I64 }",
       "has another dtype than 'v', which is F32"},
  });
}

TEST(Ties, MayChainInAnyOrder) {
  std::string text = "variable { name: 'v0' shape: 1 }";
  for (const int link : {2, 4, 1, 3}) {
    absl::StrAppend(&text, "variable { name: 'v", link, "' tied_to: 'v", link - 1, "' }");
  }
  const Graph graph = Import(ParseJob(text, "job").value(), {}).value();
  ASSERT_EQ(graph.variables.size(), 1);
  EXPECT_THAT(graph.variables[0].names, ElementsAre("v0", "v2", "v4", "v1", "v3"));
}

TEST(Sbp, IsReadAsPeopleTypeIt) {
  for (const char* text : {"S(0), B", "s(0),b", "split(0), broadcast", " Split ( 0 ) ,\tB\n",
                           "(S(0), B)", "[S(0), B]"}) {
    EXPECT_EQ(ToString(ParseSbp(text).value()), "S(0), B") << text;
  }
  EXPECT_EQ(ToString(ParseSbp("partial_sum, p, S(-1)").value()), "P, P, S(-1)");
  for (const char* text : {"S", "S()", "S0", "S(0 1)", "S(0) B", "S(0),", "S(0.5)", "S(4294967296)",
                           "S(0))", "S(0", "(B", "(", " "}) {
    EXPECT_THAT(ParseSbp(text).status().message(), HasSubstr("write S(axis), B or P")) << text;
  }
}

}  // namespace
}  // namespace troupe
