#include "runtime/data/image_folders.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/strings/match.h"

namespace troupe {
namespace {

using Entry = std::filesystem::directory_entry;

// By name, because opening a million files would take minutes, and would pass over damaged ones.
bool IsImageName(std::string_view name) {
  constexpr std::array kEndings = {".jpg", ".jpeg", ".jpe", ".jfif", ".png"};
  return std::ranges::any_of(
      kEndings, [&](const char* ending) { return absl::EndsWithIgnoreCase(name, ending); });
}

// Calls visit(entry, name) for all that is not hidden, in no particular order.
template <typename Visit>
absl::Status ForEachEntry(const std::filesystem::path& folder, Visit visit) {
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (!name.starts_with('.')) TROUPE_RETURN_IF_ERROR(visit(*entry, name));
  }
  if (!error) return absl::OkStatus();
  return Refusal(folder.native(), ": cannot be read as a folder of images: ", error.message());
}

absl::Status FindImages(const std::filesystem::path& folder, const std::string& prefix,
                        std::vector<std::string>& images) {
  return ForEachEntry(folder, [&](const Entry& entry, const std::string& name) {
    std::error_code error;
    // A link to a folder could lead in a circle.
    if (!entry.is_symlink(error) && entry.is_directory(error)) {
      return FindImages(entry.path(), absl::StrCat(prefix, name, "/"), images);
    }
    if (IsImageName(name)) images.push_back(prefix + name);
    return absl::OkStatus();
  });
}

absl::StatusOr<std::vector<ClassFolder>> FindClasses(const std::filesystem::path& folder) {
  std::vector<ClassFolder> classes;
  TROUPE_RETURN_IF_ERROR(ForEachEntry(folder, [&](const Entry& entry, const std::string& name) {
    std::error_code error;
    if (entry.is_directory(error)) classes.push_back({.name = name, .path = entry.path()});
    // Passing over a broken link would renumber the classes after it.
    if (error) return Refusal(entry.path().native(), ": cannot be read: ", error.message());
    return absl::OkStatus();
  }));
  std::ranges::sort(classes, {}, &ClassFolder::name);
  bool found = false;
  for (ClassFolder& one : classes) {
    TROUPE_RETURN_IF_ERROR(FindImages(one.path, "", one.images));
    std::ranges::sort(one.images);
    found = found || !one.images.empty();
  }
  if (found) return classes;
  return Refusal(folder.native(), ": has no .jpg or .png file in a subfolder; each class needs a ",
                 "subfolder, as in ", (folder / "cat/1.jpg").native());
}

}  // namespace

absl::StatusOr<const std::vector<ClassFolder>*> ImageFolders::List(
    const std::filesystem::path& folder) {
  if (const auto found = listings_.find(folder); found != listings_.end()) return &found->second;
  TROUPE_ASSIGN_OR_RETURN(std::vector<ClassFolder> classes, FindClasses(folder));
  return &listings_.emplace(folder, std::move(classes)).first->second;
}

}  // namespace troupe
