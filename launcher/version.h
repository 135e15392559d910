#pragma once

#include <string>

namespace troupe {

// What `troupe --version` prints: the release, and then what it was built with and what it finds.
std::string DescribeVersion();

}  // namespace troupe
