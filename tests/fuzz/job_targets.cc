// `job_file` changes the bytes of jobs in all three notations. `compiler` changes their fields, so
// that most get past the reader, and plans them as `troupe plan` does.

#include <algorithm>
#include <array>
#include <cmath>
#include <set>
#include <string>
#include <vector>

#include "google/protobuf/json/json.h"
#include "google/protobuf/text_format.h"
#include "job/compile.h"
#include "job/passes/import.h"
#include "job/report/forecast.h"
#include "job/search/annotate.h"
#include "tests/fuzz/targets.h"

namespace troupe {
namespace {

namespace protobuf = google::protobuf;
using Field = protobuf::FieldDescriptor;

absl::Status ReadAndImport(std::string_view input) {
  TROUPE_ASSIGN_OR_RETURN(const JobFile file, ParseJob(input, "job"));
  return Import(file, {.ranks = 2}).status();
}

// The job's seed picks the layout.
absl::Status Compile(std::string_view input) {
  constexpr auto kMeshes = std::to_array<Mesh>(
      {{1, 1, 1}, {2, 1, 1}, {3, 1, 1}, {1, 2, 1}, {1, 3, 1}, {2, 2, 1}, {1, 1, 2}, {2, 1, 2}});
  constexpr int64_t kMostMicroBatches = 16;  // More take only more time.
  TROUPE_ASSIGN_OR_RETURN(JobFile file, ParseJob(input, "job"));
  if (file.job.train().micro_batches() > kMostMicroBatches) return Refusal("is slow to plan");
  const Mesh& mesh = kMeshes[file.job.seed() % kMeshes.size()];
  const auto ranks = static_cast<int>(mesh.data * mesh.tensor * mesh.pipeline);
  if (AcceptsMesh(file.job, mesh)) {
    TROUPE_RETURN_IF_ERROR(AnnotateWithMesh(file, mesh, HardwareOf(DeviceKind::kCpu)));
  }
  TROUPE_RETURN_IF_ERROR(MakeForecast(file, ranks, {}).status());
  if (!file.job.has_evaluation()) return absl::OkStatus();
  TROUPE_ASSIGN_OR_RETURN(const Graph training, CompileStep(file, ranks));
  constexpr int64_t kHeldOutRows = 13;
  TROUPE_ASSIGN_OR_RETURN(const Evaluation evaluation,
                          CompileEvaluation(file, training, kHeldOutRows));
  for (const Evaluation::Part& part : evaluation.parts) {
    TROUPE_RETURN_IF_ERROR(Lower(part.graph, file.job, {}).status());
  }
  return absl::OkStatus();
}

class FieldMutator {
 public:
  FieldMutator(proto::Job& job, std::mt19937& random) : random_(random) { Collect(job); }

  // Sets, adds to or clears one field of one message.
  void Run() {
    protobuf::Message& message = *Pick(messages_);
    const protobuf::Reflection& reflection = *message.GetReflection();
    std::vector<const Field*> fields;
    reflection.ListFields(message, &fields);
    if (const protobuf::Descriptor& type = *message.GetDescriptor(); type.field_count() > 0) {
      // An op's own fields come before its many kinds.
      for (const int among : {type.field_count(), std::min(type.field_count(), 5)}) {
        fields.push_back(type.field(static_cast<int>(random_() % among)));
      }
    }
    if (fields.empty()) return;
    const Field* field = Pick(fields);
    const int size = field->is_repeated() ? reflection.FieldSize(message, field) : 0;
    const int index = size > 0 ? static_cast<int>(random_() % size) : 0;
    if (random_() % 8 == 0) {
      size > 0 ? reflection.RemoveLast(&message, field) : reflection.ClearField(&message, field);
      return;
    }
    if (field->message_type() != nullptr) {
      if (!field->is_repeated()) reflection.MutableMessage(&message, field);
      return;
    }
    protobuf::TextFormat::ParseFieldValueFromString(ValueFor(*field), field, &message);
    if (size > 0 && reflection.FieldSize(message, field) > size && random_() % 8 != 0) {
      reflection.SwapElements(&message, field, index, size);
      reflection.RemoveLast(&message, field);
    }
  }

 private:
  template <typename List>
  typename List::value_type Pick(const List& list) {
    return list[random_() % list.size()];
  }

  void Collect(protobuf::Message& message) {
    messages_.push_back(&message);
    const protobuf::Reflection& reflection = *message.GetReflection();
    std::vector<const Field*> fields;
    reflection.ListFields(message, &fields);
    for (const Field* field : fields) {
      const bool names = field->name() == "name" || field->name() == "output";
      if (!field->is_repeated()) {
        if (names) names_.push_back(reflection.GetString(message, field));
        if (field->message_type() != nullptr) Collect(*reflection.MutableMessage(&message, field));
        continue;
      }
      for (int index = 0; index < reflection.FieldSize(message, field); ++index) {
        if (names) names_.push_back(reflection.GetRepeatedString(message, field, index));
        if (field->message_type() == nullptr) continue;
        Collect(*reflection.MutableRepeatedMessage(&message, field, index));
      }
    }
  }

  // As text protobuf. Numbers are mostly small, and otherwise at the edge of some type or limit.
  std::string ValueFor(const Field& field) {
    constexpr std::array kIntegers = {"-1",
                                      "-2",
                                      "16",
                                      "65536",
                                      "16777216",
                                      "2147483647",
                                      "-2147483648",
                                      "4294967296",
                                      "17592186044416",
                                      "70368744177664",
                                      "281474976710656",
                                      "4611686018427387904",
                                      "9223372036854775807",
                                      "-9223372036854775808"};
    constexpr std::array kF32OrBF16 = {"0",      "-0",    "1",      "-1",  "0.5",  "1e-320", "1e14",
                                       "9.3e18", "1e308", "-1e308", "inf", "-inf", "nan"};
    constexpr std::array kLayouts = {"S(0)",      "S(1)",      "S(-1)",  "B",   "P",
                                     "S(0),S(0)", "S(1),S(0)", "P,S(1)", "B,P", "S(-2147483648)"};
    constexpr std::array kEquations = {"...,...,...", "...a,bc,d", "abcd,ef,g->", "abcc,cc,c",
                                       "a...,a...,a->..."};
    if (field.cpp_type() == Field::CPPTYPE_DOUBLE) return Pick(kF32OrBF16);
    if (field.cpp_type() == Field::CPPTYPE_BOOL) return absl::StrCat(random_() % 2);
    if (field.cpp_type() != Field::CPPTYPE_STRING) {
      if (field.name() == "seed") return absl::StrCat(random_() % 64);
      const bool small = field.cpp_type() != Field::CPPTYPE_INT64 || random_() % 2 == 0;
      return small ? absl::StrCat(random_() % 5) : Pick(kIntegers);
    }
    if (field.name() == "sbp") return absl::StrCat("'", Pick(kLayouts), "'");
    if (field.name() == "equation") return absl::StrCat("'", Pick(kEquations), "'");
    return absl::StrCat("'", Pick(names_), "'");
  }

  std::mt19937& random_;
  std::vector<protobuf::Message*> messages_;
  std::vector<std::string> names_ = {""};
};

std::string MutateFields(std::string_view input, std::mt19937& random) {
  proto::Job job;
  if (!job.ParseFromString(input)) job.Clear();
  do {
    FieldMutator(job, random).Run();
  } while (random() % 3 == 0);
  if (random() % 2 == 0) job.set_seed(random() % 64);
  return job.SerializeAsString();
}

// The part of `whole` that op `last` needs, with the sum of its result as the loss.
proto::Job JobUpTo(const proto::Job& whole, int last) {
  proto::Job job;
  std::set<std::string> needed = {whole.op(last).output(0)};
  for (int index = last; index >= 0; --index) {
    proto::Op op = whole.op(index);
    if (!needed.contains(op.output(0))) continue;
    needed.insert(op.input().begin(), op.input().end());
    for (const proto::Op& inner : op.while_loop().body().op()) {
      needed.insert(inner.input().begin(), inner.input().end());
    }
    op.clear_placement();
    *job.add_op() = std::move(op);
  }
  std::ranges::reverse(*job.mutable_op());
  for (const proto::Variable& variable : whole.variable()) {
    if (!needed.contains(variable.name())) continue;
    *job.add_variable() = variable;
    job.mutable_variable()->rbegin()->clear_placement();
  }
  for (const proto::Input& input : whole.input()) {
    if (!needed.contains(input.name())) continue;
    *job.add_input() = input;
    job.mutable_input()->rbegin()->clear_placement();
  }
  const std::string& result = whole.op(last).output(0);
  protobuf::TextFormat::MergeFromString(
      absl::StrCat("op { output: 'real' input: '", result, "' cast {} } output: '", result, "'",
                   "op { output: 'total' input: 'real' sum {} }"),
      &job);
  *job.mutable_train() = whole.train();
  job.mutable_train()->set_loss("total");
  if (!job.input().empty()) *job.mutable_evaluation() = whole.evaluation();
  return job;
}

}  // namespace

std::vector<FuzzTarget> JobTargets() {
  const proto::Job whole = ReadJob("tests/input/format1/job.binpb").value().job;
  FuzzTarget reader = {"job_file", ReadAndImport};
  FuzzTarget compiler = {"compiler", Compile, {}, MutateFields};
  for (int last = 0; last < whole.op_size(); ++last) {
    const proto::Job job = JobUpTo(whole, last);
    compiler.seeds.push_back(job.SerializeAsString());
    std::string text = job.SerializeAsString();
    if (last % 3 == 0 && protobuf::TextFormat::PrintToString(job, &text)) {
      text = absl::StrCat("\uFEFF# one\r\n/* two */", text);
    } else if (std::string json;
               last % 3 == 1 && protobuf::json::MessageToJsonString(job, &json).ok()) {
      text = json;
    }
    reader.seeds.push_back(text);
  }
  return {reader, compiler};
}

}  // namespace troupe
