#include "runtime/observe/event_file.h"

#include <unistd.h>

#include <bit>
#include <cerrno>
#include <chrono>
#include <system_error>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_format.h"
#include "google/protobuf/unknown_field_set.h"

namespace troupe {
namespace {

// A message by its fields' numbers. Those of TensorBoard's event.proto and summary.proto follow.
using Fields = google::protobuf::UnknownFieldSet;
constexpr int kEventWallTime = 1;
constexpr int kEventStep = 2;
constexpr int kEventFileVersion = 3;
constexpr int kEventSummary = 5;
constexpr int kEventSessionLog = 7;
constexpr int kSummaryValue = 1;
constexpr int kValueTag = 1;
constexpr int kValueSimpleValue = 2;
constexpr int kSessionLogStatus = 1;
constexpr int kStatusStart = 1;

std::string Serialized(const Fields& fields) {
  std::string bytes;
  fields.SerializeToString(&bytes);
  return bytes;
}

template <typename Number>
std::string_view BytesOf(const Number& number) {
  static_assert(std::endian::native == std::endian::little);
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

// A TFRecord is a length and then the data, each with its checksum.
void WriteChecked(std::ostream& file, std::string_view bytes) {
  constexpr uint32_t kMask = 0xA282EAD8;
  const uint32_t masked = std::rotr(static_cast<uint32_t>(absl::ComputeCrc32c(bytes)), 15) + kMask;
  file << bytes << BytesOf(masked);
}

double WallSeconds() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

absl::StatusOr<EventFile> EventFile::Create(const std::filesystem::path& folder,
                                            int64_t first_step) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) return Refusal("cannot make the folder ", folder.string(), ": ", error.message());
  EventFile events;
  // TensorBoard reads a folder's files in the order of their names.
  events.path_ = folder / absl::StrFormat("events.out.tfevents.%.6f.%d", WallSeconds(), getpid());
  events.file_.open(events.path_, std::ios::binary);
  if (!events.file_) {
    return Refusal("cannot write ", events.path_.string(), ": ",
                   std::generic_category().message(errno));
  }
  events.Write(0, kEventFileVersion, "brain.Event:2");
  Fields session;
  session.AddVarint(kSessionLogStatus, kStatusStart);
  events.Write(first_step, kEventSessionLog, Serialized(session));
  return events;
}

void EventFile::Add(int64_t step, std::span<const Scalar> scalars) {
  Fields summary;
  for (const Scalar& scalar : scalars) {
    Fields value;
    value.AddLengthDelimited(kValueTag, scalar.tag);
    value.AddFixed32(kValueSimpleValue, std::bit_cast<uint32_t>(static_cast<float>(scalar.value)));
    summary.AddLengthDelimited(kSummaryValue, Serialized(value));
  }
  Write(step, kEventSummary, Serialized(summary));
}

void EventFile::Write(int64_t step, int field, std::string_view content) {
  Fields event;
  event.AddFixed64(kEventWallTime, std::bit_cast<uint64_t>(WallSeconds()));
  event.AddVarint(kEventStep, step);
  event.AddLengthDelimited(field, content);
  const std::string data = Serialized(event);
  WriteChecked(file_, BytesOf(uint64_t{data.size()}));
  WriteChecked(file_, data);
  file_.flush();  // A run that is killed keeps its curves.
}

absl::Status EventFile::Close() {
  file_.close();
  if (file_) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat("could not write all of ", path_.string()));
}

}  // namespace troupe
