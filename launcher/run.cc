// `troupe run`

#include "launcher/run.h"

#include <gflags/gflags.h>
#include <glog/logging.h>

#include "job/report/forecast.h"
#include "launcher/command.h"
#include "launcher/job_flags.h"
#include "launcher/ranks.h"
#include "launcher/signals.h"
#include "runtime/drivers/overwrites.h"

DECLARE_double(stall_timeout);
DEFINE_int64(steps, 0, "stop after step N, whatever the job says");
DEFINE_string(save, "", "write every variable's final value to this safetensors file");
DEFINE_string(save_average, "", "the same, but with the moving average of each trained variable");
DEFINE_string(outputs, "", "write the job's outputs in the last step to this safetensors file");
DEFINE_string(metrics, "", "write a JSON line for each step and each evaluation to this file");
DEFINE_string(trace, "", "write every rank's actors and collectives to this Chrome trace");
DEFINE_bool(
    communication_thread, false,
    "overlap a CPU rank's collectives with its compute; the default if it has a spare core");
DEFINE_bool(renumber, false,
            "number characters and classes by the data, and not as the weights were trained with");

DEFINE_string(checkpoint_dir, "", "resume from this folder's newest checkpoint, and write to it");
DEFINE_int64(checkpoint_every, 0, "write a checkpoint every N steps, and not only at the end");
DEFINE_int32(checkpoint_keep, 0, "how many checkpoints to keep; the default is 3");
DEFINE_int32(most_skipped_steps, 0,
             "fail after N steps in a row whose gradients are not finite; the default is 10");
DEFINE_string(trace_steps, "", "A:B traces only the steps from A to B");
DEFINE_bool(trace_ops, false, "time each op in the trace");
DEFINE_string(crash_dir, "", "where each rank writes its last firings on a stall or a failure");
DEFINE_string(tensorboard, "", "write TensorBoard's event files into this folder");

namespace troupe {
namespace {

int RunMain(const Command& command, std::span<const std::string> arguments) {
  const StopSignals signals(OnBrokenPipe::kStop);
  const auto prepare = [&](Launched& launched) -> absl::StatusOr<RankMain> {
    TROUPE_ASSIGN_OR_RETURN(const RankMain main, PrepareRun(launched));
    // A run that stops when it is asked to has succeeded.
    return [main, &launched](Transport& host) {
      absl::Status status = main(host);
      if (!absl::IsCancelled(status)) return status;
      LOG(INFO) << "rank " << host.rank() << ": " << status.message();
      if (host.rank() == 0) launched.process.Notify(std::string(status.message()));
      return absl::OkStatus();
    };
  };
  return LaunchRanks(command, arguments, DefaultLayout::kDataParallel, prepare, &signals.stop());
}

}  // namespace

std::vector<std::string> RunFlags() {
  return JobFlagsAnd({"steps", "data_dir", "load", "save", "save_average", "outputs", "metrics",
                      "trace", "trace_steps", "trace_ops", "crash_dir", "tensorboard",
                      "checkpoint_dir", "checkpoint_every", "checkpoint_keep", "most_skipped_steps",
                      "communication_thread", "renumber"});
}

void ReadRunFlags(Launched& launched) {
  proto::RunOptions& options = launched.options;
  if (IsGiven("steps")) options.set_steps(FLAGS_steps);
  if (IsGiven("communication_thread")) options.set_communication_thread(FLAGS_communication_thread);
  options.set_save(FLAGS_save);
  options.set_save_average(FLAGS_save_average);
  options.set_outputs(FLAGS_outputs);
  options.set_metrics(FLAGS_metrics);
  options.set_trace(FLAGS_trace);
  options.set_one_op_per_actor(launched.target.one_op_per_actor);
  options.set_checkpoint_dir(FLAGS_checkpoint_dir);
  options.set_checkpoint_every(FLAGS_checkpoint_every);
  options.set_checkpoint_keep(FLAGS_checkpoint_keep);
  options.set_most_skipped_steps(FLAGS_most_skipped_steps);
  options.set_stall_timeout(FLAGS_stall_timeout);
  options.set_trace_steps(FLAGS_trace_steps);
  options.set_trace_ops(FLAGS_trace_ops);
  options.set_crash_dir(FLAGS_crash_dir);
  options.set_tensorboard(FLAGS_tensorboard);
  options.set_renumber(FLAGS_renumber);
}

absl::StatusOr<RankMain> PrepareRun(Launched& launched) {
  if (IsGiven("memory_limit")) {
    TROUPE_ASSIGN_OR_RETURN(
        const Forecast forecast,
        MakeForecast(launched.file, launched.ranks, launched.target, PlanDetail::kSummary));
    TROUPE_RETURN_IF_ERROR(CheckMemoryLimit(forecast.FullestPlan()));
  }
  ReadRunFlags(launched);
  TROUPE_RETURN_IF_ERROR(CheckNothingIsOverwritten(launched.file, launched.options));
  return [&](Transport& host) {
    return RunRank(launched.file, launched.options, launched.process, host);
  };
}

Command RunCommand() {
  return {"run", "Runs a job: a rank for each process under mpirun, or --ranks threads without it.",
          WithWorldFlags(RunFlags()), RunMain};
}

}  // namespace troupe
