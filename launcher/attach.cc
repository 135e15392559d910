// `troupe attach`

#include "launcher/attach.h"

#include <gflags/gflags.h>

#include <algorithm>
#include <iostream>
#include <optional>
#include <utility>

#include "launcher/run.h"
#include "launcher/signals.h"
#include "launcher/submit.h"
#include "runtime/script/serve_script.h"

DECLARE_string(control_interface);
DEFINE_string(script_network, "", "tells whether the script shares rank 0's loopback interface");

namespace troupe {
namespace {

// Other users can read a process's arguments, but not its input.
std::string ReadToken() {
  std::string token;
  std::getline(std::cin, token);
  return token;
}

int AttachMain(const Command& command, std::span<const std::string> arguments) {
  const auto names_pool = [](std::string_view argument) {
    return argument.starts_with("--pool") || argument.starts_with("--connect");
  };
  if (std::ranges::any_of(arguments, names_pool)) return SubmitScript(arguments, ReadToken());
  // The script may be gone, and its pipes with it, while the ranks still save.
  const StopSignals signals(OnBrokenPipe::kGoOn);
  return LaunchWorld(command, arguments, [&](const World& world, auto /*operands*/) {
    const Process process{.progress = &std::cout,
                          .notices = world.leads() ? &std::cerr : nullptr,
                          .stop = &signals.stop()};
    return Launcher(world).Run(std::nullopt, DefaultLayout::kDataParallel, process,
                               [&](Launched& launched) {
                                 return PrepareScript(launched, world.leads() ? ReadToken() : "");
                               });
  });
}

}  // namespace

std::vector<std::string> ScriptFlags() {
  std::vector<std::string> flags = RunFlags();
  // The script decides these, or they are in its jobs.
  for (const char* own : {"steps", "data_dir", "save", "save_average", "outputs", "metrics",
                          "tensorboard", "renumber", "micro_batches"}) {
    std::erase(flags, own);
  }
  flags.emplace_back("script_network");
  return flags;
}

absl::StatusOr<RankMain> PrepareScript(Launched& launched, std::string token) {
  ReadRunFlags(launched);
  Invitation invitation = {std::move(token), FLAGS_script_network, FLAGS_control_interface};
  return [&launched, invitation = std::move(invitation)](Transport& host) {
    const auto choose = [&](const JobFile& file, Strategy given) {
      std::string notice;
      SearchObserver observer = ObserverOf(launched.process);
      if (host.rank() != 0) observer.progress = nullptr;
      absl::StatusOr<Strategy> strategy =
          StrategyFromFlags(file, launched.ranks, DefaultLayout::kDataParallel, launched.target,
                            std::move(given), observer, notice);
      if (host.rank() == 0) launched.process.Notify(notice);
      return strategy;
    };
    return ServeScript(invitation, choose, launched.options, launched.process, host);
  };
}

Command AttachCommand() {
  return {"attach", "Keeps ranks up for a training script. Python's troupe.Trainer starts it.",
          WithWorldFlags(ScriptFlags()), AttachMain, ""};
}

}  // namespace troupe
