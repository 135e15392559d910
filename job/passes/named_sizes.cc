#include "job/passes/named_sizes.h"

#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

#include "absl/numeric/int128.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/nearest.h"

namespace troupe {
namespace {

namespace protobuf = google::protobuf;

using Sizes = std::map<std::string, int64_t, std::less<>>;
using Number = absl::StatusOr<int64_t>;

bool IsNameLetter(char letter) { return absl::ascii_isalnum(letter) || letter == '_'; }

Number Narrow(absl::int128 value) {
  if (value >= std::numeric_limits<int64_t>::min() && value <= std::numeric_limits<int64_t>::max())
    return static_cast<int64_t>(value);
  return Refusal("a number needs more than 64 bits");
}

// As Python divides.
Number Apply(std::string_view sign, absl::int128 a, absl::int128 b) {
  if (sign == "+") return Narrow(a + b);
  if (sign == "-") return Narrow(a - b);
  if (sign == "*") return Narrow(a * b);
  if (sign == "//" || sign == "%") {
    if (b == 0) return Refusal("it divides by 0");
    const absl::int128 quotient = a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
    return Narrow(sign == "%" ? a - quotient * b : quotient);
  }
  if (sign == "!=") return a != b ? 1 : 0;
  // Any other comparison holds if its sign has the character for how the two compare.
  const char order = a == b ? '=' : (a < b ? '<' : '>');
  return sign.find(order) != std::string_view::npos ? 1 : 0;
}

// Evaluates as it reads, by recursive descent.
class Parser {
 public:
  Parser(std::string_view text, const Sizes& sizes) : rest_(text), sizes_(sizes) {}

  Number Whole() && {
    TROUPE_ASSIGN_OR_RETURN(const int64_t value, Binary(0));
    if (!absl::StripAsciiWhitespace(rest_).empty()) return Unexpected();
    return value;
  }

 private:
  static constexpr int kLevels = 3;
  static constexpr int kMostDepth = 64;

  // From the loosest binding to the tightest. A sign comes before those that it starts with.
  static std::vector<std::string_view> SignsOf(int level) {
    if (level == 0) return {"==", "!=", "<=", ">=", "<", ">"};
    if (level == 1) return {"+", "-"};
    return {"*", "//", "%"};
  }

  bool Take(std::string_view sign) {
    rest_ = absl::StripLeadingAsciiWhitespace(rest_);
    return absl::ConsumePrefix(&rest_, sign);
  }
  absl::Status Unexpected() const {
    return rest_.empty() ? Refusal("it ends too early") : Refusal("cannot read '", rest_, "'");
  }

  Number Binary(int level) {
    if (level == kLevels) return Operand();
    TROUPE_ASSIGN_OR_RETURN(int64_t value, Binary(level + 1));
    const std::vector<std::string_view> signs = SignsOf(level);
    for (;;) {
      const auto sign = std::ranges::find_if(signs, std::bind_front(&Parser::Take, this));
      if (sign == signs.end()) return value;
      TROUPE_ASSIGN_OR_RETURN(const int64_t other, Binary(level + 1));
      TROUPE_ASSIGN_OR_RETURN(value, Apply(*sign, value, other));
      if (level == 0) return value;  // In Python `a < b < c` means something else.
    }
  }

  Number Before(std::string_view closing) {
    TROUPE_ASSIGN_OR_RETURN(const int64_t value, Binary(0));
    if (!Take(closing)) return Unexpected();
    return value;
  }

  Number Operand() {
    if (++depth_ > kMostDepth) return Refusal("it nests more than ", kMostDepth, " deep");
    Number value = Atom();
    --depth_;
    return value;
  }

  Number Atom() {
    if (Take("(")) return Before(")");
    if (Take("-")) {
      TROUPE_ASSIGN_OR_RETURN(const int64_t value, Operand());
      return Apply("-", 0, value);
    }
    const std::string_view word(rest_.begin(), std::ranges::find_if_not(rest_, IsNameLetter));
    if (word.empty()) return Unexpected();
    rest_.remove_prefix(word.size());
    if ((word == "min" || word == "max") && Take("(")) {
      TROUPE_ASSIGN_OR_RETURN(const int64_t a, Before(","));
      TROUPE_ASSIGN_OR_RETURN(const int64_t b, Before(")"));
      return word == "min" ? std::min(a, b) : std::max(a, b);
    }
    if (int64_t value = 0; absl::SimpleAtoi(word, &value)) return value;
    if (const auto size = sizes_.find(word); size != sizes_.end()) return size->second;
    std::vector<std::string> known;
    for (const auto& [name, size] : sizes_) known.push_back(name);
    return Refusal("no input names a size '", word, "'", SuggestNearest(word, known));
  }

  std::string_view rest_;
  const Sizes& sizes_;
  int depth_ = 0;
};

}  // namespace

absl::Status NamedSizes::Add(const proto::Input& input, const Shape& shape) {
  if (input.axis_names_size() > std::ssize(shape))
    return Refusal("has ", input.axis_names_size(), " axis_names for shape ", ToString(shape));
  for (int axis = 0; axis < input.axis_names_size(); ++axis) {
    const std::string& name = input.axis_names(axis);
    if (name.empty()) continue;
    if (!std::ranges::all_of(name, IsNameLetter) || absl::ascii_isdigit(name[0]))
      return Refusal("the axis name '", name, "' must be a letter and then letters, digits or _");
    const int64_t known = sizes_.emplace(name, shape[axis]).first->second;
    if (known == shape[axis]) continue;
    return Refusal("axis ", axis, " is '", name, "', which is ", known, " elsewhere, but here ",
                   shape[axis]);
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> NamedSizes::Evaluate(std::string_view formula) const {
  const Number value = Parser(formula, sizes_).Whole();
  if (!value.ok()) return Annotate(value.status(), absl::StrCat("the formula \"", formula, "\""));
  return value;
}

absl::Status NamedSizes::Check(std::string_view condition) const {
  TROUPE_ASSIGN_OR_RETURN(const int64_t holds, Evaluate(condition));
  if (holds != 0) return absl::OkStatus();
  return Refusal("the job needs ", condition, ", but ",
                 absl::StrJoin(sizes_, " and ", absl::PairFormatter(" is ")));
}

absl::StatusOr<proto::Op> NamedSizes::Resolve(proto::Op op) const {
  const auto* kind_field = proto::Op::descriptor()->FindFieldByNumber(op.kind_case());
  if (kind_field == nullptr) return op;
  protobuf::Message* kind = proto::Op::GetReflection()->MutableMessage(&op, kind_field);
  const protobuf::Reflection& fields = *kind->GetReflection();
  for (const proto::Formula& formula : op.formula()) {
    const auto* field = kind->GetDescriptor()->FindFieldByName(formula.field());
    const bool real = field != nullptr && field->type() == protobuf::FieldDescriptor::TYPE_DOUBLE;
    if (!real && (field == nullptr || field->type() != protobuf::FieldDescriptor::TYPE_INT64))
      return Refusal("formula: ", kind_field->name(), " has no number '", formula.field(), "'");
    if (!field->is_repeated() && formula.value_size() != 1)
      return Refusal("formula: '", formula.field(), "' takes one value");
    fields.ClearField(kind, field);
    for (const std::string& text : formula.value()) {
      TROUPE_ASSIGN_OR_RETURN(const int64_t value, Evaluate(text));
      if (real) {
        fields.SetDouble(kind, field, static_cast<double>(value));
      } else if (field->is_repeated()) {
        fields.AddInt64(kind, field, value);
      } else {
        fields.SetInt64(kind, field, value);
      }
    }
  }
  return op;
}

}  // namespace troupe
