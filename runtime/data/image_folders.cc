#include "runtime/data/image_folders.h"

#include <algorithm>
#include <array>
#include <set>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/strings/match.h"
#include "base/list_of.h"
#include "base/utf8.h"

namespace troupe {
namespace {

using Entry = std::filesystem::directory_entry;

// What archivers, file managers and file systems leave among a user's files.
bool IsClutter(std::string_view name) {
  constexpr std::array kNames = {
      "__MACOSX",    "__pycache__",  "@eaDir",     "Thumbs.db",
      "desktop.ini", "$RECYCLE.BIN", "lost+found", "System Volume Information"};
  return name.starts_with('.') || std::ranges::any_of(kNames, [&](const char* clutter) {
           return absl::EqualsIgnoreCase(name, clutter);
         });
}

// Calls visit(entry, name) for all that is not clutter, in no particular order.
template <typename Visit>
absl::Status ForEachEntry(const std::filesystem::path& folder, Visit visit) {
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (!IsClutter(name)) TROUPE_RETURN_IF_ERROR(visit(*entry, name));
  }
  if (!error) return absl::OkStatus();
  return Refusal(folder.native(), ": cannot be read as a folder of images: ", error.message());
}

// `skipped` gets the paths of all else.
absl::Status FindImages(const std::filesystem::path& folder, const std::string& prefix,
                        std::vector<std::string>& images, std::vector<std::string>& skipped) {
  return ForEachEntry(folder, [&](const Entry& entry, const std::string& name) {
    std::error_code error;
    // A link to a folder could lead in a circle.
    if (!entry.is_symlink(error) && entry.is_directory(error)) {
      return FindImages(entry.path(), absl::StrCat(prefix, name, "/"), images, skipped);
    }
    IsImageName(name) ? images.push_back(prefix + name) : skipped.push_back(entry.path());
    return absl::OkStatus();
  });
}

absl::StatusOr<std::vector<ClassFolder>> FindClasses(const std::filesystem::path& folder,
                                                     std::vector<std::string>& skipped) {
  std::vector<ClassFolder> classes;
  TROUPE_RETURN_IF_ERROR(ForEachEntry(folder, [&](const Entry& entry, const std::string& name) {
    std::error_code error;
    if (entry.is_directory(error)) {
      classes.push_back({.name = Printable(name), .path = entry.path()});
    } else {
      skipped.push_back(entry.path());
    }
    // Passing over a broken link would renumber the classes after it.
    if (error) return Refusal(entry.path().native(), ": cannot be read: ", error.message());
    return absl::OkStatus();
  }));
  std::ranges::sort(classes, {}, &ClassFolder::path);
  bool found = false;
  for (ClassFolder& one : classes) {
    TROUPE_RETURN_IF_ERROR(FindImages(one.path, "", one.images, skipped));
    std::ranges::sort(one.images);
    found = found || !one.images.empty();
  }
  if (found) return classes;
  return Refusal(folder.native(), ": has no .jpg or .png file in a subfolder; each class needs a ",
                 "subfolder, as in ", (folder / "cat/1.jpg").native());
}

// Whether all of its images lie in two or more subfolders, which are then likely to be the classes.
bool LooksLikeADataset(const ClassFolder& one) {
  std::set<std::string_view> subfolders;
  for (const std::string_view image : one.images) {
    const size_t slash = image.find('/');
    if (slash == std::string_view::npos) return false;
    subfolders.insert(image.substr(0, slash));
  }
  return subfolders.size() > 1;
}

void Describe(const std::string& folder, const std::vector<ClassFolder>& classes,
              const std::vector<std::string>& skipped, std::vector<std::string>& notices) {
  std::vector<std::string> names;
  std::vector<std::string> empty;
  size_t images = 0;
  for (const ClassFolder& one : classes) {
    names.push_back(one.name);
    if (one.images.empty()) empty.push_back(one.name);
    images += one.images.size();
  }
  notices.push_back(absl::StrCat(folder, " has ", images,
                                 images == 1 ? " image in " : " images in ", names.size(),
                                 names.size() == 1 ? " class: " : " classes: ", ListOf(names)));
  if (!skipped.empty()) {
    notices.push_back(absl::StrCat(
        folder, ": skipped ", skipped.size(), skipped.size() == 1 ? " file" : " files",
        ", such as ", std::ranges::min(skipped), "; only .jpg and .png files in a class are read"));
  }
  if (!empty.empty()) {
    notices.push_back(absl::StrCat(
        folder, ": warning: empty classes, with no .jpg or .png file: ", ListOf(empty)));
  }
  const bool is_too_high = std::ranges::all_of(classes, LooksLikeADataset);
  const std::string advice =
      is_too_high ? absl::StrCat("; did you mean ", classes[0].path.native(), "?") : "";
  if (classes.size() == 1) {
    notices.push_back(absl::StrCat(
        folder, ": warning: it has only one class, so all its images get one label", advice));
  } else if (is_too_high) {
    notices.push_back(
        absl::StrCat(folder, ": warning: every class has its images in subfolders", advice));
  }
}

}  // namespace

bool IsImageName(std::string_view name) {
  constexpr std::array kEndings = {".jpg", ".jpeg", ".jpe", ".jfif", ".png"};
  return std::ranges::any_of(
      kEndings, [&](const char* ending) { return absl::EndsWithIgnoreCase(name, ending); });
}

absl::StatusOr<const std::vector<ClassFolder>*> ImageFolders::List(
    const std::filesystem::path& folder) {
  if (const auto found = listings_.find(folder); found != listings_.end()) return &found->second;
  std::vector<std::string> skipped;
  TROUPE_ASSIGN_OR_RETURN(std::vector<ClassFolder> classes, FindClasses(folder, skipped));
  Describe(folder, classes, skipped, notices_);
  return &listings_.emplace(folder, std::move(classes)).first->second;
}

}  // namespace troupe
