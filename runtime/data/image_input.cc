#include "runtime/data/image_input.h"

#include <xxhash.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <set>
#include <system_error>
#include <thread>
#include <utility>

#include "runtime/cpu/threads.h"
#include "runtime/data/exif.h"
#include "runtime/data/file_pattern.h"
#include "runtime/data/image_decoding.h"
#include "runtime/data/input_file.h"

namespace troupe {
namespace {

using Samples = ImageInput::Samples;

struct Listing {
  std::string source;
  std::vector<const ClassFolder*> classes;  // A name may recur in each of several folders.
};

absl::Status CheckLabels(const proto::Input& input) {
  if (!IsInteger(static_cast<DType>(input.dtype())) || input.shape_size() != 1) {
    return Refusal("labels are I32 or I64 [batch], not ", proto::DType_Name(input.dtype()), " ",
                   ToString(input.shape()));
  }
  proto::Images others = input.images();
  others.clear_labels();
  if (others.ByteSizeLong() == 0) return absl::OkStatus();
  return Refusal("`labels` takes no other setting; they belong to the input of pixels");
}

absl::StatusOr<int> ThreadsFor(const proto::Images& images) {
  constexpr int kMostByDefault = 16;
  constexpr int kMost = 1024;
  if (images.threads() < 0 || images.threads() > kMost) {
    return Refusal("threads must be from 1 to ", kMost, ", not ", images.threads());
  }
  if (images.threads() > 0) return images.threads();
  return std::min({static_cast<int>(AffinityCores().size()), HostCores(), kMostByDefault});
}

absl::StatusOr<Listing> List(const google::protobuf::RepeatedPtrField<std::string>& patterns,
                             const std::filesystem::path& folder, ImageFolders& folders) {
  Listing listing;
  int64_t count = 0;
  for (const std::string& pattern : patterns) {
    TROUPE_ASSIGN_OR_RETURN(const auto paths, ExpandFilePattern(pattern, folder));
    for (const std::filesystem::path& path : paths) {
      TROUPE_ASSIGN_OR_RETURN(const std::vector<ClassFolder>* classes, folders.List(path));
      for (const ClassFolder& one : *classes) listing.classes.push_back(&one);
      if (count++ == 0) listing.source = path;
    }
  }
  if (count > 1) listing.source = absl::StrCat(count, " folders from ", listing.source);
  return listing;
}

// `classes` are those of the training data.
absl::StatusOr<Samples> SamplesOf(const Listing& listing, const std::set<std::string>& classes) {
  Samples samples = {.source = listing.source};
  for (const ClassFolder* one : listing.classes) {
    if (!classes.contains(one->name)) {
      return Refusal(one->path.native(), ": the training data has no class '", one->name, "'");
    }
    for (int32_t image = 0; image < std::ssize(one->images); ++image) {
      samples.rows.push_back({one, image});
    }
  }
  return samples;
}

absl::StatusOr<Image> ReadImage(const ImageInput::Sample& sample) {
  constexpr int64_t kLargestFile = int64_t{1} << 30U;
  const std::filesystem::path path = sample.path();
  absl::StatusOr<Image> image = [&]() -> absl::StatusOr<Image> {
    TROUPE_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
    if (file.size() > kLargestFile) return Refusal("is over 1 GiB, which no image may be");
    TROUPE_ASSIGN_OR_RETURN(const std::string bytes, file.Read(0, file.size()));
    return DecodeImage(bytes);
  }();
  if (image.ok()) return image;
  return Annotate(image.status(), path.native());
}

// A failing disk says nothing about an image, so only a refusal makes it unreadable.
bool IsUnreadable(const absl::Status& status) { return absl::IsInvalidArgument(status); }

// The rows of a class's folder are consecutive. After the last of them comes the first.
int64_t NextInFolder(const Samples& samples, int64_t row) {
  const ClassFolder* const folder = samples.rows[row].folder;
  if (row + 1 < std::ssize(samples.rows) && samples.rows[row + 1].folder == folder) return row + 1;
  while (row > 0 && samples.rows[row - 1].folder == folder) --row;
  return row;
}

absl::StatusOr<Image> ReadOrSubstitute(const Samples& samples, int64_t wanted,
                                       const ImageInput::OnUnreadable& on_unreadable) {
  for (int64_t row = wanted, tried = 1;; ++tried) {
    absl::StatusOr<Image> image = ReadImage(samples.rows[row]);
    if (!on_unreadable || !IsUnreadable(image.status())) return image;
    on_unreadable(image.status());
    row = NextInFolder(samples, row);
    if (row == wanted) {
      return Refusal(image.status().message(), ". None of the ", tried,
                     " training images of its class can be read");
    }
  }
}

// Takes evenly spaced samples, so that every class gives its share. Those at the end would all be
// of the last classes.
Samples HoldOut(double fraction, Samples& training) {
  const int64_t total = std::ssize(training.rows);
  const int64_t taken = std::llround(fraction * static_cast<double>(total));
  Samples held_out = {.source = training.source};
  std::vector<ImageInput::Sample> kept;
  for (int64_t row = 0; row < total; ++row) {
    const bool take = (row + 1) * taken / total > row * taken / total;
    (take ? held_out.rows : kept).push_back(training.rows[row]);
  }
  training.rows = std::move(kept);
  return held_out;
}

// Starting a thread costs little beside decoding its images, so none is kept between reads.
template <typename Work>
void ShareAmongThreads(int64_t count, int64_t threads, Work work) {
  std::atomic<int64_t> next = 0;
  const auto take_turns = [&] {
    for (int64_t index = next++; index < count; index = next++) work(index);
  };
  std::vector<std::jthread> others;
  while (std::ssize(others) + 1 < std::min(threads, count)) {
    try {
      others.emplace_back(take_turns);
    } catch (const std::system_error&) {
      break;  // Fewer threads give the same result.
    }
  }
  take_turns();
}

}  // namespace

absl::StatusOr<ImageInput> ImageInput::Open(const proto::Input& input,
                                            const proto::Evaluation* evaluation,
                                            const std::filesystem::path& folder,
                                            ImageFolders& folders) {
  ImageInput images;
  images.dtype_ = static_cast<DType>(input.dtype());
  if (input.images().labels()) {
    TROUPE_RETURN_IF_ERROR(CheckLabels(input));
  } else {
    TROUPE_ASSIGN_OR_RETURN(images.transform_, ImageTransform::Create(input));
    images.turns_upright_ = input.images().exif_rotation();
    TROUPE_ASSIGN_OR_RETURN(images.threads_, ThreadsFor(input.images()));
  }
  TROUPE_ASSIGN_OR_RETURN(Listing listing, List(input.file(), folder, folders));
  std::set<std::string> classes;
  for (const ClassFolder* one : listing.classes) classes.insert(one->name);
  images.found_classes_.assign(classes.begin(), classes.end());
  images.Number(images.found_classes_);
  TROUPE_ASSIGN_OR_RETURN(images.training, SamplesOf(listing, classes));
  if (evaluation == nullptr) return images;

  if (evaluation->held_out_fraction() > 0) {
    images.held_out = HoldOut(evaluation->held_out_fraction(), images.training);
  } else {
    TROUPE_ASSIGN_OR_RETURN(listing, List(input.evaluation_file(), folder, folders));
    TROUPE_ASSIGN_OR_RETURN(images.held_out, SamplesOf(listing, classes));
  }
  return images;
}

void ImageInput::Number(const std::vector<std::string>& classes) {
  for (int32_t number = 0; number < std::ssize(classes); ++number) {
    numbers_[classes[number]] = number;
  }
}

Samples ImageInput::Readable(const Samples& samples, const OnUnreadable& on_unreadable) const {
  std::vector<absl::Status> statuses(samples.rows.size());
  ShareAmongThreads(std::ssize(statuses), threads_,
                    [&](int64_t row) { statuses[row] = ReadImage(samples.rows[row]).status(); });
  Samples readable = {.source = samples.source};
  for (size_t row = 0; row < statuses.size(); ++row) {
    IsUnreadable(statuses[row]) ? on_unreadable(statuses[row])
                                : readable.rows.push_back(samples.rows[row]);
  }
  return readable;
}

absl::Status ImageInput::Read(const Samples& samples, std::span<const Pick> picks,
                              const Region& region, const OnUnreadable& on_unreadable,
                              void* out) const {
  if (ElementCount(region.shape) == 0) return absl::OkStatus();
  if (reads_labels()) {
    const auto label = [&](const Pick& pick) {
      return numbers_.at(samples.rows[pick.row].folder->name);
    };
    if (dtype_ == DType::kI32) {
      std::ranges::transform(picks, static_cast<int32_t*>(out), label);
    } else {
      std::ranges::transform(picks, static_cast<int64_t*>(out), label);
    }
    return absl::OkStatus();
  }
  const int64_t row_size = ElementCount(std::span(region.shape).subspan(1));
  std::vector<absl::Status> statuses(picks.size());
  ShareAmongThreads(std::ssize(picks), threads_, [&](int64_t index) {
    absl::StatusOr<Image> image = ReadOrSubstitute(samples, picks[index].row, on_unreadable);
    if (image.ok() && turns_upright_) image = Upright(*std::move(image));
    statuses[index] = image.status();
    if (!image.ok()) return;
    transform_->Apply(*image, picks[index].draws, region,
                      static_cast<float*>(out) + (index * row_size));
  });
  for (const absl::Status& status : statuses) TROUPE_RETURN_IF_ERROR(status);
  return absl::OkStatus();
}

uint64_t ImageInput::Fingerprint(const Samples& samples) {
  constexpr size_t kOpened = 256;
  constexpr int64_t kBytesOfEach = 8192;
  uint64_t fingerprint = 0;
  for (size_t row = 0; row < samples.rows.size(); ++row) {
    const Sample& sample = samples.rows[row];
    std::string text = absl::StrCat(sample.folder->name, "/", sample.folder->images[sample.image]);
    if (row % (1 + (samples.rows.size() / kOpened)) == 0) {
      // A file that cannot be read is a matter for the step that needs it.
      const absl::StatusOr<InputFile> file = InputFile::Open(sample.path());
      absl::StrAppend(&text,
                      file.ok() ? file->Fingerprint(0, file->size(), kBytesOfEach).value_or(0) : 0);
    }
    fingerprint = XXH64(text.data(), text.size(), fingerprint);
  }
  return fingerprint;
}

}  // namespace troupe
