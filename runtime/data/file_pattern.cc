#include "runtime/data/file_pattern.h"

#include <glob.h>

#include <algorithm>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_replace.h"

namespace troupe {

absl::StatusOr<std::vector<std::filesystem::path>> ExpandFilePattern(
    const std::string& pattern, const std::filesystem::path& folder) {
  if (pattern.empty()) return Refusal("a file name is empty");
  const std::filesystem::path literal = folder / pattern;
  std::error_code error;
  if (pattern.find_first_of("*?[") == std::string::npos ||
      std::filesystem::exists(literal, error)) {
    return std::vector{literal};
  }
  // The folder is never a pattern, whatever its name.
  const std::filesystem::path escaped = absl::StrReplaceAll(
      folder.native(), {{"\\", "\\\\"}, {"*", "\\*"}, {"?", "\\?"}, {"[", "\\["}});
  glob_t matches{};
  const absl::Cleanup free_matches = [&matches] { globfree(&matches); };
  // glob's own order depends on the locale, which may differ between ranks.
  // NOLINTNEXTLINE(concurrency-mt-unsafe): only its expansion of `~` is, and that is off.
  if (glob((escaped / pattern).c_str(), GLOB_NOSORT, nullptr, &matches) != 0) {
    return Refusal(literal.native(), ": matches no file");
  }
  std::vector<std::filesystem::path> paths(matches.gl_pathv, matches.gl_pathv + matches.gl_pathc);
  std::ranges::sort(paths, {}, &std::filesystem::path::native);
  return paths;
}

}  // namespace troupe
