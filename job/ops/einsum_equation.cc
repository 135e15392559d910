#include "job/ops/einsum_equation.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"

namespace troupe {
namespace {

constexpr std::string_view kEllipsis = "...";
constexpr std::string_view kArrow = "->";

// The labels of an operand or of the output, as positions in the text.
using Subscripts = std::vector<size_t>;

class Parser {
 public:
  Parser(std::string_view text, std::span<const Shape> shapes) : text_(text), shapes_(shapes) {}

  absl::StatusOr<Equation> Run() && {
    TROUPE_RETURN_IF_ERROR(SplitIntoTerms());
    if (operands_.size() != shapes_.size()) {
      return Refusal(Quoted(), " has ", operands_.size(),
                     operands_.size() == 1 ? " operand" : " operands", ", but the op has ",
                     shapes_.size());
    }
    for (size_t operand = 0; operand < operands_.size(); ++operand) {
      TROUPE_RETURN_IF_ERROR(LabelOperand(operands_[operand], shapes_[operand]));
    }
    if (output_) {
      TROUPE_RETURN_IF_ERROR(LabelOutput(*output_));
    } else {
      InferOutput();
    }
    return std::move(equation_);
  }

 private:
  std::string Quoted() const { return absl::StrCat("\"", absl::CHexEscape(text_), "\""); }
  bool IsAt(size_t position, std::string_view token) const {
    return text_.substr(position).starts_with(token);
  }

  template <typename... Parts>
  absl::Status RefuseAt(size_t position, const Parts&... parts) const {
    const std::string_view token = IsAt(position, kEllipsis) ? kEllipsis
                                   : IsAt(position, kArrow)  ? kArrow
                                                             : text_.substr(position, 1);
    return Refusal("'", absl::CHexEscape(token), "' at character ", position + 1, " of ", Quoted(),
                   " ", parts...);
  }

  bool HasEllipsis(const Subscripts& term) const {
    return std::ranges::any_of(term, [&](size_t position) { return IsAt(position, kEllipsis); });
  }

  absl::Status SplitIntoTerms() {
    for (size_t position = 0; position < text_.size(); ++position) {
      Subscripts& term = output_ ? *output_ : operands_.back();
      if (absl::ascii_isalpha(text_[position])) {
        term.push_back(position);
      } else if (IsAt(position, kEllipsis)) {
        if (HasEllipsis(term)) return RefuseAt(position, "is its term's second ellipsis");
        term.push_back(position);
        position += kEllipsis.size() - 1;
      } else if (IsAt(position, kArrow)) {
        if (output_) return RefuseAt(position, "is the second arrow");
        output_.emplace();
        position += kArrow.size() - 1;
      } else if (text_[position] == ',') {
        if (output_) return RefuseAt(position, "starts a second output");
        operands_.emplace_back();
      } else if (text_[position] != ' ') {
        return RefuseAt(position, "must be a letter, ',', '...' or '->'");
      }
    }
    return absl::OkStatus();
  }

  // Numbered from the right, where broadcasting aligns them.
  static std::string EllipsisLabels(size_t axes) {
    std::string labels;
    while (axes > 0) labels += static_cast<char>('0' + --axes);
    return labels;
  }

  absl::Status LabelOperand(const Subscripts& term, const Shape& shape) {
    const size_t letters = term.size() - (HasEllipsis(term) ? 1 : 0);
    if (letters > shape.size()) {
      return RefuseAt(term.back(), "ends ", letters, letters == 1 ? " label" : " labels",
                      " for an operand of shape ", ToString(shape));
    }
    if (letters < shape.size() && !HasEllipsis(term)) {
      return Refusal("operand ", equation_.operands.size() + 1, " of ", Quoted(), " has ", letters,
                     letters == 1 ? " label" : " labels", ", but its shape is ", ToString(shape));
    }
    ellipsis_axes_ = std::max(ellipsis_axes_, shape.size() - letters);
    std::string& labels = equation_.operands.emplace_back();
    for (const size_t position : term) {
      for (const char label : LabelsAt(position, shape.size() - letters)) {
        const int64_t size = shape[labels.size()];
        if (const size_t twin = labels.find(label);
            twin != std::string::npos && shape[twin] != size) {
          return RefuseAt(position, "takes a diagonal of ", ToString(shape), ", but has sizes ",
                          shape[twin], " and ", size);
        }
        int64_t& known = equation_.sizes.emplace(label, size).first->second;
        if (known == 1) known = size;
        if (size != 1 && size != known) {
          return RefuseAt(position, "has size ", size, " in ", ToString(shape), ", but ", known,
                          " in an earlier operand");
        }
        labels += label;
      }
    }
    return absl::OkStatus();
  }

  std::string LabelsAt(size_t position, size_t ellipsis_axes) const {
    return IsAt(position, kEllipsis) ? EllipsisLabels(ellipsis_axes)
                                     : std::string(1, text_[position]);
  }

  absl::Status LabelOutput(const Subscripts& term) {
    for (const size_t position : term) {
      for (const char label : LabelsAt(position, ellipsis_axes_)) {
        if (!equation_.sizes.contains(label)) return RefuseAt(position, "is in no operand");
        if (equation_.output.find(label) != std::string::npos) {
          return RefuseAt(position, "is in the output twice");
        }
        equation_.output += label;
      }
    }
    return absl::OkStatus();
  }

  void InferOutput() {
    equation_.output = EllipsisLabels(ellipsis_axes_);
    for (const auto& [label, size] : equation_.sizes) {
      if (std::ranges::count(text_, label) == 1) equation_.output += label;
    }
  }

  const std::string_view text_;
  const std::span<const Shape> shapes_;
  std::vector<Subscripts> operands_ = {Subscripts()};
  std::optional<Subscripts> output_;
  size_t ellipsis_axes_ = 0;  // The most that any operand has.
  Equation equation_;
};

}  // namespace

Shape Equation::ShapeOf(std::string_view labels) const {
  Shape shape;
  for (const char label : labels) shape.push_back(sizes.at(label));
  return shape;
}

absl::StatusOr<Equation> ParseEquation(std::string_view text, std::span<const Shape> shapes) {
  return Parser(text, shapes).Run();
}

}  // namespace troupe
