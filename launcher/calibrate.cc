// `troupe calibrate`

#include "runtime/calibrate/calibrate.h"

#include <iostream>

#include "launcher/ranks.h"

namespace troupe {
namespace {

int CalibrateMain(const Command& command, std::span<const std::string> arguments) {
  return LaunchWorld(command, arguments, [&](const World& world, auto operands) {
    const Process process{.notices = world.leads() ? &std::cerr : nullptr};
    const auto prepare = [&](Launched& launched) -> absl::StatusOr<RankMain> {
      return [&](Transport& host) {
        return Calibrate(operands[0], launched.options, launched.process, host);
      };
    };
    return Launcher(world).Run(std::nullopt, DefaultLayout::kDataParallel, process, prepare);
  });
}

}  // namespace

Command CalibrateCommand() {
  return {"calibrate", "Measures the kernels and links at hand, and writes a file for --hardware.",
          WithWorldFlags({"ranks", "device", "threads"}), CalibrateMain, "FILE"};
}

}  // namespace troupe
