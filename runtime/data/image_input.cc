#include "runtime/data/image_input.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <map>
#include <system_error>
#include <thread>
#include <utility>

#include "runtime/cpu/threads.h"
#include "runtime/data/file_bytes.h"
#include "runtime/data/file_pattern.h"
#include "runtime/data/image_decoding.h"

namespace troupe {
namespace {

using Samples = ImageInput::Samples;
using ClassNumbers = std::map<std::string, int32_t>;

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

ClassNumbers NumberClasses(const Listing& listing) {
  ClassNumbers numbers;
  for (const ClassFolder* one : listing.classes) numbers[one->name] = 0;
  int32_t next = 0;
  for (auto& [name, number] : numbers) number = next++;
  return numbers;
}

absl::StatusOr<Samples> Label(const Listing& listing, const ClassNumbers& numbers) {
  Samples samples = {.source = listing.source};
  for (const ClassFolder* one : listing.classes) {
    const auto number = numbers.find(one->name);
    if (number == numbers.end()) {
      return Refusal(one->path.native(), ": the training data has no class '", one->name, "'");
    }
    for (int32_t image = 0; image < std::ssize(one->images); ++image) {
      samples.rows.push_back({one, image, number->second});
    }
  }
  return samples;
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
    TROUPE_ASSIGN_OR_RETURN(images.threads_, ThreadsFor(input.images()));
  }
  TROUPE_ASSIGN_OR_RETURN(Listing listing, List(input.file(), folder, folders));
  const ClassNumbers numbers = NumberClasses(listing);
  TROUPE_ASSIGN_OR_RETURN(images.training_, Label(listing, numbers));
  if (evaluation == nullptr) return images;

  if (evaluation->held_out_fraction() > 0) {
    images.held_out_ = HoldOut(evaluation->held_out_fraction(), images.training_);
  } else {
    TROUPE_ASSIGN_OR_RETURN(listing, List(input.evaluation_file(), folder, folders));
    TROUPE_ASSIGN_OR_RETURN(images.held_out_, Label(listing, numbers));
  }
  return images;
}

absl::Status ImageInput::ReadPixels(const Pick& pick, const Region& region, float* out) const {
  const ClassFolder& folder = *pick.sample.folder;
  const std::filesystem::path path = folder.path / folder.images[pick.sample.image];
  const absl::StatusOr<FileBytes> bytes = FileBytes::Map(path);
  const absl::StatusOr<Image> image = bytes.ok() ? DecodeImage(bytes->view()) : bytes.status();
  if (!image.ok()) return Annotate(image.status(), path.native());
  transform_->Apply(*image, pick.draws, region, out);
  return absl::OkStatus();
}

absl::Status ImageInput::Read(std::span<const Pick> picks, const Region& region, void* out) const {
  if (ElementCount(region.shape) == 0) return absl::OkStatus();
  if (!transform_) {
    const auto label = [](const Pick& pick) { return pick.sample.label; };
    if (dtype_ == DType::kI32) {
      std::ranges::transform(picks, static_cast<int32_t*>(out), label);
    } else {
      std::ranges::transform(picks, static_cast<int64_t*>(out), label);
    }
    return absl::OkStatus();
  }
  const int64_t row_size = ElementCount(std::span(region.shape).subspan(1));
  std::vector<absl::Status> statuses(picks.size());
  ShareAmongThreads(std::ssize(picks), threads_, [&](int64_t row) {
    statuses[row] = ReadPixels(picks[row], region, static_cast<float*>(out) + (row * row_size));
  });
  for (const absl::Status& status : statuses) TROUPE_RETURN_IF_ERROR(status);
  return absl::OkStatus();
}

}  // namespace troupe
