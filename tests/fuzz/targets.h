// The entry points of the fuzzers. mutation_test.cc drives them blindly, and libfuzzer_entry.cc by
// coverage.
#pragma once

#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace troupe {

struct FuzzTarget {
  std::string name;
  // Any input must give OK or a refusal. Every other status is a finding, as a crash is.
  absl::Status (*run)(std::string_view input) = nullptr;
  // Inputs that it accepts.
  std::vector<std::string> seeds;
  // For inputs of which changed bytes would seldom get past the syntax. Null: change bytes.
  std::string (*mutate)(std::string_view input, std::mt19937& random) = nullptr;
};

// npy, idx, tokens, safetensors, index, sbp and einsum.
std::vector<FuzzTarget> ParserTargets();
// job_file and compiler. They read their seeds from the repository's root.
std::vector<FuzzTarget> JobTargets();

inline bool IsFinding(const absl::Status& status) {
  return !status.ok() && !absl::IsInvalidArgument(status);
}

}  // namespace troupe
