#include "runtime/data/dataset.h"

#include <xxhash.h>

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <map>
#include <span>
#include <utility>

#include "base/list_of.h"
#include "base/utf8.h"
#include "job/job.pb.h"
#include "runtime/data/data_files.h"
#include "runtime/data/data_notices.h"
#include "runtime/data/input_data.h"
#include "runtime/data/shuffle.h"
#include "runtime/data/stored_array.h"

namespace troupe {
namespace {

// Refuses inputs whose samples would not pair up.
absl::Status CheckAligned(const InputData& a, const InputData& b, bool shuffle) {
  const auto differ = [&](Split InputData::* split, int64_t in_a, int64_t in_b, const char* unit,
                          const char* rule) {
    return Refusal(a.label, " (", (a.*split).source, ") has ", in_a, " ", unit, ", but ", b.label,
                   " (", (b.*split).source, ") has ", in_b, "; ", rule);
  };
  if (a.batches() != b.batches()) {
    return differ(&InputData::training, a.batches(), b.batches(), "batches",
                  "every input needs the same number");
  }
  if (shuffle && a.training.rows != b.training.rows) {
    return differ(&InputData::training, a.training.rows, b.training.rows, "rows",
                  "inputs that are shuffled together need the same number");
  }
  if (a.held_out.rows != b.held_out.rows) {
    return differ(&InputData::held_out, a.held_out.rows, b.held_out.rows, "held-out rows",
                  "every input needs the same number");
  }
  return absl::OkStatus();
}

// Images give up evenly spaced rows, and other inputs their last ones.
absl::Status CheckHeldOutAlike(const InputData& a, const InputData& b, double fraction) {
  if (fraction == 0 || a.images.has_value() == b.images.has_value()) return absl::OkStatus();
  return Refusal("held_out_fraction would take different rows from ", a.label, " and ", b.label,
                 ", as only one reads images; give each input an evaluation_file");
}

// Shifting keeps the inputs' windows paired only if all are cut alike.
bool CanShiftWindows(const std::vector<InputData>& inputs) {
  return std::ranges::all_of(inputs, [&](const InputData& input) {
    return input.format != FileFormat::kRows && input.row_size == inputs.front().row_size &&
           input.training.spare == inputs.front().training.spare;
  });
}

// Reads `region` of a tensor of shape `whole`, whose row r starts at element row_start(r) of
// `split`.
template <typename RowStart>
absl::Status ReadRegion(const InputData& input, const Split& split, const Shape& whole,
                        const Region& region, RowStart row_start, void* out) {
  absl::Status status = CheckRegion(whole, region);
  if (!status.ok()) return Annotate(status, input.label);
  auto* next = static_cast<std::byte*>(out);
  const auto read_run = [&](int64_t first, int64_t count) {
    if (count == 0) return;
    int64_t following = row_start(first / input.row_size) + first % input.row_size;
    while (count > 0 && status.ok()) {
      const int64_t start = following;
      int64_t length = std::min(count, input.row_size - first % input.row_size);
      // Rows that follow one another take one read, as a read costs more than a short row does.
      for (; length < count; length = std::min(count, length + input.row_size)) {
        following = row_start((first + length) / input.row_size);
        if (following != start + length) break;
      }
      status = split.files.Read(split.first + start, length, input.dtype, next);
      first += length;
      count -= length;
      next += length * SizeOf(input.dtype);
    }
  };
  if (ElementCount(std::span(region.shape).subspan(1)) == input.row_size) {
    // The usual case, spared ForEachRun's allocation.
    read_run(region.start.front() * input.row_size, ElementCount(region.shape));
  } else {
    ForEachRun(whole, region, read_run);
  }
  return Annotate(status, input.label);
}

// The same for images, where row r is pick(r).
template <typename Pick>
absl::Status ReadImages(const InputData& input, const ImageInput::Samples& samples,
                        const Shape& whole, const Region& region, Pick pick,
                        const ImageInput::OnUnreadable& on_unreadable, void* out) {
  TROUPE_RETURN_IF_ERROR(Annotate(CheckRegion(whole, region), input.label));
  std::vector<ImageInput::Pick> picks;
  picks.reserve(region.shape[0]);
  for (int64_t row = 0; row < region.shape[0]; ++row) picks.push_back(pick(region.start[0] + row));
  return Annotate(input.images->Read(samples, picks, region, on_unreadable, out), input.label);
}

absl::StatusOr<std::vector<uint64_t>> FingerprintsOf(const std::vector<InputData>& inputs) {
  std::map<const DataFile*, uint64_t> of_files;
  for (const InputData& input : inputs) {
    for (const Split* split : {&input.training, &input.held_out}) {
      for (const DataFile* file : split->files.files()) of_files[file] = 0;
    }
  }
  for (auto& [file, fingerprint] : of_files) {
    constexpr int64_t kLeastBudget = 1024;
    const absl::StatusOr<uint64_t> sampled = file->bytes.Fingerprint(
        0, file->bytes.size(), std::max(kLeastBudget, kFingerprintBytes / std::ssize(of_files)));
    if (!sampled.ok()) return Annotate(sampled.status(), file->path);
    fingerprint = *sampled;
  }
  std::vector<uint64_t> fingerprints;
  for (const InputData& input : inputs) {
    std::vector<uint64_t> parts;
    for (const Split* split : {&input.training, &input.held_out}) {
      for (const DataFile* file : split->files.files()) parts.push_back(of_files[file]);
    }
    if (input.images) {
      parts = {ImageInput::Fingerprint(input.images->training),
               ImageInput::Fingerprint(input.images->held_out)};
    }
    fingerprints.push_back(XXH64(parts.data(), parts.size() * sizeof(uint64_t), 0));
  }
  return fingerprints;
}

// Says what `numbered` has beyond the first `known`, or else that its numbers are not the sorted
// ones. `kind` is a plural.
std::string AdoptionNotice(const std::vector<std::string>& found,
                           const std::vector<std::string>& numbered, size_t known,
                           std::string_view kind, const std::string& source) {
  if (numbered == found && known == found.size()) return "";
  std::vector<std::string> added;
  for (const std::string& name : std::span(numbered).subspan(known)) {
    added.push_back(absl::StrCat("'", Printable(name), "'"));
  }
  return absl::StrCat(
      kind, " keep the numbers that they have in ", source,
      added.empty() ? ""
                    : absl::StrCat(", and new ones are numbered from ", known, ": ", ListOf(added)),
      ". --renumber numbers them afresh");
}

}  // namespace

Dataset::Dataset()
    : files_(std::make_unique<DataFiles>()), image_folders_(std::make_unique<ImageFolders>()) {}
Dataset::~Dataset() = default;

absl::StatusOr<std::unique_ptr<Dataset>> Dataset::Open(const proto::Job& job,
                                                       const std::filesystem::path& folder) {
  std::unique_ptr<Dataset> dataset(new Dataset());
  dataset->seed_ = job.seed();
  dataset->trains_ = job.has_train();
  dataset->shuffle_ = job.train().shuffle();
  const proto::Evaluation* evaluation = job.has_evaluation() ? &job.evaluation() : nullptr;
  if (evaluation != nullptr && job.input().empty()) {
    return Refusal("evaluation needs held-out data, but the job has no inputs");
  }
  std::vector<InputData>& inputs = dataset->inputs_;
  for (const proto::Input& input : job.input()) {
    TROUPE_ASSIGN_OR_RETURN(
        InputData data,
        OpenInputData(input, evaluation, folder, *dataset->files_, *dataset->image_folders_));
    inputs.push_back(std::move(data));
    TROUPE_RETURN_IF_ERROR(
        CheckHeldOutAlike(inputs.front(), inputs.back(), job.evaluation().held_out_fraction()));
    TROUPE_RETURN_IF_ERROR(CheckAligned(inputs.front(), inputs.back(), dataset->shuffle_));
  }
  if (job.skip_unreadable_images()) TROUPE_RETURN_IF_ERROR(dataset->SkipUnreadableImages(job));
  Vocabulary& vocabulary = dataset->files_->vocabulary();
  dataset->numbering_.characters = vocabulary.Found();
  vocabulary.Number(dataset->numbering_.characters);
  for (const InputData& input : inputs) {
    if (!input.images || !input.images->reads_labels()) continue;
    dataset->numbering_.classes[input.name] = input.images->found_classes();
  }
  dataset->shift_windows_ = dataset->shuffle_ && CanShiftWindows(inputs);
  return dataset;
}

// Training takes another image in place of one that it cannot read. That would falsify a held-out
// loss or the outputs of a job that does not train, so their images are tried now and left out.
absl::Status Dataset::SkipUnreadableImages(const proto::Job& job) {
  const auto reads_same_folders = [&](const proto::Input& input) {
    return input.has_images() && std::ranges::equal(input.file(), job.input(0).file()) &&
           std::ranges::equal(input.evaluation_file(), job.input(0).evaluation_file());
  };
  if (!std::ranges::all_of(job.input(), reads_same_folders)) {
    return Refusal("skip_unreadable_images needs every input to read the same folders of images; ",
                   "otherwise the rows would no longer pair up");
  }
  const auto pixels = std::ranges::find_if(
      inputs_, [](const InputData& input) { return !input.images->reads_labels(); });
  if (pixels == inputs_.end()) return absl::OkStatus();
  skips_unreadable_images_ = true;
  const auto part = trains_ ? &ImageInput::held_out : &ImageInput::training;
  const ImageInput::Samples readable = pixels->images->Readable(
      (*pixels->images).*part, [this](const absl::Status& reason) { NoteUnreadable(reason); });
  for (InputData& input : inputs_) {
    (*input.images).*part = readable;
    TROUPE_RETURN_IF_ERROR(Annotate(input.CountImages(job.has_evaluation()), input.label));
  }
  return absl::OkStatus();
}

void Dataset::NoteUnreadable(const absl::Status& reason) const {
  const std::scoped_lock lock(mutex_);
  unreadable_images_.emplace(reason.message());
}

std::set<std::string> Dataset::unreadable_images() const {
  const std::scoped_lock lock(mutex_);
  return unreadable_images_;
}

absl::Status Dataset::ReadTraining(int input, int64_t step, const Region& region, void* out) const {
  const InputData& data = inputs_[input];
  const Split& split = data.training;
  const int64_t epoch = step / batches();
  const int64_t first_position = step % batches() * data.step_shape.front();
  const auto row_of = [&](int64_t row_in_batch) {
    const int64_t position = first_position + row_in_batch;
    return shuffle_ ? ShuffledRow(seed_, epoch, split.rows, position) : position;
  };
  if (data.images) {
    const auto pick = [&](int64_t row_in_batch) {
      const int64_t row = row_of(row_in_batch);
      return ImageInput::Pick{
          row, trains_ ? std::optional(SampleDraws(seed_, epoch, row)) : std::nullopt};
    };
    ImageInput::OnUnreadable on_unreadable;
    if (skips_unreadable_images_ && trains_) {
      on_unreadable = [this](const absl::Status& reason) { NoteUnreadable(reason); };
    }
    return ReadImages(data, data.images->training, data.step_shape, region, pick, on_unreadable,
                      out);
  }
  const int64_t phase = shift_windows_ ? WindowPhase(seed_, epoch, data.row_size) : 0;
  // The last window shifts only as far as there are tokens.
  const int64_t latest_start = ((split.rows - 1) * data.row_size) + split.spare;
  const auto row_start = [&](int64_t row_in_batch) {
    return std::min((row_of(row_in_batch) * data.row_size) + phase, latest_start);
  };
  return ReadRegion(data, split, data.step_shape, region, row_start, out);
}

absl::Status Dataset::ReadHeldOut(int input, const Region& region, void* out) const {
  const InputData& data = inputs_[input];
  Shape whole = data.step_shape;
  whole.front() = data.held_out.rows;
  if (data.images) {
    const auto pick = [](int64_t row) { return ImageInput::Pick{row}; };
    return ReadImages(data, data.images->held_out, whole, region, pick, nullptr, out);
  }
  const auto row_start = [&](int64_t row) { return row * data.row_size; };
  return ReadRegion(data, data.held_out, whole, region, row_start, out);
}

int64_t Dataset::training_rows(int input) const { return inputs_[input].training.rows; }

int64_t Dataset::held_out_rows() const {
  return inputs_.empty() ? 0 : inputs_.front().held_out.rows;
}

int64_t Dataset::batches() const { return inputs_.empty() ? 1 : inputs_.front().batches(); }

std::vector<std::string> Dataset::Notices(int64_t steps) const {
  std::vector<std::string> notices = image_folders_->notices();
  std::ranges::move(DataNotices(inputs_, shuffle_, steps), std::back_inserter(notices));
  return notices;
}

absl::StatusOr<std::vector<uint64_t>> Dataset::Fingerprints() const {
  const std::scoped_lock lock(mutex_);
  if (!fingerprints_) fingerprints_ = FingerprintsOf(inputs_);
  return *fingerprints_;
}

std::vector<std::string> Dataset::Adopt(const Numbering& stored, const std::string& source) {
  const std::scoped_lock lock(mutex_);
  if (adoption_notices_) return *adoption_notices_;
  std::vector<std::string> notices = {AdoptCharacters(stored, source)};
  for (InputData& input : inputs_) notices.push_back(AdoptClasses(input, stored, source));
  std::erase(notices, "");
  return adoption_notices_.emplace(std::move(notices));
}

std::string Dataset::AdoptCharacters(const Numbering& stored, const std::string& source) {
  const std::vector<std::string> found = numbering_.characters;
  if (found.empty() || stored.characters.empty()) return "";
  numbering_.characters = Extended(stored.characters, found);
  files_->vocabulary().Number(numbering_.characters);
  return AdoptionNotice(found, numbering_.characters, stored.characters.size(), "characters",
                        source);
}

std::string Dataset::AdoptClasses(InputData& input, const Numbering& stored,
                                  const std::string& source) {
  const std::vector<std::string>* const known = stored.ClassesOf(input.name);
  if (!input.images || !input.images->reads_labels() || known == nullptr) return "";
  const std::vector<std::string>& found = input.images->found_classes();
  const std::vector<std::string> numbered = Extended(*known, found);
  // With no class in common this is a new task, whose classifier starts again.
  if (numbered.size() == known->size() + found.size()) {
    return absl::StrCat(input.label, ": ", source, " was trained on other classes (",
                        ListOf(*known), "), so these are numbered afresh");
  }
  input.images->Number(numbered);
  numbering_.classes[input.name] = numbered;
  return AdoptionNotice(found, numbered, known->size(), "classes", source);
}

std::optional<int64_t> Dataset::vocabulary(int input) const {
  if (inputs_[input].format != FileFormat::kCharacters) return std::nullopt;
  return std::ssize(numbering_.characters);
}

absl::StatusOr<std::shared_ptr<Dataset>> SharedDataset::Open(const proto::Job& job,
                                                             const std::filesystem::path& folder) {
  std::call_once(once_, [&] { dataset_ = Dataset::Open(job, folder); });
  return dataset_;
}

}  // namespace troupe
