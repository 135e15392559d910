// Characters and image classes get their numbers from the data. Weights mean nothing under other
// numbers, so the numbers are stored with them, in the metadata of safetensors and checkpoints.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "runtime/data/safetensors.h"

namespace troupe {

struct Numbering {
  std::vector<std::string> characters;                      // The UTF-8 text of each id.
  std::map<std::string, std::vector<std::string>> classes;  // Each input's, by number.

  // Gives no numbers for metadata that has none.
  static absl::StatusOr<Numbering> From(const Metadata& metadata);
  Metadata ToMetadata() const;

  // Null if there are none. Where only one input has classes, its name does not matter.
  const std::vector<std::string>* ClassesOf(const std::string& input) const;
};

// `stored`, followed by those of `found` that it lacks.
std::vector<std::string> Extended(std::vector<std::string> stored,
                                  const std::vector<std::string>& found);

}  // namespace troupe
