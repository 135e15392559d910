#include "tests/support/test_job.h"

#include <glog/logging.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "job/search/strategy.h"
#include "runtime/data/dataset.h"
#include "runtime/data/safetensors.h"
#include "runtime/drivers/run.h"

namespace troupe {
namespace {

void WriteNpy(const std::filesystem::path& path, const TestTensor& tensor) {
  const std::string header = absl::StrCat("{'descr': '<f8', 'fortran_order': False, 'shape': (",
                                          absl::StrJoin(tensor.shape, ", "), ",), }\n");
  std::ofstream file(path, std::ios::binary);
  file << "\x93NUMPY\x01" << '\0' << static_cast<char>(header.size()) << '\0' << header;
  file.write(reinterpret_cast<const char*>(tensor.values.data()), std::ssize(tensor.values) * 8);
}

// Stored as F32, which --load converts to the variable's dtype.
void WriteWeights(const std::filesystem::path& path, const TestTensors& weights) {
  std::vector<TensorEntry> entries;
  for (const auto& [name, tensor] : weights) entries.push_back({name, DType::kF32, tensor.shape});
  const auto writer = SafetensorsWriter::Create(path, entries);
  CHECK(writer.ok()) << writer.status();
  for (const auto& [name, tensor] : weights) {
    const std::vector<float> values(tensor.values.begin(), tensor.values.end());
    CHECK((*writer)->Write(name, Region::Whole(tensor.shape), values.data()).ok());
  }
  CHECK((*writer)->Commit().ok());
}

std::string Difference(const TestTensors& got, const TestTensors& wanted, double tolerance) {
  if (got.size() != wanted.size()) return "the numbers of tensors differ";
  for (const auto& [name, tensor] : wanted) {
    const std::string what =
        got.contains(name) ? Difference(got.at(name), tensor, tolerance) : "missing";
    if (!what.empty()) return absl::StrCat(name, ": ", what);
  }
  return "";
}

}  // namespace

TestTensor Uniform(const Shape& shape, std::mt19937& random, double low, double high) {
  TestTensor tensor{shape, std::vector<double>(ElementCount(shape))};
  for (double& value : tensor.values) {
    value = static_cast<float>(low + (high - low) * static_cast<double>(random()) * 0x1p-32);
  }
  return tensor;
}

TestTensor RandomIds(const Shape& shape, std::mt19937& random, int64_t limit) {
  TestTensor tensor{shape, std::vector<double>(ElementCount(shape)), DType::kI64};
  for (double& value : tensor.values) value = static_cast<double>(random() % limit);
  return tensor;
}

std::string WithSbp(const std::string& sbp) { return absl::StrCat(" sbp: \"", sbp, "\" "); }

std::string TestJob::Variable(const std::string& name, TestTensor value, const std::string& more) {
  absl::StrAppend(&text, "variable { name: \"", name, "\" dtype: ", NameOf(value.dtype),
                  " shape: ", ToString(value.shape), " ", more, " }\n");
  weights[name] = std::move(value);
  return name;
}

std::string TestJob::Input(const std::string& name, TestTensor rows, int64_t batch,
                           const std::string& more) {
  Shape shape = rows.shape;
  shape[0] = batch;
  absl::StrAppend(&text, "input { name: \"", name, "\" dtype: ", NameOf(rows.dtype),
                  " shape: ", ToString(shape), " file: \"", name, ".npy\" ", more, " }\n");
  data[name] = std::move(rows);
  return name;
}

std::string TestJob::Op(const std::string& kind, const std::vector<std::string>& inputs,
                        const std::string& more, std::string name) {
  if (name.empty()) name = absl::StrCat("t", ops++);
  absl::StrAppend(&text, "op { output: \"", name, "\" ");
  for (const std::string& input : inputs) absl::StrAppend(&text, "input: \"", input, "\" ");
  absl::StrAppend(&text, kind, " ", more, " }\n");
  return name;
}

void TestJob::Output(const std::string& name) {
  absl::StrAppend(&text, "output: \"", name, "\"\n");
}

void TestJob::Train(const std::string& loss, const std::string& settings) {
  absl::StrAppend(&text, "train { loss: \"", loss, "\" ", settings, " }\n");
}

void TestJob::WriteTo(const std::filesystem::path& folder) const {
  std::ofstream(folder / "job.txtpb") << text;
  for (const auto& [name, rows] : data) WriteNpy(folder / (name + ".npy"), rows);
  WriteWeights(folder / "start.safetensors", weights);
}

ScratchFolder::ScratchFolder() {
  const char* root = std::getenv("TEST_TMPDIR");
  std::string pattern = absl::StrCat(root != nullptr ? root : "/tmp", "/troupe-XXXXXX");
  PCHECK(mkdtemp(pattern.data()) != nullptr);
  path_ = pattern;
}

ScratchFolder::~ScratchFolder() { std::filesystem::remove_all(path_); }

TestTensors ReadTensors(const std::string& path) {
  const auto reader = SafetensorsReader::Open(path);
  CHECK(reader.ok()) << reader.status();
  TestTensors tensors;
  for (const std::string& name : (*reader)->names()) {
    const Shape& shape = *(*reader)->FindShape(name);
    std::vector<float> values(ElementCount(shape));
    CHECK((*reader)->Read(name, Region::Whole(shape), DType::kF32, values.data()).ok());
    tensors[name] = {shape, {values.begin(), values.end()}};
  }
  return tensors;
}

std::string ReadText(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

std::vector<double> Column(const std::string& metrics, const std::string& key) {
  const std::vector<std::string> parts = absl::StrSplit(metrics, "\"" + key + "\": ");
  std::vector<double> values;
  for (size_t index = 1; index < parts.size(); ++index) {
    values.push_back(parts[index].starts_with("null") ? NAN : std::stod(parts[index]));
  }
  return values;
}

absl::StatusOr<JobFile> LaidOut(const TestJob& job, int ranks, const RunSettings& settings) {
  TROUPE_ASSIGN_OR_RETURN(JobFile written, ParseJob(job.text, "job.txtpb"));
  Strategy strategy;
  if (settings.recompute) strategy.recompute = true;
  strategy.chunks = settings.chunks;
  if (!settings.schedule.empty()) {
    TROUPE_ASSIGN_OR_RETURN(strategy.schedule, ParseSchedule(settings.schedule));
  }
  if (!settings.layout.empty()) {
    TROUPE_ASSIGN_OR_RETURN(strategy.mesh, ParseMesh(settings.layout, ranks));
  }
  return WithStrategy(std::move(written), strategy, HardwareOf(DeviceKind::kCpu));
}

absl::StatusOr<RunResult> RunJob(const TestJob& job, int ranks, const RunSettings& settings) {
  const ScratchFolder folder;
  job.WriteTo(folder.path());
  TROUPE_ASSIGN_OR_RETURN(const JobFile file, LaidOut(job, ranks, settings));
  proto::RunOptions options;
  options.set_data_dir(folder.path());
  options.set_load(folder / "start.safetensors");
  options.set_save(folder / "end.safetensors");
  options.set_metrics(folder / "metrics.jsonl");
  if (!file.job.output().empty()) options.set_outputs(folder / "outputs.safetensors");
  if (settings.trace) options.set_trace(folder / "trace.json");
  if (settings.steps) options.set_steps(*settings.steps);
  options.set_threads(1);
  options.set_communication_thread(settings.communication_thread);
  options.set_one_op_per_actor(settings.one_op_per_actor);
  SharedDataset dataset;
  Process process{.dataset = &dataset};
  if (settings.before_firing) {
    process.before_firing = [&](int rank, const proto::Actor& actor) {
      settings.before_firing(rank, actor.name());
    };
  }
  if (settings.adjust) settings.adjust(options, process);
  TROUPE_RETURN_IF_ERROR(
      RunOnThreads(ranks, [&](Transport& host) { return RunRank(file, options, process, host); }));

  RunResult result{.weights = ReadTensors(options.save()), .metrics = ReadText(options.metrics())};
  if (!options.outputs().empty()) result.outputs = ReadTensors(options.outputs());
  if (settings.trace) result.trace = ReadText(options.trace());
  result.losses = Column(result.metrics, "loss");
  result.gradient_norms = Column(result.metrics, "grad_norm");
  return result;
}

std::string Difference(const TestTensor& got, const TestTensor& wanted, double tolerance) {
  if (got.shape != wanted.shape) {
    return absl::StrCat("shape ", ToString(got.shape), ", not ", ToString(wanted.shape));
  }
  double scale = 1;
  for (const double value : wanted.values) {
    if (std::isfinite(value)) scale = std::max(scale, std::abs(value));
  }
  for (size_t index = 0; index < wanted.values.size(); ++index) {
    const double value = got.values[index];
    if (value == wanted.values[index] ||
        std::abs(value - wanted.values[index]) <= tolerance * scale)
      continue;
    return absl::StrCat("element ", index, " is ", value, ", not ", wanted.values[index]);
  }
  return "";
}

std::string Difference(const RunResult& got, const RunResult& wanted, double tolerance) {
  const auto all = [](const RunResult& result) {
    TestTensors tensors = result.weights;
    for (const auto& [name, tensor] : result.outputs) tensors["output " + name] = tensor;
    tensors["the losses"] = {{std::ssize(result.losses)}, result.losses};
    tensors["the gradient norms"] = {{std::ssize(result.gradient_norms)}, result.gradient_norms};
    const std::vector<double> held_out = Column(result.metrics, "evaluation_loss");
    tensors["the held-out losses"] = {{std::ssize(held_out)}, held_out};
    return tensors;
  };
  return Difference(all(got), all(wanted), tolerance);
}

}  // namespace troupe
