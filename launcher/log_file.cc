#include "launcher/log_file.h"

#include <glog/logging.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>
#include <tuple>

#include "absl/strings/str_join.h"
#include "base/utf8.h"
#include "comm/host_name.h"
#include "comm/mpi_transport.h"
#include "launcher/command.h"
#include "runtime/cpu/cpu_device.h"

namespace troupe {
namespace {

void WriteCrashLine(const char* data, size_t size) {
  std::ignore = write(STDERR_FILENO, data, size);
  LOG(ERROR) << std::string_view(data, size);
}

}  // namespace

void InitializeLogging(const char* program) {
  FLAGS_minloglevel = FLAGS_stderrthreshold = google::GLOG_FATAL;
  google::InitGoogleLogging(program);
  // One file takes every severity, and there is none until OpenLogFile names it.
  for (const google::LogSeverity severity :
       {google::GLOG_INFO, google::GLOG_WARNING, google::GLOG_ERROR, google::GLOG_FATAL}) {
    google::SetLogDestination(severity, "");
  }
  google::InstallFailureSignalHandler();
  google::InstallFailureWriter(WriteCrashLine);
}

absl::Status OpenLogFile(int rank, int processes, std::string_view command,
                         std::span<const std::string> arguments) {
  // glog takes a default folder from the environment, as from a test runner's.
  if (!IsGiven("log_dir") || FLAGS_log_dir.empty())
    return IsGiven("v") ? Refusal("--v needs --log_dir") : absl::OkStatus();
  const std::filesystem::path folder = FLAGS_log_dir;
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (!error && access(folder.c_str(), W_OK) != 0) error = {errno, std::generic_category()};
  if (error) return Refusal("--log_dir: cannot write in ", folder.native(), ": ", error.message());
  // glog adds the time and the process's id, and keeps a link to the latest file.
  const std::string name = absl::StrCat("troupe.rank-", rank);
  google::SetLogDestination(google::GLOG_INFO, (folder / (name + ".log.")).c_str());
  google::SetLogSymlink(google::GLOG_INFO, name.c_str());
  FLAGS_minloglevel = google::GLOG_INFO;
  FLAGS_logbuflevel = -1;  // A rank that is killed must leave its last line.
  // No flag holds a secret: a pool's token is in a file.
  LOG(INFO) << "troupe " << command << " " << Printable(absl::StrJoin(arguments, " "));
  LOG(INFO) << "process " << getpid() << " on host " << HostName() << " is number " << rank
            << " of " << processes;
  LOG(INFO) << "libraries: " << CpuLibraryVersion() << (LaunchedByMpi() ? ", " + MpiVersion() : "");
  return absl::OkStatus();
}

void LogForRank(int rank, LogLevel level, const std::string& line) {
  VLOG(level == LogLevel::kDetail ? 1 : 0) << "rank " << rank << ": " << Printable(line);
}

}  // namespace troupe
