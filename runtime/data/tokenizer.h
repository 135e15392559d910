#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "job/job.pb.h"

namespace troupe {

// Turns text into the ids that a job trains on, and back. Where the job's files hold ids already,
// the text is those numbers.
class Tokenizer {
 public:
  // CHARACTERS have the numbers that are stored with the weights at `load`. Weights that have none
  // need the job's text in `folder`.
  static absl::StatusOr<Tokenizer> Open(const proto::Job& job, const std::filesystem::path& folder,
                                        const std::string& load);

  // 0 where only the model knows.
  int64_t vocabulary() const { return std::ssize(pieces_); }
  // An empty text gives one token to start from: a line end, or else id 0.
  absl::StatusOr<std::vector<int64_t>> Encode(std::string_view text) const;
  std::string Decode(std::span<const int64_t> ids) const;

 private:
  std::vector<std::string> pieces_;  // By id.
};

}  // namespace troupe
