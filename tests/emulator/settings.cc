#include "tests/emulator/settings.h"

#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

namespace troupe::emulator {
namespace {

bool Parse(std::string_view text, int64_t& value) { return absl::SimpleAtoi(text, &value); }
bool Parse(std::string_view text, bool& value) { return absl::SimpleAtob(text, &value); }

bool Parse(std::string_view text, Settings::Order& order) {
  using enum Settings::Order;
  order = text == "forward" ? kForward : text == "reverse" ? kReverse : kShuffled;
  return order != kShuffled || text == "shuffled";
}

}  // namespace

absl::StatusOr<Settings> ParseSettings(std::string_view text) {
  Settings settings;
  for (const std::string_view entry : absl::StrSplit(text, ',', absl::SkipEmpty())) {
    const std::pair<std::string_view, std::string_view> sides = absl::StrSplit(entry, '=');
    const auto reads = [&](std::string_view name, auto& field) {
      return sides.first == name && Parse(sides.second, field);
    };
    if (reads("threads", settings.threads) || reads("streams", settings.streams) ||
        reads("seed", settings.seed) || reads("most_blocks", settings.most_blocks) ||
        reads("memory_bytes", settings.memory_bytes) ||
        reads("no_attention", settings.no_attention) ||
        reads("no_epilogues", settings.no_epilogues) ||
        reads("no_tensor_core_convolutions", settings.no_tensor_core_convolutions) ||
        reads("no_unaligned_products", settings.no_unaligned_products) ||
        reads("failing_operation", settings.failing_operation)) {
      continue;
    }
    return Refusal("'", entry, "' is no setting of tests/emulator/settings.h");
  }
  if (settings.most_blocks < 1) return Refusal("most_blocks must be 1 or more");
  return settings;
}

}  // namespace troupe::emulator
