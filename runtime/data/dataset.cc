#include "runtime/data/dataset.h"

#include <algorithm>
#include <cstddef>
#include <span>
#include <utility>

#include "job/job.pb.h"
#include "runtime/data/data_files.h"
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
    while (count > 0 && status.ok()) {
      const int64_t column = first % input.row_size;
      const int64_t length = std::min(count, input.row_size - column);
      status = split.files.Read(split.first + row_start(first / input.row_size) + column, length,
                                input.dtype, next);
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
absl::Status ReadImages(const InputData& input, const Shape& whole, const Region& region, Pick pick,
                        void* out) {
  TROUPE_RETURN_IF_ERROR(Annotate(CheckRegion(whole, region), input.label));
  std::vector<ImageInput::Pick> picks;
  for (int64_t row = 0; row < region.shape[0]; ++row) picks.push_back(pick(region.start[0] + row));
  return Annotate(input.images->Read(picks, region, out), input.label);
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
  dataset->files_->vocabulary().Number();
  dataset->shift_windows_ = dataset->shuffle_ && CanShiftWindows(inputs);
  return dataset;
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
          data.images->training().rows[row],
          trains_ ? std::optional(SampleDraws(seed_, epoch, row)) : std::nullopt};
    };
    return ReadImages(data, data.step_shape, region, pick, out);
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
  if (data.images) {
    const auto pick = [&](int64_t row) {
      return ImageInput::Pick{data.images->held_out().rows[row]};
    };
    return ReadImages(data, data.held_out_shape, region, pick, out);
  }
  const auto row_start = [&](int64_t row) { return row * data.row_size; };
  return ReadRegion(data, data.held_out, data.held_out_shape, region, row_start, out);
}

int64_t Dataset::held_out_rows() const {
  return inputs_.empty() ? 0 : inputs_.front().held_out.rows;
}

int64_t Dataset::batches() const { return inputs_.empty() ? 1 : inputs_.front().batches(); }

std::optional<int64_t> Dataset::vocabulary(int input) const {
  if (inputs_[input].format != FileFormat::kCharacters) return std::nullopt;
  return files_->vocabulary().size();
}

std::vector<std::string> Dataset::characters(int input) const {
  if (inputs_[input].format != FileFormat::kCharacters) return {};
  return files_->vocabulary().Characters();
}

}  // namespace troupe
