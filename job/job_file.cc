#include "job/job_file.h"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <system_error>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/nearest.h"
#include "google/protobuf/io/tokenizer.h"
#include "google/protobuf/json/json.h"
#include "google/protobuf/text_format.h"
#include "google/protobuf/unknown_field_set.h"

namespace troupe {
namespace {

namespace protobuf = google::protobuf;

constexpr uint32_t kFormatVersion = 1;
constexpr size_t kLargestFile = size_t{256} << 20U;
constexpr int kDeepestNesting = 64;

// Protobuf words it: Message type "troupe.proto.Op" has no field named "rleu".
std::string WithSuggestion(std::string_view message) {
  const std::vector<std::string_view> parts = absl::StrSplit(message, '"');
  if (parts.size() != 5 || parts[2] != " has no field named ") return std::string(message);
  const protobuf::Descriptor* type =
      protobuf::DescriptorPool::generated_pool()->FindMessageTypeByName(parts[1]);
  if (type == nullptr) return std::string(message);
  std::vector<std::string> fields;
  fields.reserve(type->field_count());
  for (int index = 0; index < type->field_count(); ++index) {
    fields.emplace_back(type->field(index)->name());
  }
  return absl::StrCat(type->name(), " has no ",
                      type == proto::Op::descriptor() ? "kind or field '" : "field '", parts[3],
                      "'", SuggestNearest(parts[3], fields));
}

class FirstError final : public protobuf::io::ErrorCollector {
 public:
  void RecordError(int line, int column, absl::string_view message) override {
    if (text.empty()) text = absl::StrCat(line + 1, ":", column + 1, ": ", WithSuggestion(message));
  }

  std::string text;
};

absl::Status CheckVersion(const JobFile& file) {
  if (file.job.format_version() <= kFormatVersion) return absl::OkStatus();
  return Refusal(file.name, ": format_version is ", file.job.format_version(),
                 ", but this release reads up to ", kFormatVersion, "; use a newer Troupe");
}

absl::Status ParseText(std::string_view text, JobFile& file) {
  protobuf::TextFormat::Parser parser;
  protobuf::TextFormat::ParseInfoTree places;
  FirstError error;
  parser.RecordErrorsTo(&error);
  parser.SetRecursionLimit(kDeepestNesting);
  parser.WriteLocationsTo(&places);
  if (!parser.ParseFromString(text, &file.job)) {
    // A newer format has fields that this one lacks, and that is the better thing to report.
    parser.AllowUnknownField(true);
    if (parser.ParseFromString(text, &file.job)) TROUPE_RETURN_IF_ERROR(CheckVersion(file));
    return Refusal(file.name, ":", error.text);
  }
  const auto lines = [&](std::string_view name) {
    const protobuf::FieldDescriptor* field = proto::Job::descriptor()->FindFieldByName(name);
    std::vector<int> found(proto::Job::GetReflection()->FieldSize(file.job, field));
    for (int index = 0; index < found.size(); ++index) {
      found[index] = places.GetLocation(field, index).line + 1;
    }
    // A list written as `op: [{...}, {...}]` has one place for all its entries.
    if (std::ranges::count(found, 0) > 0) found.clear();
    return found;
  };
  file.placement_lines = lines("placement");
  file.input_lines = lines("input");
  file.variable_lines = lines("variable");
  file.op_lines = lines("op");
  return absl::OkStatus();
}

// Protobuf keeps fields and enumeration values that it does not know. Ignoring them would run
// another job than the one that was meant.
absl::Status CheckKnown(const protobuf::Message& message) {
  const protobuf::Reflection& reflection = *message.GetReflection();
  if (const auto& unknown = reflection.GetUnknownFields(message); !unknown.empty()) {
    return Refusal(message.GetDescriptor()->name(), " has no field number ",
                   unknown.field(0).number());
  }
  std::vector<const protobuf::FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const protobuf::FieldDescriptor* field : fields) {
    if (field->enum_type() != nullptr) {
      const int number = reflection.GetEnumValue(message, field);
      if (field->enum_type()->FindValueByNumber(number) != nullptr) continue;
      return Refusal(number, " is not a value of ", field->name());
    }
    if (field->message_type() == nullptr) continue;
    if (!field->is_repeated()) {
      TROUPE_RETURN_IF_ERROR(CheckKnown(reflection.GetMessage(message, field)));
      continue;
    }
    for (int index = 0; index < reflection.FieldSize(message, field); ++index) {
      TROUPE_RETURN_IF_ERROR(CheckKnown(reflection.GetRepeatedMessage(message, field, index)));
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::string JobFile::Where(const std::vector<int>& lines, int index) const {
  return index < lines.size() ? absl::StrCat(name, ":", lines[index]) : name;
}

absl::StatusOr<JobFile> ParseJob(std::string_view contents, std::string name) {
  JobFile file{.name = std::move(name)};
  if (contents.starts_with("\xFF\xFE") || contents.starts_with("\xFE\xFF")) {
    return Refusal(file.name, ": the text is UTF-16; save it as UTF-8");
  }
  absl::ConsumePrefix(&contents, "\xEF\xBB\xBF");
  // Binary protobuf always has control bytes, because most of its tags and lengths are.
  const bool binary = std::ranges::any_of(
      contents, [](char byte) { return absl::ascii_iscntrl(byte) && !absl::ascii_isspace(byte); });
  if (binary) {
    if (!file.job.ParseFromString(contents)) {
      return Refusal(file.name, ": not a job: it is neither text nor a whole binary protobuf");
    }
  } else if (absl::StripLeadingAsciiWhitespace(contents).starts_with('{')) {
    const absl::Status status = protobuf::json::JsonStringToMessage(contents, &file.job);
    if (!status.ok()) return Refusal(file.name, ": ", status.message());
  } else {
    TROUPE_RETURN_IF_ERROR(ParseText(contents, file));
  }
  TROUPE_RETURN_IF_ERROR(CheckVersion(file));
  TROUPE_RETURN_IF_ERROR(Annotate(CheckKnown(file.job), file.name));
  return file;
}

absl::StatusOr<JobFile> ReadJob(const std::filesystem::path& path) {
  std::ifstream stream(path, std::ios::binary);
  std::string contents;
  std::string block(size_t{1} << 16U, '\0');
  while (stream && contents.size() <= kLargestFile) {
    stream.read(block.data(), std::ssize(block));
    contents.append(block, 0, stream.gcount());
  }
  if (contents.size() > kLargestFile) {
    return Refusal(path.string(), ": a job file may have at most ", kLargestFile >> 20U, " MiB");
  }
  if (!stream.eof()) {
    return Refusal("cannot read the job ", path.string(), ": ",
                   std::generic_category().message(errno));
  }
  return ParseJob(contents, path.string());
}

}  // namespace troupe
