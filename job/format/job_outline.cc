#include "job/format/job_outline.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "base/nearest.h"
#include "google/protobuf/io/coded_stream.h"
#include "job/job.pb.h"
#include "utf8_validity.h"

namespace troupe {
namespace {

using Field = google::protobuf::FieldDescriptor;
using Type = google::protobuf::Descriptor;

class Limits {
 public:
  // `field` is null if the schema lacks it. The job's own fields have depth 0.
  absl::Status Count(const Field* field, int depth, int64_t values = 1) {
    if (depth > kDeepestJobNesting) {
      return Refusal("a job may nest at most ", kDeepestJobNesting, " messages deep");
    }
    const bool entry = field != nullptr && field->is_repeated() && field->message_type() != nullptr;
    if (entry && ++entries_ > kMostJobEntries) {
      return Refusal("a job may have at most ", kMostJobEntries,
                     " ops, inputs, variables and placements");
    }
    values_ += values;
    if (values_ <= kMostJobValues) return absl::OkStatus();
    return Refusal("a job may hold at most ", kMostJobValues, " values");
  }

 private:
  int entries_ = 0;
  int64_t values_ = 0;
};

bool IsVersion(const Field* field) {
  return field != nullptr && field->containing_type() == proto::Job::descriptor() &&
         field->number() == proto::Job::kFormatVersionFieldNumber;
}

// Follows the braces and keys of either notation. It need not notice bad syntax: Protobuf will.
class TextScanner {
 public:
  TextScanner(std::string_view text, std::string_view name)
      : name_(name), outline_{.text = std::string(text)} {}

  absl::StatusOr<TextOutline> Run() && {
    while (next_ < text().size()) {
      token_ = next_;
      if (const absl::Status status = TakeToken(); !status.ok()) return Annotate(status, Place());
    }
    return std::move(outline_);
  }

 private:
  struct OpenMessage {
    const Type* type = nullptr;    // Null if the schema lacks it.
    const Field* field = nullptr;  // Of the last key.
    int key_line = 0;
    bool wants_key = true;
    bool in_list = false;
  };

  static bool IsInWord(char letter) {
    return absl::ascii_isalnum(letter) || letter == '_' || letter == '.' || letter == '-' ||
           letter == '+';
  }

  std::string_view text() const { return outline_.text; }
  std::string Place() const {
    return absl::StrCat(name_, ":", line_, ":", token_ - line_start_ + 1);
  }
  int depth() const { return static_cast<int>(open_.size()) - 1; }

  // Keeps the line ends, and makes a carriage return that stands alone one of them.
  void BlankUpTo(size_t end) {
    for (; next_ < std::min(end, text().size()); ++next_) {
      char& letter = outline_.text[next_];
      const bool ends_line = letter == '\n' || (letter == '\r' && outline_.text[next_ + 1] != '\n');
      letter = ends_line ? '\n' : ' ';
      if (!ends_line) continue;
      ++line_;
      line_start_ = next_ + 1;
    }
  }

  absl::Status TakeToken() {
    const std::string_view rest = text().substr(next_);
    if (absl::ascii_isspace(rest[0])) {
      BlankUpTo(text().find_first_not_of(" \t\n\v\f\r", next_));
    } else if (rest[0] == '#' || rest.starts_with("//")) {
      BlankUpTo(text().find_first_of("\r\n", next_));
    } else if (rest.starts_with("/*")) {
      const size_t end = text().find("*/", next_ + 2);
      if (end == std::string_view::npos) return Refusal("this comment has no closing */");
      BlankUpTo(end + 2);
    } else if (!absl::ascii_isascii(rest[0])) {
      return TakeWideSpace(rest);
    } else if (ended_) {
      return Refusal("there is more after the JSON object's closing '}'");
    } else if (!std::exchange(started_, true) && rest[0] == '{') {
      outline_.is_json = true;
      ++next_;
    } else if (rest[0] == '"' || rest[0] == '\'') {
      return TakeString(rest);
    } else if (IsInWord(rest[0])) {
      next_ += std::ranges::find_if_not(rest, IsInWord) - rest.begin();
      return Word(rest.substr(0, next_ - token_));
    } else {
      ++next_;
      return Punctuation(rest[0]);
    }
    return absl::OkStatus();
  }

  // Web pages and chat programs put in no-break and zero-width spaces, and joining files leaves
  // byte-order marks.
  absl::Status TakeWideSpace(std::string_view rest) {
    for (const std::string_view space : {"\u00A0", "\u202F", "\u200B", "\uFEFF"}) {
      if (!rest.starts_with(space)) continue;
      BlankUpTo(next_ + space.size());
      return absl::OkStatus();
    }
    return Refusal("a character that is not ASCII can only be in a comment, or between straight ",
                   "quotes (\")");
  }

  absl::Status TakeString(std::string_view rest) {
    size_t end = 1;
    for (bool escaped = false; end < rest.size() && (escaped || rest[end] != rest[0]); ++end) {
      if (rest[end] == '\n' || rest[end] == '\r') break;
      escaped = !escaped && rest[end] == '\\';
    }
    if (end == rest.size() || rest[end] != rest[0]) {
      return Refusal("this string has no closing quote on its line");
    }
    next_ += end + 1;
    const std::string_view contents = rest.substr(1, end - 1);
    if (!utf8_range::IsStructurallyValid(contents)) {
      return Refusal("this string is not UTF-8; save the job as UTF-8");
    }
    // In text protobuf, a string that follows a string continues it.
    return outline_.is_json || !open_.back().wants_key ? Word(contents) : absl::OkStatus();
  }

  absl::Status Word(std::string_view word) {
    OpenMessage& message = open_.back();
    if (word == "-") return absl::OkStatus();
    if (message.wants_key) {
      Key(word);
      return absl::OkStatus();
    }
    message.wants_key = !message.in_list;
    if (uint64_t version = 0; IsVersion(message.field) && absl::SimpleAtoi(word, &version)) {
      TROUPE_RETURN_IF_ERROR(CheckJobVersion(version));
    }
    if (message.field != nullptr && message.field->enum_type() != nullptr) EnumerationValue(word);
    return limits_.Count(nullptr, depth());
  }

  absl::Status Punctuation(char mark) {
    OpenMessage& message = open_.back();
    if (mark == '[' || mark == ']') {
      message.in_list = mark == '[';
      message.wants_key = mark == ']';
    } else if (mark == '{' || mark == '<') {
      const Field* field = message.field;
      if (depth() == 0 && field != nullptr) {
        outline_.lines[std::string(field->name())].push_back(message.in_list ? line_
                                                                             : message.key_line);
      }
      message.wants_key = !message.in_list;
      open_.push_back({field != nullptr ? field->message_type() : nullptr});
      return limits_.Count(field, depth());
    } else if ((mark == '}' || mark == '>') && depth() > 0) {
      open_.pop_back();
    } else if (mark == '}') {
      ended_ = outline_.is_json;
    }
    return absl::OkStatus();
  }

  const Field* FindField(const Type* type, std::string_view key) const {
    if (type == nullptr) return nullptr;
    const Field* field = type->FindFieldByName(key);
    return field == nullptr && outline_.is_json ? type->FindFieldByCamelcaseName(key) : field;
  }

  void Key(std::string_view key) {
    OpenMessage& message = open_.back();
    message.field = FindField(message.type, key);
    message.key_line = line_;
    message.wants_key = false;
    if (message.field != nullptr || message.type == nullptr || !outline_.unknown.ok()) return;
    std::vector<std::string> known;
    for (int index = 0; index < message.type->field_count(); ++index) {
      known.emplace_back(message.type->field(index)->name());
    }
    std::string advice = SuggestNearest(absl::AsciiStrToLower(key), known);
    if (depth() > 0 && FindField(open_[depth() - 1].type, key) != nullptr) {
      absl::StrAppend(&advice, advice.empty() ? "; is" : " Or is", " a '}' missing before it?");
    }
    const bool is_op = message.type == proto::Op::descriptor();
    if (advice.empty() && !is_op && !known.empty())
      advice = "; it has " + absl::StrJoin(known, ", ");
    NoteUnknown(key,
                absl::StrCat(message.type->name(), " has no ", is_op ? "kind or field" : "field"),
                advice);
  }

  void EnumerationValue(std::string_view word) {
    const Field& field = *open_.back().field;
    if (int number = 0; absl::SimpleAtoi(word, &number) || word == "null" ||
                        !outline_.unknown.ok() ||
                        field.enum_type()->FindValueByName(word) != nullptr) {
      return;
    }
    std::vector<std::string> known;
    for (int index = 0; index < field.enum_type()->value_count(); ++index) {
      known.emplace_back(field.enum_type()->value(index)->name());
    }
    const std::string advice = SuggestNearest(absl::AsciiStrToUpper(word), known);
    NoteUnknown(word, absl::StrCat(field.name(), " has no value"),
                advice.empty() ? "; it takes " + absl::StrJoin(known, ", ") : advice);
  }

  void NoteUnknown(std::string_view name, std::string_view lack, std::string_view advice) {
    outline_.unknown_name = name.substr(0, kLongestJobString);
    outline_.unknown = Refusal(Place(), ": ", lack, " '", outline_.unknown_name, "'", advice);
  }

  const std::string_view name_;
  TextOutline outline_;
  Limits limits_;
  std::vector<OpenMessage> open_ = {{proto::Job::descriptor()}};
  bool started_ = false;
  bool ended_ = false;
  size_t token_ = 0;
  size_t next_ = 0;
  size_t line_start_ = 0;
  int line_ = 1;
};

// False if `bytes` are not a whole message.
absl::StatusOr<bool> ScanBinary(std::string_view bytes, const Type& type, int depth,
                                Limits& limits) {
  enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };
  google::protobuf::io::CodedInputStream stream(reinterpret_cast<const uint8_t*>(bytes.data()),
                                                static_cast<int>(bytes.size()));
  while (!stream.ExpectAtEnd()) {
    const uint32_t tag = stream.ReadTag();
    if (tag == 0) return false;
    const Field* field = type.FindFieldByNumber(static_cast<int>(tag >> 3U));
    const uint32_t wire_type = tag & 7U;
    TROUPE_RETURN_IF_ERROR(limits.Count(field, depth));
    if (wire_type == kFixed64 || wire_type == kFixed32) {
      if (!stream.Skip(wire_type == kFixed64 ? 8 : 4)) return false;
      continue;
    }
    uint64_t number = 0;
    if ((wire_type != kVarint && wire_type != kDelimited) || !stream.ReadVarint64(&number)) {
      return false;
    }
    if (wire_type == kVarint) {
      if (IsVersion(field)) TROUPE_RETURN_IF_ERROR(CheckJobVersion(number));
      continue;
    }
    const std::string_view contents = bytes.substr(stream.CurrentPosition(), number);
    if (contents.size() != number || !stream.Skip(static_cast<int>(number))) return false;
    if (field == nullptr) continue;
    if (field->message_type() != nullptr) {
      TROUPE_RETURN_IF_ERROR(limits.Count(nullptr, depth + 1, 0));
      TROUPE_ASSIGN_OR_RETURN(const bool whole,
                              ScanBinary(contents, *field->message_type(), depth + 1, limits));
      if (!whole) return false;
    } else if (field->type() == Field::TYPE_STRING) {
      TROUPE_RETURN_IF_ERROR(Annotate(CheckJobString(contents), field->name()));
    } else if (field->type() != Field::TYPE_BYTES) {
      // Packed numbers, each of which ends in a byte below 128.
      const auto count = std::ranges::count_if(contents, [](uint8_t byte) { return byte < 128; });
      TROUPE_RETURN_IF_ERROR(limits.Count(nullptr, depth, count));
    }
  }
  return true;
}

}  // namespace

absl::StatusOr<TextOutline> OutlineText(std::string_view text, std::string_view name) {
  return TextScanner(text, name).Run();
}

absl::StatusOr<bool> OutlineBinary(std::string_view bytes, std::string_view name) {
  Limits limits;
  const absl::StatusOr<bool> whole = ScanBinary(bytes, *proto::Job::descriptor(), 0, limits);
  return whole.ok() ? whole : Annotate(whole.status(), name);
}

absl::Status CheckJobVersion(uint64_t version) {
  if (version <= kJobFormatVersion) return absl::OkStatus();
  return Refusal("format_version is ", version, ", but this release reads up to ",
                 kJobFormatVersion, "; use a newer Troupe");
}

absl::Status CheckJobString(std::string_view value) {
  if (value.size() > kLongestJobString) {
    return Refusal("a string may have at most ", kLongestJobString, " bytes, not ", value.size());
  }
  return utf8_range::IsStructurallyValid(value) ? absl::OkStatus() : Refusal("is not UTF-8");
}

}  // namespace troupe
