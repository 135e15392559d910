#include "job/format/job_file.h"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <system_error>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "google/protobuf/io/tokenizer.h"
#include "google/protobuf/json/json.h"
#include "google/protobuf/text_format.h"
#include "google/protobuf/unknown_field_set.h"
#include "job/format/job_outline.h"

namespace troupe {
namespace {

namespace protobuf = google::protobuf;

absl::Status TooLarge(std::string_view name) {
  return Refusal(name, ": a job file may have at most ", kLargestJobFile >> 20U, " MiB");
}

// These two return an error as ":LINE:COLUMN: reason", or nothing.
std::string ParseTextProtobuf(std::string_view text, proto::Job& job) {
  struct FirstError final : protobuf::io::ErrorCollector {
    void RecordError(int line, int column, absl::string_view message) override {
      if (text.empty()) text = absl::StrCat(":", line + 1, ":", column + 1, ": ", message);
    }
    std::string text;
  } error;
  protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  parser.SetRecursionLimit(kDeepestJobNesting);
  if (!parser.ParseFromString(text, &job) && error.text.empty()) return ": is not a text protobuf";
  return error.text;
}

std::string ParseJson(std::string_view text, proto::Job& job) {
  const absl::Status status = protobuf::json::JsonStringToMessage(text, &job);
  if (status.ok()) return "";
  // With stray spaces, it reads: invalid JSON in PATH, near 3:14 (offset 52): REASON
  std::string message(status.message());
  absl::RemoveExtraAsciiWhitespace(&message);
  constexpr std::string_view kNear = " near ";
  const size_t near = message.find(kNear);
  const size_t offset = message.find(" (offset", near);
  const size_t reason = message.find(": ", offset);
  if (reason == std::string::npos) return ": " + message;
  const size_t place = near + kNear.size();
  return absl::StrCat(":", message.substr(place, offset - place), message.substr(reason));
}

absl::Status ParseText(std::string_view text, JobFile& file) {
  TROUPE_ASSIGN_OR_RETURN(TextOutline outline, OutlineText(text, file.name));
  const std::string error =
      (outline.is_json ? ParseJson : ParseTextProtobuf)(outline.text, file.job);
  if (!error.empty()) {
    const char* quote = outline.is_json ? "'" : "\"";
    const bool explained =
        !outline.unknown.ok() &&
        absl::StrContains(error, absl::StrCat(quote, outline.unknown_name, quote));
    return explained ? outline.unknown : Refusal(file.name, error.substr(0, kLongestJobString));
  }
  const auto lines = [&](const std::string& list, size_t entries) {
    return outline.lines[list].size() == entries ? outline.lines[list] : std::vector<int>();
  };
  file.placement_lines = lines("placement", file.job.placement_size());
  file.input_lines = lines("input", file.job.input_size());
  file.variable_lines = lines("variable", file.job.variable_size());
  file.op_lines = lines("op", file.job.op_size());
  return absl::OkStatus();
}

// `control` is the position of the first byte that no text has.
absl::Status ParseBinary(std::string_view bytes, size_t control, JobFile& file) {
  TROUPE_ASSIGN_OR_RETURN(const bool whole, OutlineBinary(bytes, file.name));
  if (whole && file.job.ParseFromString(bytes)) return absl::OkStatus();
  if (control < 2 && bytes[control] == 0 && bytes.size() > control + 2 && bytes[control + 2] == 0) {
    return Refusal(file.name, ": looks like UTF-16 text; save it as UTF-8");
  }
  return Refusal(file.name, ": not a job: it is neither a whole binary protobuf nor text (line ",
                 std::ranges::count(bytes.substr(0, control), '\n') + 1, " has the control byte ",
                 int{bytes[control]}, ")");
}

absl::Status CheckContents(const protobuf::Message& message);

// `index` is -1 for a field that does not repeat.
absl::Status CheckValue(const protobuf::Message& message, const protobuf::FieldDescriptor* field,
                        int index) {
  const protobuf::Reflection& reflection = *message.GetReflection();
  if (field->message_type() != nullptr) {
    return CheckContents(index < 0 ? reflection.GetMessage(message, field)
                                   : reflection.GetRepeatedMessage(message, field, index));
  }
  if (field->type() == protobuf::FieldDescriptor::TYPE_STRING) {
    return CheckJobString(index < 0 ? reflection.GetString(message, field)
                                    : reflection.GetRepeatedString(message, field, index));
  }
  if (field->enum_type() == nullptr) return absl::OkStatus();
  const int number = index < 0 ? reflection.GetEnumValue(message, field)
                               : reflection.GetRepeatedEnumValue(message, field, index);
  if (field->enum_type()->FindValueByNumber(number) != nullptr) return absl::OkStatus();
  return Refusal(number, " is not a value of ", field->name());
}

// Protobuf keeps fields and enumeration values that it does not know. Ignoring them would run
// another job than the one that was meant.
absl::Status CheckContents(const protobuf::Message& message) {
  const protobuf::Reflection& reflection = *message.GetReflection();
  if (const auto& unknown = reflection.GetUnknownFields(message); !unknown.empty()) {
    return Refusal(message.GetDescriptor()->name(), " has no field number ",
                   unknown.field(0).number(), "; the job may need a newer Troupe");
  }
  std::vector<const protobuf::FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const protobuf::FieldDescriptor* field : fields) {
    if (!field->is_repeated()) {
      TROUPE_RETURN_IF_ERROR(Annotate(CheckValue(message, field, -1), field->name()));
      continue;
    }
    for (int index = 0; index < reflection.FieldSize(message, field); ++index) {
      const absl::Status status = CheckValue(message, field, index);
      if (!status.ok()) return Annotate(status, absl::StrCat(field->name(), "[", index, "]"));
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::string JobFile::Where(const std::vector<int>& lines, int index) const {
  return index < lines.size() ? absl::StrCat(name, ":", lines[index]) : name;
}

absl::StatusOr<JobFile> ParseJob(std::string_view contents, std::string name,
                                 std::string_view field) {
  JobFile file{.name = std::move(name)};
  if (contents.size() > kLargestJobFile) return TooLarge(file.name);
  if (contents.starts_with("\xFF\xFE") || contents.starts_with("\xFE\xFF")) {
    return Refusal(file.name, ": the text is UTF-16; save it as UTF-8");
  }
  absl::ConsumePrefix(&contents, "\xEF\xBB\xBF");
  const std::string wrapped = field.empty() ? "" : absl::StrCat(field, " { ", contents, "\n}");
  if (!field.empty()) contents = wrapped;
  // Binary protobuf always has control bytes, because most of its tags and lengths are.
  const auto control = std::ranges::find_if(
      contents, [](char byte) { return absl::ascii_iscntrl(byte) && !absl::ascii_isspace(byte); });
  TROUPE_RETURN_IF_ERROR(control == contents.end()
                             ? ParseText(contents, file)
                             : ParseBinary(contents, control - contents.begin(), file));
  // The outline has refused a version in plain decimal already, ahead of the fields that it adds.
  TROUPE_RETURN_IF_ERROR(Annotate(CheckJobVersion(file.job.format_version()), file.name));
  TROUPE_RETURN_IF_ERROR(Annotate(CheckContents(file.job), file.name));
  return file;
}

absl::StatusOr<JobFile> ReadJob(const std::filesystem::path& path, std::string_view field) {
  std::error_code no_size;
  if (const uintmax_t size = std::filesystem::file_size(path, no_size);
      !no_size && size > kLargestJobFile) {
    return TooLarge(path.native());
  }
  std::ifstream stream(path, std::ios::binary);
  std::string contents;
  std::string block(size_t{1} << 16U, '\0');
  while (stream && contents.size() <= kLargestJobFile) {
    stream.read(block.data(), std::ssize(block));
    contents.append(block, 0, stream.gcount());
  }
  if (!stream && !stream.eof()) {
    return Refusal("cannot read the ", field.empty() ? "job" : field, " ", path.string(), ": ",
                   std::generic_category().message(errno));
  }
  return ParseJob(contents, path.string(), field);
}

}  // namespace troupe
