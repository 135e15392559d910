#include "launcher/serve/job_queue.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <ctime>
#include <fstream>
#include <system_error>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "base/notice.h"
#include "base/utf8.h"
#include "runtime/data/atomic_file.h"

namespace troupe {
namespace {

namespace filesystem = std::filesystem;
using Record = proto::JobRecord;

constexpr const char* kRecordFile = "record.binpb";
constexpr const char* kSubmissionFile = "submission.binpb";
// Users delete the folders of old jobs, and their numbers must not come back.
constexpr const char* kLastIdFile = "last-job";
constexpr size_t kLongestName = 100;
constexpr size_t kLongestDetail = 4096;

absl::Status Write(const filesystem::path& path, std::string_view bytes) {
  TROUPE_ASSIGN_OR_RETURN(const std::unique_ptr<AtomicFile> file, AtomicFile::Create(path));
  TROUPE_RETURN_IF_ERROR(file->Append(bytes));
  return file->Commit();
}

absl::Status Read(const filesystem::path& path, google::protobuf::Message& message) {
  TROUPE_ASSIGN_OR_RETURN(const std::string bytes, ReadPart(path, 0, INT32_MAX));
  if (message.ParseFromString(bytes)) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat(path.string(), " is damaged"));
}

// For the owner alone, and flushed into its parent.
absl::Status MakeFolder(const filesystem::path& path) {
  std::error_code ignored;
  filesystem::create_directories(path.parent_path(), ignored);
  if (mkdir(path.c_str(), S_IRWXU) != 0 && errno != EEXIST) {
    return Refusal("cannot make ", path.string(), ": ", std::generic_category().message(errno));
  }
  if (const int parent = open(path.parent_path().c_str(), O_RDONLY | O_CLOEXEC); parent >= 0) {
    fsync(parent);
    close(parent);
  }
  return absl::OkStatus();
}

// Only a code and a message pass between ranks, and the code is the same for a lack of memory.
bool SaysDiskIsFull(const absl::Status& status, const filesystem::path& folder) {
  return absl::StrContains(status.message(), folder.native()) &&
         std::ranges::any_of(std::array{ENOSPC, EDQUOT, EFBIG}, [&](int error) {
           return absl::StrContains(status.message(), std::generic_category().message(error));
         });
}

}  // namespace

bool HasEnded(const Record& record) {
  return record.state() != Record::QUEUED && record.state() != Record::RUNNING;
}

std::string StateOf(const Record& record) {
  if (record.cancelling() && !HasEnded(record)) return "stopping";
  return absl::AsciiStrToLower(Record::State_Name(record.state()));
}

absl::StatusOr<std::string> ReadPart(const filesystem::path& path, int64_t offset, size_t most) {
  std::ifstream stream(path, std::ios::binary);
  if (stream && offset > 0) stream.seekg(offset);
  std::string bytes;
  std::array<char, 1U << 14U> block{};
  while (stream && bytes.size() < most) {
    stream.read(block.data(), std::min(block.size(), most - bytes.size()));
    bytes.append(block.data(), stream.gcount());
  }
  if (stream || stream.eof()) return bytes;
  return Refusal("cannot read ", path.string(), ": ", std::generic_category().message(errno));
}

absl::StatusOr<std::unique_ptr<JobQueue>> JobQueue::Open(const filesystem::path& folder,
                                                         int retries, std::ostream& news) {
  // Without any final slash.
  std::unique_ptr<JobQueue> queue(new JobQueue((folder / "").parent_path(), news));
  TROUPE_RETURN_IF_ERROR(queue->Lock());
  TROUPE_RETURN_IF_ERROR(queue->Load(retries));
  return queue;
}

JobQueue::~JobQueue() {
  if (lock_ >= 0) close(lock_);
}

absl::Status JobQueue::Lock() {
  TROUPE_RETURN_IF_ERROR(MakeFolder(folder_));
  struct stat about{};
  if (stat(folder_.c_str(), &about) != 0 || !S_ISDIR(about.st_mode) || about.st_uid != geteuid() ||
      (about.st_mode & (S_IWGRP | S_IWOTH)) != 0) {
    return Refusal(folder_.string(),
                   " must be a folder of yours that no one else can write to, "
                   "because the pool runs the jobs that it finds there");
  }
  lock_ = open((folder_ / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR);
  if (lock_ >= 0 && flock(lock_, LOCK_EX | LOCK_NB) == 0) return MakeFolder(folder_ / "jobs");
  if (errno == EWOULDBLOCK) return Refusal("another pool is using ", folder_.string());
  return Refusal("cannot lock ", folder_.string(), ": ", std::generic_category().message(errno));
}

absl::Status JobQueue::Load(int retries) {
  const std::string last = ReadPart(folder_ / kLastIdFile, 0, 32).value_or("");
  if (int32_t id = 0; absl::SimpleAtoi(last, &id)) last_id_ = std::max(id, 0);
  std::error_code error;
  for (filesystem::directory_iterator entry(folder_ / "jobs", error), end; entry != end;
       entry.increment(error)) {
    int32_t id = 0;
    if (!absl::SimpleAtoi(entry->path().filename().string(), &id) || id < 1) continue;
    last_id_ = std::max<int64_t>(last_id_, id);
    Record record;
    if (!Read(FolderOf(id) / kRecordFile, record).ok() || record.id() != id ||
        !Record::State_IsValid(record.state())) {
      news_ << "skipping " << entry->path().string() << ", which has no sound record" << std::endl;
      continue;
    }
    records_[id] = record;
    if (record.state() != Record::RUNNING) continue;
    const int64_t deaths = int64_t{record.interruptions()} + 1;
    record.set_interruptions(static_cast<int32_t>(deaths));
    if (record.cancelling()) {
      Settle(record, Record::CANCELLED, "the pool died while it was stopping");
    } else if (deaths > retries) {
      Settle(record, Record::FAILED,
             absl::StrCat("the pool died under it ", deaths, deaths == 1 ? " time" : " times",
                          ", and --retries is ", retries));
    } else {
      Settle(record, Record::QUEUED,
             absl::StrCat("the pool died under it; retry ", deaths, " of ", retries));
    }
  }
  if (error) return Refusal("cannot read the jobs in ", folder_.string(), ": ", error.message());
  // A folder from a release that kept no such file gets one now, or else with its next job.
  if (last.empty() && last_id_ > 0) StoreLastId().IgnoreError();
  return absl::OkStatus();
}

absl::Status JobQueue::StoreLastId() const {
  return Write(folder_ / kLastIdFile, absl::StrCat(last_id_, "\n"));
}

filesystem::path JobQueue::FolderOf(int64_t id) const {
  return folder_ / "jobs" / absl::StrCat(id);
}

absl::Status JobQueue::Store(const Record& record) {
  TROUPE_RETURN_IF_ERROR(Write(FolderOf(record.id()) / kRecordFile, record.SerializeAsString()));
  records_[record.id()] = record;
  news_ << absl::StrCat("job ", record.id(), " ", StateOf(record),
                        record.detail().empty() ? "" : ": ", PrintableLines(record.detail()), "\n")
        << std::flush;
  return absl::OkStatus();
}

// For what has happened, whether or not the disk takes it.
void JobQueue::Settle(Record record, Record::State state, std::string_view detail) {
  record.set_state(state);
  record.set_detail(detail.substr(0, kLongestDetail));
  const absl::Status stored = Store(record);
  if (stored.ok()) return;
  records_[record.id()] = record;
  news_ << absl::StrCat("job ", record.id(), " ", StateOf(record),
                        ", which a restart will forget: ", stored.message(), "\n")
        << std::flush;
}

absl::StatusOr<Record> JobQueue::Add(const proto::Submission& submission) {
  const std::scoped_lock lock(mutex_);
  const auto waits = [](const auto& entry) { return entry.second.state() == Record::QUEUED; };
  if (std::ranges::count_if(records_, waits) >= kMostWaiting) {
    return absl::ResourceExhaustedError(absl::StrCat(kMostWaiting, " jobs are waiting already"));
  }
  Record record;
  record.set_id(++last_id_);
  record.set_name(submission.name().substr(0, kLongestName));
  std::ranges::replace_if(*record.mutable_name(), absl::ascii_iscntrl, ' ');
  record.set_submitted(std::time(nullptr));
  // The record comes last, and makes it a job.
  absl::Status status = StoreLastId();
  if (status.ok()) status = MakeFolder(FolderOf(record.id()));
  if (status.ok())
    status = Write(FolderOf(record.id()) / kSubmissionFile, submission.SerializeAsString());
  if (status.ok()) status = Store(record);
  if (status.ok()) return record;
  std::error_code ignored;
  filesystem::remove_all(FolderOf(record.id()), ignored);
  return absl::InternalError(absl::StrCat("the pool cannot keep the job: ", status.message()));
}

absl::StatusOr<Record> JobQueue::Cancel(int64_t id) {
  TROUPE_RETURN_IF_ERROR(Find(id).status());
  const std::scoped_lock lock(mutex_);
  Record record = records_[id];
  if (HasEnded(record)) return Refusal("job ", id, " has already ended: ", StateOf(record));
  record.set_cancelling(true);
  if (record.state() == Record::RUNNING) {
    running_.stop = true;
    Settle(record, Record::RUNNING, "");
  } else {
    Settle(record, Record::CANCELLED, "it was waiting");
  }
  return records_[id];
}

absl::StatusOr<Record> JobQueue::Find(int64_t id) const {
  const std::scoped_lock lock(mutex_);
  const auto found = records_.find(id);
  if (found == records_.end()) return Refusal("there is no job ", id);
  return found->second;
}

std::vector<Record> JobQueue::List() const {
  const std::scoped_lock lock(mutex_);
  std::vector<Record> records;
  records.reserve(records_.size());
  for (const auto& [id, record] : records_) records.push_back(record);
  return records;
}

absl::Status JobQueue::Start(Record record) {
  const std::string earlier = record.detail();
  // A start that is not on disk could kill the pool any number of times.
  record.set_state(Record::RUNNING);
  record.clear_detail();
  TROUPE_RETURN_IF_ERROR(Store(record));
  if (earlier.empty()) return absl::OkStatus();
  std::ofstream log(FolderOf(record.id()) / kLogFile, std::ios::app);
  PrintNotice(log, "starting again: " + earlier);
  return absl::OkStatus();
}

void JobQueue::WaitForDisk(const Record& record, const absl::Status& cause) {
  constexpr std::chrono::seconds kLongestPause(60);
  pause_ = std::clamp(2 * pause_, std::chrono::seconds(1), kLongestPause);
  paused_until_ = std::chrono::steady_clock::now() + pause_;
  const std::string detail = absl::StrCat("waiting for room on the disk: ", cause.message());
  if (record.detail() != detail) Settle(record, Record::QUEUED, detail);
}

proto::Assignment JobQueue::StartNext() {
  const std::scoped_lock lock(mutex_);
  running_.stop = running_.stepping = false;
  if (std::chrono::steady_clock::now() < paused_until_) return {};
  for (const auto& [id, record] : records_) {
    if (record.state() != Record::QUEUED) continue;
    proto::Assignment assignment;
    assignment.set_id(id);
    assignment.set_folder(FolderOf(id).string());
    absl::Status started = Read(FolderOf(id) / kSubmissionFile, *assignment.mutable_submission());
    if (started.ok()) started = Start(record);
    if (started.ok()) return assignment;
    if (SaysDiskIsFull(started, folder_)) {
      WaitForDisk(record, started);
      break;
    }
    Settle(record, Record::FAILED, started.message());
  }
  return {};
}

void JobQueue::Finish(int64_t id, const absl::Status& result) {
  const std::scoped_lock lock(mutex_);
  const Record& record = records_[id];
  if (SaysDiskIsFull(result, folder_) && !record.cancelling()) return WaitForDisk(record, result);
  pause_ = {};
  Record::State state = absl::IsInvalidArgument(result) ? Record::REFUSED : Record::FAILED;
  if (result.ok()) state = Record::SUCCEEDED;
  if (absl::IsCancelled(result)) state = record.cancelling() ? Record::CANCELLED : Record::QUEUED;
  Settle(record, state, result.message());
}

}  // namespace troupe
