#include "runtime/cpu/host_limits.h"

#include <algorithm>
#include <fstream>
#include <string_view>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/shape.h"

namespace troupe {
namespace {

// None if there is no such file.
std::vector<std::string> ReadWords(const std::string& path) {
  std::ifstream file(path);
  std::vector<std::string> words;
  for (std::string word; file >> word;) words.push_back(word);
  return words;
}

// Nothing for "max" and -1, which mean that there is no limit.
std::optional<int64_t> NumberAt(const std::vector<std::string>& words, size_t index) {
  int64_t number = 0;
  if (index < words.size() && absl::SimpleAtoi(words[index], &number) && number >= 0) return number;
  return std::nullopt;
}

std::optional<int64_t> ReadNumber(const std::string& path) { return NumberAt(ReadWords(path), 0); }

std::optional<int64_t> ReadNumberAfter(const std::string& path, std::string_view name) {
  const std::vector<std::string> words = ReadWords(path);
  return NumberAt(words, std::ranges::find(words, name) - words.begin() + 1);
}

// The folders of this process's groups and of those above them, whose limits also apply.
std::vector<std::string> GroupFolders(const std::string& root) {
  std::vector<std::string> folders;
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    // As in "4:cpu,cpuacct:/a/b". Version 2 names no controllers, and is mounted at the top.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() < 3) continue;
    std::string folder = absl::StrCat(root, "/sys/fs/cgroup/", fields[1], "/");
    folders.push_back(folder);
    for (const absl::string_view name : absl::StrSplit(fields[2], '/', absl::SkipEmpty())) {
      absl::StrAppend(&folder, name, "/");
      folders.push_back(folder);
    }
  }
  return folders;
}

// Counts a list such as "0-3,8".
std::optional<int64_t> ReadCoreList(const std::string& path) {
  const std::vector<std::string> words = ReadWords(path);
  if (words.empty()) return std::nullopt;
  int64_t count = 0;
  for (const absl::string_view range : absl::StrSplit(words[0], ',')) {
    const std::vector<std::string> ends = absl::StrSplit(range, '-');
    count += NumberAt(ends, ends.size() - 1).value_or(0) - NumberAt(ends, 0).value_or(0) + 1;
  }
  return count;
}

std::optional<int64_t> QuotaCores(std::optional<int64_t> quota, std::optional<int64_t> period) {
  if (!quota || !period || *period == 0) return std::nullopt;
  return DivideRoundingUp(*quota, *period);
}

// The page cache counts as used, but is given up on demand.
std::optional<int64_t> MemoryLeft(const std::string& folder, const char* limit_file,
                                  const char* usage_file, const std::string& statistic_prefix) {
  const std::optional<int64_t> limit = ReadNumber(folder + limit_file);
  if (!limit) return std::nullopt;
  int64_t used = ReadNumber(folder + usage_file).value_or(0);
  for (const char* cache : {"active_file", "inactive_file"}) {
    used -= ReadNumberAfter(folder + "memory.stat", statistic_prefix + cache).value_or(0);
  }
  return *limit - std::clamp<int64_t>(used, 0, *limit);
}

}  // namespace

absl::StatusOr<int64_t> AvailableHostBytes(const std::string& root) {
  const std::optional<int64_t> kibibytes = ReadNumberAfter(root + "/proc/meminfo", "MemAvailable:");
  if (!kibibytes) return absl::UnavailableError("cannot read MemAvailable from /proc/meminfo");
  int64_t bytes = *kibibytes * 1024;
  for (const std::string& folder : GroupFolders(root)) {
    for (const std::optional<int64_t> left :
         {MemoryLeft(folder, "memory.max", "memory.current", ""),
          MemoryLeft(folder, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")}) {
      bytes = std::min(bytes, left.value_or(bytes));
    }
  }
  return bytes;
}

std::optional<int> ControlGroupCores(const std::string& root) {
  std::optional<int> cores;
  for (const std::string& folder : GroupFolders(root)) {
    const std::vector<std::string> quota = ReadWords(folder + "cpu.max");
    for (const std::optional<int64_t> limit :
         {ReadCoreList(folder + "cpuset.cpus.effective"),
          ReadCoreList(folder + "cpuset.effective_cpus"),
          QuotaCores(NumberAt(quota, 0), NumberAt(quota, 1)),
          QuotaCores(ReadNumber(folder + "cpu.cfs_quota_us"),
                     ReadNumber(folder + "cpu.cfs_period_us"))}) {
      if (limit && (!cores || *limit < *cores)) cores = static_cast<int>(*limit);
    }
  }
  return cores;
}

}  // namespace troupe
