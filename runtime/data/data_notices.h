// What a user should know of data that a job may train on, but perhaps not as they meant it to.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "runtime/data/input_data.h"

namespace troupe {

// For a run that ends after `steps`.
std::vector<std::string> DataNotices(std::span<const InputData> inputs, bool shuffle,
                                     int64_t steps);

}  // namespace troupe
