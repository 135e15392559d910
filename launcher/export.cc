// `troupe export`

#include "runtime/checkpoint/export.h"

#include <iostream>

#include "base/notice.h"
#include "launcher/command.h"

namespace troupe {
namespace {

absl::Status Export(const Command& command, std::span<const std::string> arguments) {
  TROUPE_ASSIGN_OR_RETURN(const std::vector<std::string> operands,
                          ParseArguments(command, arguments));
  return ExportCheckpoint(operands[0], operands[1],
                          [](const std::string& notice) { PrintNotice(std::cerr, notice); });
}

int ExportMain(const Command& command, std::span<const std::string> arguments) {
  const absl::Status status = Export(command, arguments);
  PrintError(status);
  return ExitStatusOf(status);
}

}  // namespace

Command ExportCommand() {
  return {"export",
          "Writes the variables of a checkpoint, or of the newest in a folder, as safetensors.",
          {},
          ExportMain,
          "CHECKPOINT FILE"};
}

}  // namespace troupe
