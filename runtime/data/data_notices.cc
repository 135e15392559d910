#include "runtime/data/data_notices.h"

#include <algorithm>
#include <set>

namespace troupe {
namespace {

// The number of elements before each boundary between two axes of a row.
std::set<int64_t> Boundaries(const Shape& shape) {
  std::set<int64_t> products = {1};
  int64_t product = 1;
  for (const int64_t size : std::span(shape).subspan(1)) products.insert(product *= size);
  return products;
}

// Flattening [28, 28] to [784], or the reverse, keeps the meaning of every element. Reading
// [32, 32, 3] as [3, 32, 32] does not.
std::string RowShapeNotice(const InputData& input) {
  if (input.format != FileFormat::kRows) return "";
  const std::set<int64_t> wanted = Boundaries(input.step_shape);
  for (const Split* split : {&input.training, &input.held_out}) {
    for (const DataFile* file : split->files.files()) {
      const std::set<int64_t> stored = Boundaries(file->shape);
      if (std::ranges::includes(wanted, stored) || std::ranges::includes(stored, wanted)) continue;
      return absl::StrCat(input.label, ": warning: ", file->path, " has rows of shape ",
                          ToString(std::span(file->shape).subspan(1)), ", which are read as ",
                          ToString(std::span(input.step_shape).subspan(1)),
                          " without being transposed, and that scrambles them. Declare the "
                          "stored shape, and use a transpose op");
    }
  }
  return "";
}

std::string PairingNotice(const InputData& first, const InputData& other) {
  const bool are_tokens = first.format != FileFormat::kRows && other.format != FileFormat::kRows;
  if (first.step_shape.front() != other.step_shape.front() ||
      (are_tokens && first.row_size != other.row_size) ||
      first.training.rows == other.training.rows) {
    return "";
  }
  return absl::StrCat("warning: ", first.label, " (", first.training.source, ") has ",
                      first.training.rows, " rows, but ", other.label, " (", other.training.source,
                      ") has ", other.training.rows,
                      ". They are paired from the first, which is wrong if a row is missing");
}

std::string LeftOverNotice(const InputData& input, bool shuffle, int64_t steps) {
  const int64_t batch = input.step_shape.front();
  const int64_t left = input.training.rows % batch;
  // Shuffled windows move about in their text, and so reach all of it.
  if (left == 0 || steps < input.batches() || (shuffle && input.format != FileFormat::kRows)) {
    return "";
  }
  if (shuffle) {
    return absl::StrCat("each epoch leaves out ", left, " of the ", input.training.rows,
                        " rows, chosen anew, because the last batch of ", batch, " is not full");
  }
  return absl::StrCat("the last ", left, " of the ", input.training.rows, " rows ",
                      left == 1 ? "is" : "are", " never read, because the last batch of ", batch,
                      " is not full");
}

}  // namespace

std::vector<std::string> DataNotices(std::span<const InputData> inputs, bool shuffle,
                                     int64_t steps) {
  std::vector<std::string> notices;
  for (const InputData& input : inputs) {
    notices.push_back(RowShapeNotice(input));
    notices.push_back(PairingNotice(inputs.front(), input));
  }
  if (!inputs.empty()) notices.push_back(LeftOverNotice(inputs.front(), shuffle, steps));
  std::erase(notices, "");
  return notices;
}

}  // namespace troupe
