// Linking this replaces the program's operator new with one that counts.
#pragma once

#include <cstdint>

namespace troupe {

// The calls of operator new so far, on all threads.
int64_t AllocationCount();

}  // namespace troupe
