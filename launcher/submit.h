// A pool's clients, and the flags that they share with `troupe serve`.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "base/status.h"
#include "launcher/command.h"

namespace troupe {

// `submit`, `jobs` and `cancel`.
std::vector<Command> ClientCommands();

// The flags of `troupe run` that a submitted job may have.
std::vector<std::string> SubmittedFlags();
std::vector<std::string> SubmittedScriptFlags();

// For `troupe attach` with a pool: queues for its ranks, follows them, and returns the exit status.
int SubmitScript(std::span<const std::string> arguments, const std::string& token);

// --pool or its default, made absolute.
absl::StatusOr<std::filesystem::path> PoolFolder();
inline constexpr const char* kSocketFile = "socket";

// The contents of --token_file, which `needed_by` needs.
absl::StatusOr<std::string> TokenFor(const char* needed_by);

}  // namespace troupe
