// A timeline as a file, in Chrome's trace event format.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "base/status.h"
#include "inspect/timeline.h"

namespace troupe::inspect {

// A file is the header, then the events with the separator between them, then the footer.
inline constexpr std::string_view kTraceHeader = "{\"traceEvents\": [\n";
inline constexpr std::string_view kTraceSeparator = ",\n";
inline constexpr std::string_view kTraceFooter = "\n]}\n";

std::string FormatEvents(const RankTimeline& rank);

// The file in which a rank of a failed run leaves its last firings.
std::string LastFiringsName(int rank);

// Reads a trace, or the latest run's last firings in a folder. Refuses what Troupe did not write,
// or did not write to the end.
absl::StatusOr<Timeline> ReadTrace(const std::filesystem::path& path);

}  // namespace troupe::inspect
