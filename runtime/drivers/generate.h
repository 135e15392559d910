#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/status.h"
#include "comm/transport.h"
#include "job/format/job_file.h"
#include "job/passes/decode.h"
#include "runtime/drivers/run.h"
#include "runtime/options.pb.h"

namespace troupe {

// One rank's part in drawing `count` tokens after `prompt`, which is not empty, from the language
// model that the job trains. Every rank gets them. Of the options, `load` and `threads` count.
//
// When the model's context is full, it starts again from the latest half of it.
absl::StatusOr<std::vector<int64_t>> Generate(const JobFile& file, const proto::RunOptions& options,
                                              const Sampling& sampling,
                                              const std::vector<int64_t>& prompt, int64_t count,
                                              const Process& process, Transport& host);

}  // namespace troupe
