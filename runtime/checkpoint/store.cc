#include "runtime/checkpoint/store.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <map>
#include <random>
#include <ranges>
#include <system_error>
#include <thread>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "comm/host_collectives.h"
#include "comm/host_name.h"
#include "runtime/data/atomic_file.h"

namespace troupe {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLock = "lock";
constexpr const char* kDraft = ".partial";
// A folder is renamed before it is deleted, so that a kill leaves no part of a checkpoint.
constexpr const char* kDiscarded = ".discarded";

fs::path PathOf(const fs::path& store, int64_t step, std::string_view suffix = "") {
  return store / absl::StrCat("step-", absl::Dec(step, absl::kZeroPad9), suffix);
}

// The entries that are named after a step, with this suffix. An unreadable folder sets `error`.
std::map<int64_t, fs::path> List(const fs::path& store, std::string_view suffix,
                                 std::error_code& error) {
  std::map<int64_t, fs::path> found;
  for (fs::directory_iterator entry(store, error); entry != fs::end(entry);
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    const std::string_view digits = absl::StripSuffix(absl::StripPrefix(name, "step-"), suffix);
    int64_t step = 0;
    if (absl::SimpleAtoi(digits, &step) && PathOf(store, step, suffix).filename() == name) {
      found[step] = entry->path();
    }
  }
  return found;
}

void Discard(const fs::path& folder) {
  std::error_code ignored;  // What stays is tried again by the next run.
  const fs::path doomed = fs::path(folder).replace_extension(kDiscarded);
  fs::rename(folder, doomed, ignored);
  fs::remove_all(doomed, ignored);
}

std::string Reason(int error) { return std::generic_category().message(error); }

std::string ReadClaim(int descriptor) {
  std::array<char, 512> text{};
  return pread(descriptor, text.data(), text.size() - 1, 0) > 0 ? text.data() : "";
}

// A claim reads "process PID on HOST, run NUMBER".
bool IsRunningHere(std::string_view claim) {
  const std::vector<std::string_view> words = absl::StrSplit(claim, ' ');
  pid_t process = 0;
  return words.size() > 3 && words[3] == HostName() + "," && absl::SimpleAtoi(words[1], &process) &&
         process > 0 && (kill(process, 0) == 0 || errno == EPERM);
}

// Rank 0's.
absl::StatusOr<std::string> Share(Transport& host, const absl::StatusOr<std::string>& mine) {
  TROUPE_RETURN_IF_ERROR(AgreeOn(host, mine.status()));
  TROUPE_ASSIGN_OR_RETURN(std::vector<std::string> all, AllGatherStrings(host, *mine));
  return std::move(all[0]);
}

absl::StatusOr<std::string> NamesNewestFirst(const fs::path& store) {
  std::error_code error;
  const std::map<int64_t, fs::path> published = List(store, "", error);
  if (error) {
    const bool is_final = error == std::errc::no_such_file_or_directory ||
                          error == std::errc::not_a_directory ||
                          error == std::errc::permission_denied;
    return absl::Status(
        is_final ? absl::StatusCode::kInvalidArgument : absl::StatusCode::kUnavailable,
        absl::StrCat(store.native(), ": cannot be read: ", error.message()));
  }
  std::vector<std::string> names;
  for (const auto& [step, path] : std::views::reverse(published)) names.push_back(path.filename());
  return absl::StrJoin(names, " ");
}

}  // namespace

absl::StatusOr<std::optional<StoredCheckpoint>> FindNewest(const fs::path& store, Transport& host,
                                                           const Notifier& notify) {
  std::vector<std::string> damaged;
  for (std::string suspect, reason;;) {
    TROUPE_ASSIGN_OR_RETURN(const std::string listing,
                            Share(host, host.rank() == 0 ? NamesNewestFirst(store) : ""));
    const std::vector<std::string> names = absl::StrSplit(listing, ' ', absl::SkipEmpty());
    // One that is no longer listed was not damaged: a run has removed it for a newer one.
    if (std::ranges::count(names, suspect) > 0) {
      notify(absl::StrCat("skipping ", (store / suspect).native(), ", which is damaged: ", reason));
      damaged.push_back(suspect);
    }
    if (names.empty()) return std::nullopt;
    const auto name = std::ranges::find_if(
        names, [&](const std::string& each) { return std::ranges::count(damaged, each) == 0; });
    if (name == names.end()) {
      return Refusal(store.native(), ": every checkpoint there is damaged (", listing,
                     "). To start afresh, move them away");
    }
    absl::StatusOr<StoredCheckpoint> stored =
        StoredCheckpoint::Open(store / *name, host.rank(), host.size());
    const absl::Status status = AgreeOn(host, stored.status());
    if (status.ok()) return *std::move(stored);
    if (!absl::IsDataLoss(status)) return status;
    suspect = *name;
    reason = status.message();
  }
}

absl::Status SetAside(const fs::path& checkpoint) {
  std::error_code error;
  fs::path aside = checkpoint.native() + ".damaged";
  while (fs::exists(aside, error)) aside += "~";
  fs::rename(checkpoint, aside, error);
  if (!error) return absl::OkStatus();
  return Refusal("cannot move ", checkpoint.native(), " aside: ", error.message());
}

absl::StatusOr<std::unique_ptr<CheckpointStore>> CheckpointStore::Open(const fs::path& folder,
                                                                       Transport& host,
                                                                       const Notifier& notify) {
  std::unique_ptr<CheckpointStore> store(new CheckpointStore(folder));
  TROUPE_ASSIGN_OR_RETURN(const std::string claim,
                          Share(host, host.rank() == 0 ? store->Claim(notify) : ""));
  TROUPE_RETURN_IF_ERROR(
      AgreeOn(host, host.rank() == 0 ? absl::OkStatus() : store->Join(host.rank(), claim)));
  store->run_ = claim.substr(claim.rfind(' ') + 1);
  return store;
}

CheckpointStore::~CheckpointStore() {
  if (lock_ >= 0) close(lock_);
}

// Returns an errno, or 0. These locks belong to the descriptor, so ranks may be threads.
int CheckpointStore::SetLock(int16_t type) const {
  struct flock whole_file = {.l_type = type, .l_whence = SEEK_SET};
  return fcntl(lock_, F_OFD_SETLK, &whole_file) == 0 ? 0 : errno;
}

// Every rank holds a read lock, so the write lock is free only when all of the last run have gone.
absl::Status CheckpointStore::AwaitLock(const Notifier& notify) const {
  using std::chrono_literals::operator""ms;
  // The ranks of a run that was just killed take a moment to end. A crashed host's lock lasts until
  // its lease does, which is why giving up is a failure that may be tried again, and no refusal.
  constexpr auto kMoment = 2000ms;
  constexpr auto kLongestWait = 10000ms;
  constexpr auto kPause = 50ms;
  for (auto waited = 0ms;; waited += kPause) {
    const int failure = SetLock(F_WRLCK);
    if (failure == 0) return absl::OkStatus();
    if (failure != EAGAIN && failure != EACCES) {
      notify(absl::StrCat(folder_.native(), " cannot be locked (", Reason(failure),
                          "), so see that no other run uses it"));
      return absl::OkStatus();
    }
    const std::string claim = ReadClaim(lock_);
    if (waited == kMoment && IsRunningHere(claim)) {
      return Refusal(folder_.native(), ": another run is using it: ", claim);
    }
    if (waited == kMoment) notify(absl::StrCat("waiting for the lock on ", folder_.native()));
    if (waited == kLongestWait) {
      return absl::UnavailableError(absl::StrCat(
          folder_.native(), ": another run is using it, or has left a lock that has yet to expire",
          claim.empty() ? "" : ": ", claim, ". Try again later"));
    }
    std::this_thread::sleep_for(kPause);
  }
}

absl::StatusOr<std::string> CheckpointStore::Claim(const Notifier& notify) {
  if (IsCheckpoint(folder_)) {
    return Refusal(folder_.native(), ": is one checkpoint; give the folder that holds it");
  }
  std::error_code error;
  fs::create_directories(folder_, error);
  if (!error) lock_ = open((folder_ / kLock).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (lock_ < 0) {
    return Refusal(folder_.native(),
                   ": cannot hold checkpoints: ", error ? error.message() : Reason(errno));
  }
  TROUPE_RETURN_IF_ERROR(AwaitLock(notify));
  for (const auto& [step, path] : List(folder_, kDiscarded, error)) fs::remove_all(path, error);
  for (const auto& [step, path] : List(folder_, kDraft, error)) {
    notify(absl::StrCat("removing ", path.native(), ", which is half-written"));
    Discard(path);
  }
  std::random_device random;
  std::string claim = absl::StrCat("process ", getpid(), " on ", HostName(), ", run ",
                                   absl::Hex(random()), absl::Hex(random()));
  // In place, and with the end of the string, since a full disk may have no new block to give.
  if (pwrite(lock_, claim.c_str(), claim.size() + 1, 0) < 0 || fsync(lock_) != 0) {
    return Refusal(folder_.native(), ": cannot hold checkpoints: ", Reason(errno));
  }
  SetLock(F_RDLCK);
  return claim;
}

absl::Status CheckpointStore::Join(int rank, const std::string& claim) {
  lock_ = open((folder_ / kLock).c_str(), O_RDONLY | O_CLOEXEC);
  if (lock_ >= 0) SetLock(F_RDLCK);
  if (lock_ >= 0 && ReadClaim(lock_) == claim) return absl::OkStatus();
  return Refusal(folder_.native(), ": ranks 0 and ", rank,
                 " see different folders there; checkpoints need a shared file system");
}

fs::path CheckpointStore::DraftOf(int64_t step) const { return PathOf(folder_, step, kDraft); }

absl::Status CheckpointStore::Publish(int64_t step, int keep) const {
  const fs::path path = PathOf(folder_, step);
  std::error_code error;
  fs::rename(DraftOf(step), path, error);
  if (error == std::errc::no_such_file_or_directory && IsCheckpoint(path)) return absl::OkStatus();
  if (error) {
    return absl::UnavailableError(
        absl::StrCat("cannot make ", path.native(), ": ", error.message()));
  }
  SyncFolder(folder_);
  std::map<int64_t, fs::path> published = List(folder_, "", error);
  while (std::ssize(published) > keep) Discard(published.extract(published.begin()).mapped());
  return absl::OkStatus();
}

void CheckpointStore::DiscardDraft(int64_t step) const { Discard(DraftOf(step)); }

absl::Status CheckpointStore::SetAsideAfter(int64_t step) const {
  std::error_code error;
  for (const auto& [number, path] : List(folder_, "", error)) {
    if (number > step) TROUPE_RETURN_IF_ERROR(SetAside(path));
  }
  return absl::OkStatus();
}

}  // namespace troupe
