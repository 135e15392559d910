// A first pass over a job's bytes, before Protobuf builds anything from them. It enforces the
// limits, since two bytes of a file can take a hundred in memory, and notes the places that
// Protobuf's parsers do not report.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace troupe {

inline constexpr uint32_t kJobFormatVersion = 1;
inline constexpr size_t kLargestJobFile = size_t{256} << 20U;
inline constexpr int kDeepestJobNesting = 64;
inline constexpr int kMostJobEntries = 1'000'000;  // Ops, inputs, variables and placements.
inline constexpr int kMostJobValues = 10'000'000;  // Numbers, strings and messages.
inline constexpr size_t kLongestJobString = 4096;

struct TextOutline {
  // The job with spaces in place of its comments, so that the rest keeps its line and column.
  std::string text;
  bool is_json = false;
  // Where each entry of a list of the job starts, by the list's name.
  std::map<std::string, std::vector<int>> lines;
  // The first field or enumeration value that the schema lacks, and what to say of it. An earlier
  // mistake of syntax may be the real cause, so it is left to the caller to report.
  std::string unknown_name;
  absl::Status unknown;
};

// For text protobuf and JSON. `name` is for messages. Both refuse a job of a newer format.
absl::StatusOr<TextOutline> OutlineText(std::string_view text, std::string_view name);
// False if the bytes are not a whole protobuf.
absl::StatusOr<bool> OutlineBinary(std::string_view bytes, std::string_view name);

absl::Status CheckJobVersion(uint64_t version);
// Refuses the value of a string field that is too long, or is not UTF-8.
absl::Status CheckJobString(std::string_view value);

}  // namespace troupe
