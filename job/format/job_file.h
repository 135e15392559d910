#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "job/job.pb.h"

namespace troupe {

// A job, and where its parts were written, so that a refusal can point at one.
struct JobFile {
  proto::Job job;
  std::string name;
  // By position in the job's lists. Empty for a job that was not text.
  std::vector<int> placement_lines;
  std::vector<int> input_lines;
  std::vector<int> variable_lines;
  std::vector<int> op_lines;
  std::vector<int> laid_out_ops;  // Those whose `sbp` a layout flag has added.

  // As in "gpt.txtpb:41".
  std::string Where(const std::vector<int>& lines, int index) const;
};

// Reads text, JSON or binary protobuf, told apart by content. `name` is for messages.
// With `field`, the contents are only that field of a job, as text.
absl::StatusOr<JobFile> ParseJob(std::string_view contents, std::string name,
                                 std::string_view field = "");
absl::StatusOr<JobFile> ReadJob(const std::filesystem::path& path, std::string_view field = "");

}  // namespace troupe
