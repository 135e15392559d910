// What the subcommands of `troupe` share: their description, their flags and how they end.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace troupe {

struct Command {
  std::string_view name;
  std::string_view summary;
  std::vector<std::string> flags;
  // Gets the arguments after the name, and returns the exit status.
  int (*main)(const Command& command, std::span<const std::string> arguments);
  // What it takes besides flags, as in "TRACE [OTHER]". Brackets mark those that may be left out.
  std::string_view operands = "JOB";
};

Command RunCommand();
Command AttachCommand();
Command PlanCommand();
Command CalibrateCommand();
Command GenerateCommand();
Command ExportCommand();
Command TraceCommand();
std::vector<Command> ServeCommands();

// Sets the command's flags, and returns its operands. gflags' own parser would exit, once for
// each rank, and would accept the flags of other commands.
absl::StatusOr<std::vector<std::string>> ParseArguments(const Command& command,
                                                        std::span<const std::string> arguments);

bool IsGiven(const char* flag);
std::string HelpOf(const Command& command);

// 0 for success, 2 for a refusal and 1 for a failure.
int ExitStatusOf(const absl::Status& status);
void PrintError(const absl::Status& status);

}  // namespace troupe
