#include "runtime/data/input_data.h"

#include <cmath>
#include <span>
#include <string_view>

#include "runtime/data/file_pattern.h"

namespace troupe {
namespace {

absl::StatusOr<FileFormat> FormatOf(const proto::Input& input) {
  if (!input.has_tokens()) return FileFormat::kRows;
  if (input.shape_size() != 2 || input.shape(1) < 1) {
    return Refusal("an input of tokens needs the shape [batch, time], not ",
                   ToString(input.shape()));
  }
  switch (input.tokens().format()) {
    case proto::Tokens::CHARACTERS:
      return FileFormat::kCharacters;
    case proto::Tokens::BYTES:
      return FileFormat::kBytes;
    case proto::Tokens::UINT16:
      return FileFormat::kUint16;
    case proto::Tokens::UINT32:
      return FileFormat::kUint32;
    case proto::Tokens::LLMC:
      return FileFormat::kLlmc;
    default:
      return Refusal("unknown token format ", static_cast<int>(input.tokens().format()));
  }
}

absl::Status CheckHeldOutChoice(const proto::Input& input, double fraction) {
  if (std::isnan(fraction) || fraction < 0 || fraction >= 1) {
    return Refusal("held_out_fraction must be above 0 and below 1, not ", fraction);
  }
  if (fraction > 0 && !input.evaluation_file().empty()) {
    return Refusal("has an evaluation_file, and the job a held_out_fraction; keep one of the two");
  }
  if (fraction == 0 && input.evaluation_file().empty()) {
    return Refusal("has no held-out data to evaluate; give it an evaluation_file, or set ",
                   "evaluation.held_out_fraction");
  }
  return absl::OkStatus();
}

absl::Status CheckRowSize(const InputData& data, const DataFile& file) {
  const std::span row = std::span(file.shape).subspan(1);
  if (data.format != FileFormat::kRows || ElementCount(row) == data.row_size) {
    return absl::OkStatus();
  }
  return Refusal(file.path, ": has shape ", ToString(file.shape), ", so rows of ",
                 ElementCount(row), " values, but the input's shape ", ToString(data.step_shape),
                 " needs rows of ", data.row_size);
}

absl::StatusOr<FileSequence> OpenSequence(
    const InputData& data, const google::protobuf::RepeatedPtrField<std::string>& patterns,
    const std::filesystem::path& folder, DataFiles& files) {
  FileSequence sequence;
  for (const std::string& pattern : patterns) {
    TROUPE_ASSIGN_OR_RETURN(const auto paths, ExpandFilePattern(pattern, folder));
    for (const std::filesystem::path& path : paths) {
      TROUPE_ASSIGN_OR_RETURN(const DataFile* file, files.Open(path, data.format));
      TROUPE_RETURN_IF_ERROR(CheckRowSize(data, *file));
      sequence.Append(*file);
    }
  }
  return sequence;
}

// The split of `length` rows or tokens from number `start`, which must give `least_rows` rows.
absl::StatusOr<Split> Cut(const proto::Input& input, int64_t row_size, const FileSequence& files,
                          int64_t start, int64_t length, int64_t least_rows, std::string_view use) {
  const auto too_few = [&](std::string_view unit, int64_t least) {
    return Refusal(files.Describe(), ": too few ", unit, " for ", use, ": it gets ", length, " of ",
                   files.length(), ", and needs at least ", least);
  };
  if (!input.has_tokens()) {
    if (length < least_rows) return too_few("rows", least_rows);
    return Split{
        .source = files.Describe(), .files = files, .rows = length, .first = start * row_size};
  }
  // The last token is only ever a label, so that ids and labels have the same windows.
  if (length <= least_rows * row_size) return too_few("tokens", (least_rows * row_size) + 1);
  return Split{.source = files.Describe(),
               .files = files,
               .rows = (length - 1) / row_size,
               .first = start + (input.tokens().next() ? 1 : 0),
               .spare = (length - 1) % row_size};
}

absl::StatusOr<Split> SplitOf(const ImageInput::Samples& samples, int64_t least_rows,
                              std::string_view use) {
  const int64_t rows = std::ssize(samples.rows);
  if (rows >= least_rows) return Split{.source = samples.source, .rows = rows};
  return Refusal(samples.source, ": too few images for ", use, ": it gets ", rows,
                 ", and needs at least ", least_rows);
}

absl::Status FillImages(const proto::Input& input, const proto::Evaluation* evaluation,
                        const std::filesystem::path& folder, ImageFolders& folders,
                        InputData& data) {
  if (input.has_tokens()) return Refusal("has both `tokens` and `images`; keep one of the two");
  TROUPE_ASSIGN_OR_RETURN(data.images, ImageInput::Open(input, evaluation, folder, folders));
  return data.CountImages(evaluation != nullptr);
}

absl::Status Fill(const proto::Input& input, const proto::Evaluation* evaluation,
                  const std::filesystem::path& folder, DataFiles& files, ImageFolders& folders,
                  InputData& data) {
  const double fraction = evaluation == nullptr ? 0 : evaluation->held_out_fraction();
  if (input.file().empty()) return Refusal("names no file to read");
  if (evaluation != nullptr) TROUPE_RETURN_IF_ERROR(CheckHeldOutChoice(input, fraction));
  if (input.has_images()) return FillImages(input, evaluation, folder, folders, data);
  TROUPE_ASSIGN_OR_RETURN(data.format, FormatOf(input));
  TROUPE_ASSIGN_OR_RETURN(const int64_t step_size, CheckedElementCount(data.step_shape));
  data.row_size = step_size / input.shape(0);

  TROUPE_ASSIGN_OR_RETURN(FileSequence sequence, OpenSequence(data, input.file(), folder, files));
  int64_t kept =
      sequence.length() - std::llround(fraction * static_cast<double>(sequence.length()));
  TROUPE_ASSIGN_OR_RETURN(data.training,
                          Cut(input, data.row_size, sequence, 0, kept, input.shape(0), "a batch"));
  if (evaluation == nullptr) return absl::OkStatus();

  if (fraction == 0) {
    TROUPE_ASSIGN_OR_RETURN(sequence, OpenSequence(data, input.evaluation_file(), folder, files));
    kept = 0;
  }
  TROUPE_ASSIGN_OR_RETURN(data.held_out, Cut(input, data.row_size, sequence, kept,
                                             sequence.length() - kept, 1, "evaluation"));
  return absl::OkStatus();
}

}  // namespace

absl::Status InputData::CountImages(bool evaluates) {
  TROUPE_ASSIGN_OR_RETURN(training, SplitOf(images->training, step_shape.front(), "a batch"));
  if (!evaluates) return absl::OkStatus();
  TROUPE_ASSIGN_OR_RETURN(held_out, SplitOf(images->held_out, 1, "evaluation"));
  return absl::OkStatus();
}

absl::StatusOr<InputData> OpenInputData(const proto::Input& input,
                                        const proto::Evaluation* evaluation,
                                        const std::filesystem::path& folder, DataFiles& files,
                                        ImageFolders& folders) {
  InputData data = {.name = input.name(),
                    .label = absl::StrCat("input '", input.name(), "'"),
                    .dtype = static_cast<DType>(input.dtype()),
                    .step_shape = {input.shape().begin(), input.shape().end()}};
  TROUPE_RETURN_IF_ERROR(
      Annotate(Fill(input, evaluation, folder, files, folders, data), data.label));
  return data;
}

}  // namespace troupe
