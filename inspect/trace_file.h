// A timeline as a file, in Chrome's trace event format.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "base/status.h"
#include "inspect/timeline.h"

namespace troupe::inspect {

// A file is the opening, then the ranks' events with the separator between, then the closing.
inline constexpr std::string_view kTraceOpening = "{\"traceEvents\": [\n";
inline constexpr std::string_view kTraceSeparator = ",\n";
inline constexpr std::string_view kTraceClosing = "\n]}\n";

std::string FormatEvents(const RankTimeline& rank);

// The file in which a rank of a failed run leaves its last firings.
std::string LastFiringsName(int rank);

// Reads a trace, or the latest run's last firings in a folder. Refuses what Troupe did not write,
// or did not write to the end.
absl::StatusOr<Timeline> ReadTrace(const std::filesystem::path& path);

}  // namespace troupe::inspect
