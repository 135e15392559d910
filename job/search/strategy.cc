#include "job/search/strategy.h"

#include <vector>

#include "absl/strings/str_join.h"
#include "job/search/annotate.h"

namespace troupe {

absl::StatusOr<JobFile> WithStrategy(JobFile file, const Strategy& strategy,
                                     const Hardware& hardware, const proto::Job* like) {
  if (!file.job.has_train() && (strategy.zero || strategy.micro_batches || strategy.recompute)) {
    return Refusal(file.name, ": --zero, --micro_batches and --recompute need a job with `train`");
  }
  if (strategy.zero) file.job.mutable_train()->set_zero(*strategy.zero);
  if (strategy.micro_batches) file.job.mutable_train()->set_micro_batches(*strategy.micro_batches);
  if (strategy.recompute) {
    TROUPE_RETURN_IF_ERROR(AnnotateRecomputation(file, *strategy.recompute, hardware));
  }
  if (strategy.mesh) TROUPE_RETURN_IF_ERROR(AnnotateWithMesh(file, *strategy.mesh, hardware, like));
  return file;
}

std::string ToString(const Strategy& strategy) {
  std::vector<std::string> flags;
  if (strategy.mesh) flags.push_back("--layout=" + ToString(*strategy.mesh));
  if (strategy.zero) flags.push_back(absl::StrCat("--zero=", *strategy.zero));
  if (strategy.micro_batches)
    flags.push_back(absl::StrCat("--micro_batches=", *strategy.micro_batches));
  if (strategy.recompute) flags.emplace_back(*strategy.recompute ? "--recompute" : "--norecompute");
  return flags.empty() ? "the job as written" : absl::StrJoin(flags, " ");
}

}  // namespace troupe
