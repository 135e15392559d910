// Runs that start from users' files: stored jobs, awkward names, and weights from elsewhere.

#include "runtime/drivers/run.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "tests/comm/subprocess.h"
#include "tests/support/test_job.h"

namespace troupe {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

class Files : public testing::Test {
 protected:
  std::string Put(const std::string& name, const std::string& bytes) const {
    std::filesystem::create_directories((folder_.path() / name).parent_path());
    std::ofstream(folder_ / name, std::ios::binary) << bytes;
    return folder_ / name;
  }

  // Writes the weights to "end".
  ProcessResult Troupe(std::vector<std::string> words) const {
    words.insert(words.begin(), {"launcher/troupe", "run", "--device=cpu", "--threads=1",
                                 "--save=" + folder_ / "end"});
    return RunProcess(words);
  }

  const ScratchFolder folder_;
};

TEST_F(Files, AJobOfFormatOneStillMeansWhatItDid) {
  const std::string stored = "tests/input/format1/";
  EXPECT_EQ(ReadJob(stored + "job.binpb").value().job.SerializeAsString(),
            ReadJob(stored + "job.txtpb").value().job.SerializeAsString());
  const RunResult wanted{ReadTensors(stored + "outputs.safetensors"),
                         ReadTensors(stored + "weights.safetensors")};
  for (const char* ranks : {"--ranks=1", "--ranks=2"}) {
    const ProcessResult run = Troupe({stored + "job.binpb", ranks, "--outputs=" + folder_ / "out"});
    ASSERT_EQ(run.exit_status, 0) << run.errors;
    EXPECT_EQ(Difference({ReadTensors(folder_ / "out"), ReadTensors(folder_ / "end")}, wanted), "");
  }
}

TEST_F(Files, WithAwkwardNamesTrainAsCleanOnes) {
  const std::string job = absl::StrReplaceAll(R"x(placement { mesh: [2, 1] }
      input { name: "x" shape: [2, 2] sbp: "split(0),b" file: "mes données/part *.bin"
              tokens { format: BYTES } }
      variable { name: "重み 1" shape: 2 sbp: "s(0),b" init { constant: 1 } }
      op { output: "y" input: ["x", "重み 1"] mul {} }
      op { output: "loss" input: "y" sum {} }
      train { loss: "loss" steps: 1 sgd { lr: 1 } })x",
                                              {{"\n", " # remarque\r\n"}});
  Put("my jobs [1]/mes données/part 1.bin", "\1\2\3\4\5");
  const ProcessResult run = Troupe({Put("my jobs [1]/tâche 1.txtpb", "\uFEFF" + job), "--ranks=2"});
  ASSERT_EQ(run.exit_status, 0) << run.errors;
  EXPECT_THAT(ReadTensors(folder_ / "end").at("重み 1").values, ElementsAre(1 - 1 - 3, 1 - 2 - 4));
}

TEST_F(Files, AreRefusedWithStatusTwoAndOneLine) {
  const std::string job = Put("job.json", R"({"op": [{"rleu": {}}]})");
  const std::vector<std::pair<std::vector<std::string>, std::string>> cases = {
      {{job}, job + ":1:10: Op has no kind or field 'rleu'; did you mean 'relu'?"},
      {{job, "--micro-bathces=2"},
       "'troupe run' has no flag --micro_bathces; did you mean 'micro_batches'?"},
      {{Put("job.binpb", "\x0A\x01\xE9")}, folder_ / "job.binpb: name: is not UTF-8"}};
  for (const auto& [words, reason] : cases) {
    const ProcessResult run = Troupe(words);
    EXPECT_EQ(run.exit_status, 2);
    EXPECT_EQ(run.errors, "troupe: " + reason + "\n");
  }
}

// A tensor of 16-bit elements.
struct Stored {
  std::string name;
  std::string dtype;
  Shape shape;
  std::vector<uint16_t> bits;
};

std::string Safetensors(const std::vector<Stored>& tensors) {
  std::vector<std::string> entries = {R"("__metadata__":{"format":"pt"})"};
  std::string data;
  for (const Stored& tensor : tensors) {
    const size_t start = data.size();
    data.append(reinterpret_cast<const char*>(tensor.bits.data()), 2 * tensor.bits.size());
    entries.push_back(absl::StrCat("\"", tensor.name, R"(":{"dtype":")", tensor.dtype,
                                   R"(","shape":)", ToString(tensor.shape), R"(,"data_offsets":[)",
                                   start, ",", data.size(), "]}"));
  }
  const std::string header = absl::StrCat("{", absl::StrJoin(entries, ","), "}");
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header + data;
}

class Load : public Files {
 protected:
  // The notices of a run on two ranks, or why it is refused.
  std::string Run(const std::string& load) const {
    const JobFile file = ParseJob(R"x(variable { name: "table" shape: [2, 1] sbp: "S(0)" }
                                      variable { name: "head" tied_to: "table" }
                                      variable { name: "bias" init { constant: 7 } })x",
                                  "job")
                             .value();
    proto::RunOptions options;
    options.set_load(load);
    options.set_save(folder_ / "end");
    options.set_threads(1);
    std::filesystem::remove(options.save());
    std::ostringstream notices;
    Process process;
    process.notices = &notices;
    const absl::Status status =
        RunOnThreads(2, [&](Transport& host) { return RunRank(file, options, process, host); });
    EXPECT_TRUE(status.ok() || absl::IsInvalidArgument(status)) << status;
    EXPECT_EQ(std::filesystem::exists(options.save()), status.ok());
    return status.ok() ? notices.str() : std::string(status.message());
  }

  void ExpectLoaded(double bias) const {
    const TestTensors weights = ReadTensors(folder_ / "end");
    EXPECT_THAT(weights.at("table").values, ElementsAre(1.5, -2));
    EXPECT_THAT(weights.at("bias").values, ElementsAre(bias));
  }

  std::string Index(const std::string& map) const {
    return Put("model.safetensors.index.json",
               "\uFEFF{\r\n\"metadata\": {\"total_size\": 6}, \"weight_map\": {" + map + "}}");
  }

  const Stored table_ = {"table", "F16", {2, 1}, {0x3E00, 0xC000}};
  const Stored head_ = {"head", "BF16", {2, 1}, {0x3FC0, 0xC000}};
  const Stored bias_ = {"bias", "BF16", {}, {0x3E80}};
};

TEST_F(Load, TakesF16AndBf16UnderAnyTiedName) {
  for (const std::vector<Stored>& tensors :
       {std::vector{table_, bias_}, {head_, bias_}, {table_, head_, bias_}}) {
    ASSERT_EQ(Run(Put("model.safetensors", Safetensors(tensors))), "");
    ExpectLoaded(0.25);
  }
  ASSERT_EQ(Run(folder_.path()), "");
  ExpectLoaded(0.25);
}

TEST_F(Load, TakesAnIndexOrItsFolder) {
  Put("part 1", Safetensors({table_}));
  Put("more/part 2", Safetensors({head_, bias_}));
  const std::string index =
      Index(R"("table": "part 1", "head": "more/part 2", "bias": "more/part 2")");
  // As a download cache has it.
  std::filesystem::rename(index, folder_ / "more/blob");
  std::filesystem::create_symlink("more/blob", index);
  for (const std::string& path : {index, folder_.path().string()}) {
    ASSERT_EQ(Run(path), "");
    ExpectLoaded(0.25);
  }
}

TEST_F(Load, TakesAFileWhoseLengthStartsWithABrace) {
  std::string file = Safetensors({table_});
  const size_t padding = static_cast<uint8_t>('{' - file[0]);
  const size_t length = file.size() - 12 + padding;
  file.insert(file.size() - 4, padding, ' ');
  file.replace(0, 2, {'{', static_cast<char>(length >> 8U)});
  EXPECT_THAT(Run(Put("weights", file)), HasSubstr("lacks bias"));
}

TEST_F(Load, ReportsUnusedAndMissingNames) {
  Stored other = bias_;
  other.name = "module.bias";
  EXPECT_THAT(Run(Put("weights", Safetensors({table_, other}))),
              AllOf(HasSubstr("lacks bias, which start from their init"),
                    HasSubstr("holds module.bias, which the job does not have")));
  ExpectLoaded(7);
  EXPECT_THAT(Run(Put("weights", Safetensors({other}))),
              AllOf(HasSubstr("'table' has no init"), HasSubstr("holds module.bias")));
}

TEST_F(Load, RefusesWhatDoesNotFit) {
  EXPECT_THAT(Run(folder_.path()), HasSubstr("is a folder with neither model.safetensors nor"));
  Put("first", Safetensors({table_}));
  // Only rank 1 reads the row that differs.
  Put("second", Safetensors({{"head", "BF16", {2, 1}, {0x3FC0, 0xC001}}}));
  Put("turned", Safetensors({{"table", "F16", {1, 2}, {0, 0}}}));
  Put("cut", Safetensors({table_}).substr(0, 40));
  Put("pointer", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 6\n");
  for (const auto& [map, words] : std::vector<std::pair<std::string, std::string>>{
           {R"("table": "first", "head": "second")", "'table' and 'head' differ, but the job ties"},
           {R"("table": "turned")", "has shape [1, 2], but the job's variable has [2, 1]; declare"},
           {R"("table": "second")", "tensor 'table' is listed in second, which lacks it"},
           {R"("table": "third")", "/third: does not exist"},
           {R"("table": "cut")", "/cut: is truncated"},
           {R"("table": "pointer")", "/pointer: is only a Git LFS pointer"},
           {R"("table": "model.safetensors.index.json")", "is not a safetensors file"},
           {R"("table": "../first")", "must be in a file inside the index's folder"},
           {R"("table": ")" + folder_ / "first\"", "must be in a file inside"},
           {R"("table": 1)", "must be in a file inside"},
           {R"("table": )", "is not valid JSON"}}) {
    EXPECT_THAT(Run(Index(map)), AllOf(HasSubstr("index.json: "), HasSubstr(words)));
  }
  EXPECT_THAT(Run(Put("config.json", R"({"layers": 2})")), HasSubstr("JSON with no weight_map"));
}

}  // namespace
}  // namespace troupe
