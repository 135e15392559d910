// The hardware that --hardware knows by name.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "job/job.pb.h"
#include "job/kinds/device_kind.h"

namespace troupe {

std::vector<std::string> PresetNames();
// In either case.
std::optional<proto::Hardware> FindPreset(std::string_view name);
proto::Hardware DefaultHardware(DeviceKind device);

}  // namespace troupe
