#include "runtime/drivers/overwrites.h"

#include <filesystem>
#include <string>
#include <system_error>
#include <vector>

#include "runtime/checkpoint/files.h"
#include "runtime/data/file_pattern.h"
#include "runtime/data/image_folders.h"
#include "runtime/drivers/preflight.h"
#include "runtime/drivers/run.h"

namespace troupe {
namespace {

namespace fs = std::filesystem;

struct NamedFile {
  std::string role;  // As in "--save".
  fs::path path;
  bool holds_images = false;
};

fs::path Resolve(const fs::path& path) {
  std::error_code ignored;
  return fs::weakly_canonical(fs::absolute(path, ignored), ignored);
}

bool IsInside(const fs::path& path, const fs::path& folder) {
  const fs::path relative = path.lexically_relative(folder);
  return !relative.empty() && *relative.begin() != "..";
}

bool Overwrites(const fs::path& output, const NamedFile& other) {
  std::error_code ignored;
  if (other.holds_images) {
    return IsImageName(output.native()) && fs::exists(output, ignored) &&
           IsInside(Resolve(output), Resolve(other.path));
  }
  // The first test sees hard links too, and the second files that are yet to be made.
  return fs::exists(output, ignored) ? fs::equivalent(output, other.path, ignored)
                                     : Resolve(output) == Resolve(other.path);
}

// What cannot be found or opened is refused later, with a better reason.
std::vector<NamedFile> FilesRead(const JobFile& file, const proto::RunOptions& options) {
  std::vector<NamedFile> files = {{"the job", file.name}};
  for (const proto::Input& input : file.job.input()) {
    for (const auto* patterns : {&input.file(), &input.evaluation_file()}) {
      for (const std::string& pattern : *patterns) {
        const auto paths = ExpandFilePattern(pattern, DataFolder(file, options));
        for (const fs::path& path : paths.value_or(std::vector<fs::path>())) {
          files.push_back(
              {absl::StrCat("the data of input '", input.name(), "'"), path, input.has_images()});
        }
      }
    }
  }
  if (!options.load().empty()) files.push_back({"--load", options.load()});
  if (const auto weights = OpenWeights(options.load()); weights.ok() && *weights != nullptr) {
    const std::vector<fs::path>& parts = (*weights)->paths();
    for (const fs::path& path : parts) {
      files.push_back({parts.size() == 1 ? "--load" : "a part of --load", path});
    }
  }
  if (!options.checkpoint_dir().empty()) {
    files.push_back({"the lock of --checkpoint_dir", fs::path(options.checkpoint_dir()) / "lock"});
  }
  return files;
}

}  // namespace

absl::Status CheckNothingIsOverwritten(const JobFile& file, const proto::RunOptions& options) {
  std::vector<NamedFile> outputs = {{"--save", options.save()},
                                    {"--save_average", options.save_average()},
                                    {"--outputs", options.outputs()},
                                    {"--metrics", options.metrics()},
                                    {"--trace", options.trace()}};
  // Any number of outputs may go to a device, such as /dev/null.
  std::erase_if(outputs, [](const NamedFile& output) {
    std::error_code ignored;
    return output.path.empty() || fs::is_other(output.path, ignored);
  });
  if (outputs.empty()) return absl::OkStatus();
  std::vector<NamedFile> taken = FilesRead(file, options);
  for (const NamedFile& output : outputs) {
    if (IsCheckpointFile(Resolve(output.path))) {
      return Refusal(output.role, " would overwrite part of a checkpoint, ", output.path.native());
    }
    for (const NamedFile& other : taken) {
      if (output.role == "--save" && other.role == "--load") continue;
      if (!Overwrites(output.path, other)) continue;
      return Refusal(output.role, " would overwrite ", other.role, ", ", output.path.native());
    }
    taken.push_back(output);
  }
  return absl::OkStatus();
}

}  // namespace troupe
