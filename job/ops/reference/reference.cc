#include "job/ops/reference/reference.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/descriptor.pb.h>

#include <algorithm>
#include <fstream>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "job/kinds/scalar_functions.h"
#include "job/ops/job_op.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

namespace protobuf = google::protobuf;
using Field = protobuf::FieldDescriptor;

constexpr std::string_view kIntroduction = R"(
An op reads tensors by name and defines a new one:

    op { input: "x" input: "weight" output: "y" matmul { transpose_b: true } }

- Unless it says otherwise here, an op computes what PyTorch's op of the same name does.
- Floats are F32; numbers are F32, I32 or I64. Inputs are never converted; use `cast`.
- Broadcasting follows NumPy, and a negative axis counts from the end. A tensor has up to 8 axes.
- Every op takes its inputs in any layout, and gradients flow from an F32 result to all F32 inputs.
- An id, label, index or start that is out of range fails the step, and the message names the op.
- Inputs in brackets are optional. An attribute is 0, false or empty unless it names a default.

Beside its kind, every op has these fields:

)";

protobuf::SourceLocation LocationOf(const auto& descriptor) {
  protobuf::SourceLocation location;
  descriptor.GetSourceLocation(&location);
  return location;
}

std::string OneLine(std::string_view text) {
  return absl::StrJoin(absl::StrSplit(text, absl::ByAnyChar(" \n"), absl::SkipEmpty()), " ");
}

std::string CommentOf(const Field& field) {
  const protobuf::SourceLocation location = LocationOf(field);
  return OneLine(location.leading_comments + location.trailing_comments);
}

std::string TypeOf(const Field& field) {
  const std::string type(field.message_type() != nullptr ? field.message_type()->name()
                         : field.enum_type() != nullptr  ? field.enum_type()->name()
                                                         : field.type_name());
  return field.is_repeated() ? "list of " + type : type;
}

std::string FieldTable(const protobuf::Descriptor& message) {
  std::string table = "| field | type | meaning |\n|---|---|---|\n";
  for (int index = 0; index < message.field_count(); ++index) {
    const Field& field = *message.field(index);
    if (field.real_containing_oneof() != nullptr) continue;
    absl::StrAppend(&table, "| `", field.name(), "` | ", TypeOf(field), " | ", CommentOf(field),
                    " |\n");
  }
  return table;
}

std::string AttributesOf(const protobuf::Descriptor& message) {
  std::vector<std::string> lines;
  for (int index = 0; index < message.field_count(); ++index) {
    const Field& field = *message.field(index);
    lines.push_back(absl::StrCat("`", field.name(), "` (", TypeOf(field), "): ", CommentOf(field)));
  }
  return absl::StrJoin(lines, "<br>");
}

// `names` is as in "x, weight, [bias]" or "x...".
absl::StatusOr<std::string> InputsOf(const JobOp& op, std::string_view names) {
  if (names.ends_with("...")) {
    if (!op.build) return std::string(names);
    return absl::StrCat(names, " (", op.least_inputs, " to ", op.most_inputs, ")");
  }
  const int64_t most = names.empty() ? 0 : 1 + std::ranges::count(names, ',');
  if (most != op.most_inputs || most - std::ranges::count(names, '[') != op.least_inputs) {
    return Refusal("its comment names (", names, "), but it takes ", op.least_inputs, " to ",
                   op.most_inputs, " inputs");
  }
  return std::string(names);
}

// What the table of scalar functions says of an op, if it is one.
std::string DTypesOf(const Field& kind) {
  using enum ScalarFunction::DTypes;
  const ScalarFunction* function = FindScalarFunction(KindNamed(kind.name()).kind());
  if (function == nullptr || function->is_special) return "";
  const bool floats = function->dtypes == kFloats;
  const bool numbers = function->dtypes == kNumbers || function->dtypes == kOrder;
  std::string text = floats ? " For floats" : numbers ? " For numbers" : " For tensors";
  if (function->arity > 1) {
    absl::StrAppend(&text, floats || function->selects() ? "" : " of one dtype", " that broadcast");
  }
  return absl::StrCat(text, function->selects() ? "; the choices have one dtype." : ".",
                      function->gives_f32 ? " Mixed precision keeps the result in F32." : "");
}

absl::StatusOr<std::string> RowOf(const Field& kind) {
  const JobOp* op = FindJobOp(static_cast<proto::Op::KindCase>(kind.number()));
  if (op == nullptr) return Refusal("has no definition in job/ops/");
  const std::string comment = CommentOf(kind);
  const size_t end = comment.find(") ");
  if (!comment.starts_with('(') || end == std::string::npos) {
    return Refusal("needs a comment as in \"(a, b) Their sum.\"");
  }
  TROUPE_ASSIGN_OR_RETURN(const std::string inputs, InputsOf(*op, comment.substr(1, end - 1)));

  return absl::StrCat("| `", kind.name(), "` | ", inputs, " | ", comment.substr(end + 2),
                      DTypesOf(kind), op->is_view ? " Shares x's memory if the layout allows." : "",
                      " | ", AttributesOf(*kind.message_type()), " |\n");
}

absl::StatusOr<std::string> PageOf(const protobuf::FileDescriptor& schema) {
  const protobuf::Descriptor& op = *schema.FindMessageTypeByName("Op");
  std::string page = absl::StrCat("# Ops\n\n<!-- Made from job/ops.proto and job/ops/ by: ",
                                  kRegenerateOpReference, " -->\n", kIntroduction, FieldTable(op));
  const protobuf::OneofDescriptor& kinds = *op.FindOneofByName("kind");
  for (int index = 0; index < kinds.field_count(); ++index) {
    const Field& kind = *kinds.field(index);
    // protoc gives the first heading to the brace before it.
    const std::string heading =
        index == 0 ? LocationOf(kinds).trailing_comments
                   : absl::StrJoin(LocationOf(kind).leading_detached_comments, " ");
    if (!heading.empty()) {
      absl::StrAppend(&page, "\n## ", OneLine(heading),
                      "\n\n| op | inputs | result | attributes |\n|---|---|---|---|\n");
    }
    const absl::StatusOr<std::string> row = RowOf(kind);
    if (!row.ok()) return Annotate(row.status(), absl::StrCat("job/ops.proto: ", kind.name()));
    page += *row;
  }
  return absl::StrCat(page, "\nA Block has these fields:\n\n",
                      FieldTable(*schema.FindMessageTypeByName("Block")));
}

}  // namespace

absl::StatusOr<std::string> OpReference() {
  constexpr const char* kSchema = "job/ops/reference/schema.binpb";
  std::ifstream file(kSchema, std::ios::binary);
  protobuf::FileDescriptorSet files;
  protobuf::DescriptorPool pool;
  const bool is_read = files.ParseFromIstream(&file) && files.file_size() == 1;
  const protobuf::FileDescriptor* schema = is_read ? pool.BuildFile(files.file(0)) : nullptr;
  if (schema == nullptr) return Refusal("cannot read ", kSchema, "; run this through Bazel");
  return PageOf(*schema);
}

}  // namespace troupe
