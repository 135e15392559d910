#include "launcher/command.h"

#include <gflags/gflags.h>

#include <algorithm>
#include <filesystem>
#include <iostream>
#include <optional>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/nearest.h"
#include "base/utf8.h"

namespace troupe {
namespace {

bool IsSwitch(const Command& command, const std::string& name) {
  return std::ranges::count(command.flags, name) > 0 &&
         gflags::GetCommandLineFlagInfoOrDie(name.c_str()).type == "bool";
}

// Takes the flag's value from `rest` if it has none of its own.
absl::Status SetFlag(const Command& command, std::string_view argument,
                     std::span<const std::string>& rest) {
  absl::ConsumePrefix(&argument, "-");
  absl::ConsumePrefix(&argument, "-");
  const size_t equals = argument.find('=');
  std::string name(argument.substr(0, equals));
  std::ranges::replace(name, '-', '_');
  std::optional<std::string> value;
  if (equals != std::string_view::npos) {
    value = argument.substr(equals + 1);
  } else if (IsSwitch(command, name)) {
    value = "true";
  } else if (name.starts_with("no") && IsSwitch(command, name.substr(2))) {
    name.erase(0, 2);
    value = "false";
  }
  if (std::ranges::count(command.flags, name) == 0) {
    return Refusal("'troupe ", command.name, "' has no flag --", name,
                   SuggestNearest(name, command.flags));
  }
  if (!value && !rest.empty() && !rest[0].starts_with("--")) {
    value = rest[0];
    rest = rest.subspan(1);
  }
  if (!value) return Refusal("--", name, " needs a value");
  if (gflags::SetCommandLineOption(name.c_str(), value->c_str()).empty()) {
    return Refusal("--", name, " takes ", IsSwitch(command, name) ? "true or false" : "a number",
                   ", not '", *value, "'");
  }
  return absl::OkStatus();
}

// glog defines two of the flags, and describes them in its own terms.
std::string DescriptionOf(const std::string& flag) {
  if (flag == "log_dir") return "keep a log file for each process in this folder";
  if (flag == "v") return "1 adds each actor and each step to that log";
  return gflags::GetCommandLineFlagInfoOrDie(flag.c_str()).description;
}

// A job's folder stands for its job.json, and gives --load its default.
void OpenJobFolder(const Command& command, std::string& job) {
  const std::filesystem::path folder = job;
  std::error_code absent;
  if (!std::filesystem::exists(folder / "job.json", absent)) return;
  job = folder / "job.json";
  if (std::ranges::count(command.flags, "load") == 0 || IsGiven("load")) return;
  // The index is for weights that stayed in the model's own files.
  for (const char* name : {"weights.safetensors", "weights.safetensors.index.json"}) {
    if (!std::filesystem::exists(folder / name, absent)) continue;
    gflags::SetCommandLineOption("load", (folder / name).c_str());
    return;
  }
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ParseArguments(const Command& command,
                                                        std::span<const std::string> arguments) {
  std::vector<std::string> operands;
  while (!arguments.empty()) {
    const std::string& argument = arguments[0];
    arguments = arguments.subspan(1);
    if (argument.starts_with('-')) {
      TROUPE_RETURN_IF_ERROR(SetFlag(command, argument, arguments));
    } else {
      operands.push_back(argument);
    }
  }
  if (command.operands == "JOB" && operands.size() == 1) OpenJobFolder(command, operands[0]);
  const int64_t most = command.operands.empty() ? 0 : 1 + std::ranges::count(command.operands, ' ');
  const int64_t least = most - std::ranges::count(command.operands, '[');
  if (std::ssize(operands) >= least && std::ssize(operands) <= most) return operands;
  return Refusal("'troupe ", command.name, "' takes ", most == 0 ? "only flags" : command.operands,
                 ", but got ", operands.empty() ? "nothing" : absl::StrJoin(operands, " and "),
                 "; see --help");
}

bool IsGiven(const char* flag) { return !gflags::GetCommandLineFlagInfoOrDie(flag).is_default; }

std::string HelpOf(const Command& command) {
  std::string text =
      absl::StrCat("Usage: troupe ", command.name, command.operands.empty() ? "" : " ",
                   command.operands, " [FLAG...]\n\n", command.summary, "\n\n");
  for (const std::string& name : command.flags) {
    absl::StrAppendFormat(&text, "  --%-22s%s\n", name, DescriptionOf(name));
  }
  return text;
}

int ExitStatusOf(const absl::Status& status) {
  if (status.ok()) return 0;
  return absl::IsInvalidArgument(status) ? 2 : 1;
}

void PrintError(const absl::Status& status) {
  if (!status.ok())
    std::cerr << absl::StrCat("troupe: ", PrintableLines(status.message()), "\n") << std::flush;
}

}  // namespace troupe
