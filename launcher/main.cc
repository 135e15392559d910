#include <algorithm>
#include <csignal>
#include <iostream>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/nearest.h"
#include "launcher/command.h"
#include "launcher/log_file.h"
#include "launcher/version.h"

namespace troupe {
namespace {

bool IsHelp(std::string_view argument) { return argument == "--help" || argument == "-h"; }

int Dispatch(std::span<const std::string> arguments) {
  if (!arguments.empty() && arguments[0] == "--version") {
    std::cout << DescribeVersion();
    return 0;
  }
  std::string usage = "Usage: troupe COMMAND [ARGUMENT...]\n\n";
  std::vector<std::string> names;
  std::vector<Command> commands = {RunCommand(),      PlanCommand(),   CalibrateCommand(),
                                   GenerateCommand(), ExportCommand(), TraceCommand(),
                                   AttachCommand()};
  for (const Command& command : ServeCommands()) commands.push_back(command);
  for (const Command& command : commands) {
    if (!arguments.empty() && arguments[0] == command.name) {
      if (std::ranges::none_of(arguments, IsHelp))
        return command.main(command, arguments.subspan(1));
      std::cout << HelpOf(command);
      return 0;
    }
    absl::StrAppendFormat(&usage, "  %-11s%s\n", command.name, command.summary);
    names.emplace_back(command.name);
  }
  usage +=
      "\n'troupe COMMAND --help' lists a command's flags, and 'troupe --version' the release.\n";
  if (!arguments.empty() && (arguments[0] == "help" || IsHelp(arguments[0]))) {
    std::cout << usage;
    return 0;
  }
  const absl::Status refusal = arguments.empty()
                                   ? Refusal("needs a command")
                                   : Refusal("there is no command '", arguments[0], "'",
                                             SuggestNearest(arguments[0], names));
  PrintError(refusal);
  std::cerr << usage;
  return ExitStatusOf(refusal);
}

}  // namespace
}  // namespace troupe

int main(int argc, char** argv) {
  troupe::InitializeLogging(argv[0]);
  std::signal(SIGTERM, SIG_DFL);  // glog takes it for a crash.
  return troupe::Dispatch(std::vector<std::string>(argv + 1, argv + argc));
}
