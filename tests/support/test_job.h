// Writes a job, with its data and weights, and runs it on threads of the test's process.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/shape.h"
#include "base/status.h"

namespace troupe {

struct JobFile;
struct Process;
namespace proto {
class RunOptions;
}  // namespace proto

struct TestTensor {
  Shape shape;
  std::vector<double> values;
  DType dtype = DType::kF32;
};
using TestTensors = std::map<std::string, TestTensor>;

TestTensor Uniform(const Shape& shape, std::mt19937& random, double low = -1, double high = 1);
// From 0 to `limit` - 1.
TestTensor RandomIds(const Shape& shape, std::mt19937& random, int64_t limit);

// Each method appends a line of text protobuf and returns the tensor's name. `more` holds further
// fields, as in R"(sbp: "S(0)")".
struct TestJob {
  std::string text;
  TestTensors weights;
  TestTensors data;
  int ops = 0;

  std::string Variable(const std::string& name, TestTensor value, const std::string& more = "");
  std::string Input(const std::string& name, TestTensor rows, int64_t batch,
                    const std::string& more = "");
  // `kind` is as in "softmax { axis: 0 }". With no name, the output gets a new one.
  std::string Op(const std::string& kind, const std::vector<std::string>& inputs,
                 const std::string& more = "", std::string name = "");
  void Output(const std::string& name);
  // `settings` are the other fields of `train`. By default a weight moves by minus its gradient.
  void Train(const std::string& loss, const std::string& settings = "steps: 1 sgd { lr: 1 }");

  // Writes job.txtpb, the data and start.safetensors into `folder`.
  void WriteTo(const std::filesystem::path& folder) const;
};

// The field that asks for this SBP.
std::string WithSbp(const std::string& sbp);

// A new, empty folder, which goes when this does.
class ScratchFolder {
 public:
  ScratchFolder();
  ~ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

struct RunSettings {
  // As the flags of `troupe run`. With no layout, what has no SBP is broadcast.
  std::string layout;
  bool recompute = false;
  std::string schedule;
  std::optional<int> chunks;
  std::optional<int64_t> steps;
  bool one_op_per_actor = false;
  bool trace = false;
  // Gives communication a thread of its own, as on a GPU or a host with cores to spare.
  bool communication_thread = false;
  // Called on an actor's thread before it fires, with its rank and its name.
  std::function<void(int, const std::string&)> before_firing;
  // Has the last word.
  std::function<void(proto::RunOptions&, Process&)> adjust;
};

struct RunResult {
  TestTensors outputs;
  TestTensors weights;
  std::vector<double> losses;
  std::vector<double> gradient_norms;
  std::string metrics;  // The file.
  std::string trace;
};

absl::StatusOr<JobFile> LaidOut(const TestJob& job, int ranks, const RunSettings& settings);
absl::StatusOr<RunResult> RunJob(const TestJob& job, int ranks, const RunSettings& settings = {});

// All values as F32.
TestTensors ReadTensors(const std::string& path);
std::string ReadText(const std::string& path);
// The values of one key in a metrics file.
std::vector<double> Column(const std::string& metrics, const std::string& key);

// Nothing if every element is within `tolerance` of the tensor's largest, or of 1; else what
// differs.
std::string Difference(const TestTensor& got, const TestTensor& wanted, double tolerance = 1e-4);
std::string Difference(const RunResult& got, const RunResult& wanted, double tolerance = 1e-4);

}  // namespace troupe
