// libFuzzer's entry points, for the target that TROUPE_FUZZ_TARGET names. The macro
// TROUPE_FUZZ_GROUP names the function that lists it, so that a build needs only that one's
// sources.

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <iostream>

#include "tests/fuzz/targets.h"

namespace {

const troupe::FuzzTarget& Target() {
  static const troupe::FuzzTarget kTarget = [] {
    const char* name = std::getenv("TROUPE_FUZZ_TARGET");
    for (const troupe::FuzzTarget& target : troupe::TROUPE_FUZZ_GROUP()) {
      if (name != nullptr && target.name == name) return target;
    }
    std::cerr << "TROUPE_FUZZ_TARGET names no target\n";
    std::exit(2);
  }();
  return kTarget;
}

}  // namespace

extern "C" {

size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t capacity);

// Puts the seeds in the corpus, which is the first argument if that is a folder.
int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  for (size_t seed = 0; *count > 1 && seed < Target().seeds.size(); ++seed) {
    std::ofstream(absl::StrCat((*arguments)[1], "/seed", seed)) << Target().seeds[seed];
  }
  return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t capacity, unsigned seed) {
  if (Target().mutate == nullptr) return LLVMFuzzerMutate(data, size, capacity);
  std::mt19937 random(seed);
  const std::string changed = Target().mutate({reinterpret_cast<char*>(data), size}, random);
  return changed.size() > capacity ? size : changed.copy(reinterpret_cast<char*>(data), capacity);
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const absl::Status status = Target().run({reinterpret_cast<const char*>(data), size});
  if (!troupe::IsFinding(status)) return 0;
  std::cerr << status << '\n';
  std::abort();
}

}  // extern "C"
