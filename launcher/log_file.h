// Each process's glog file, which --log_dir asks for. Without one, log lines go nowhere.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "base/status.h"
#include "runtime/drivers/process.h"

namespace troupe {

// Call it first in main. It also makes a crash print its stack, and log it.
void InitializeLogging(const char* program);

// Once the flags are parsed and the process knows its rank. The first lines say where and how it
// was started.
absl::Status OpenLogFile(int rank, int processes, std::string_view command,
                         std::span<const std::string> arguments);

// For Process::log.
void LogForRank(int rank, LogLevel level, const std::string& line);

}  // namespace troupe
