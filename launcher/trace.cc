// `troupe trace`

#include <gflags/gflags.h>

#include <filesystem>
#include <iostream>
#include <limits>

#include "inspect/analyze.h"
#include "inspect/compare.h"
#include "inspect/document.h"
#include "inspect/export.h"
#include "inspect/trace_file.h"
#include "launcher/command.h"
#include "runtime/data/atomic_file.h"

DECLARE_bool(json);
DEFINE_string(actor, "", "report only on the actors with this name, or with an op of this name");
DEFINE_string(html, "", "also write the report and a timeline to this page");
DEFINE_uint32(top, 8, "the rows to print of each table; 0 prints them all");

namespace troupe {
namespace {

struct Run {
  inspect::Timeline timeline;
  inspect::Report report;
  inspect::Document document;
};

absl::StatusOr<Run> ReadRun(const std::string& path) {
  Run run;
  TROUPE_ASSIGN_OR_RETURN(run.timeline, inspect::ReadTrace(path));
  run.report = inspect::Analyze(run.timeline);
  if (FLAGS_actor.empty()) {
    run.document = inspect::DescribeRun(path, run.report);
  } else {
    TROUPE_RETURN_IF_ERROR(Annotate(inspect::KeepActors(FLAGS_actor, run.report), path));
    run.document = inspect::DescribeActors(path, run.report);
  }
  return run;
}

absl::Status WritePage(const inspect::Document& document, const Run& run) {
  TROUPE_ASSIGN_OR_RETURN(const std::unique_ptr<AtomicFile> file, AtomicFile::Create(FLAGS_html));
  TROUPE_RETURN_IF_ERROR(file->Append(FormatPage(document, run.timeline, run.report)));
  return file->Commit();
}

absl::Status Inspect(const Command& command, std::span<const std::string> arguments) {
  TROUPE_ASSIGN_OR_RETURN(const std::vector<std::string> paths, ParseArguments(command, arguments));
  std::vector<Run> runs;
  for (const std::string& path : paths) {
    if (std::error_code ignored; std::filesystem::equivalent(path, FLAGS_html, ignored)) {
      return Refusal("--html would overwrite the trace, ", path);
    }
    TROUPE_ASSIGN_OR_RETURN(runs.emplace_back(), ReadRun(path));
    if (paths.size() == 2 && runs.back().report.steps == 0) {
      return Refusal(path, ": the trace holds no whole step to compare");
    }
  }
  inspect::Document document = runs[0].document;
  std::string json;
  if (runs.size() == 2) {
    const inspect::Comparison comparison = Compare(runs[0].report, runs[1].report);
    document = DescribeComparison(comparison, runs[0].document, runs[1].document);
    if (FLAGS_json) json = FormatJson(comparison, runs[0].report, runs[1].report);
  } else if (FLAGS_json) {
    json = FormatJson(runs[0].report);
  }
  if (!FLAGS_html.empty()) TROUPE_RETURN_IF_ERROR(WritePage(document, runs.back()));
  const size_t rows = FLAGS_top > 0 ? FLAGS_top : std::numeric_limits<size_t>::max();
  std::cout << (FLAGS_json ? json : FormatText(document, rows)) << std::flush;
  return std::cout ? absl::OkStatus() : absl::DataLossError("could not write the report");
}

int TraceMain(const Command& command, std::span<const std::string> arguments) {
  const absl::Status status = Inspect(command, arguments);
  PrintError(status);
  return ExitStatusOf(status);
}

}  // namespace

Command TraceCommand() {
  return {"trace",
          "Says where a traced run's time went and what to try, or compares two runs.",
          {"json", "actor", "html", "top"},
          TraceMain,
          "TRACE [OTHER]"};
}

}  // namespace troupe
