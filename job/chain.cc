#include "job/chain.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

namespace troupe {
namespace {

using Function = ChainStep::Function;
using Kind = std::pair<std::string_view, Function>;
using enum Function;

constexpr auto kKinds = std::to_array<Kind>({
    {"neg", kNeg},
    {"scale", kScale},
    {"dropout", kDropout},
    {"relu", kRelu},
    {"silu", kSilu},
    {"tanh", kTanh},
    {"sigmoid", kSigmoid},
    {"gelu", kGelu},
    {"exp", kExp},
    {"log", kLog},
    {"sqrt", kSqrt},
    {"rsqrt", kRsqrt},
    {"add", kAdd},
    {"sub", kSub},
    {"mul", kMul},
    {"div", kDiv},
    {"relu_backward", kReluBackward},
    {"silu_backward", kSiluBackward},
    {"tanh_backward", kTanhBackward},
    {"sigmoid_backward", kSigmoidBackward},
    {"gelu_backward", kGeluBackward},
});

constexpr size_t kFields = 5;

std::vector<ChainStep> Decode(const Shape& fields) {
  std::vector<ChainStep> steps;
  steps.reserve(fields.size() / kFields);
  for (size_t first = 0; first + kFields <= fields.size(); first += kFields) {
    steps.push_back({static_cast<Function>(fields[first]), static_cast<int>(fields[first + 1]),
                     fields[first + 2] != 0, static_cast<int>(fields[first + 3]),
                     std::bit_cast<float>(static_cast<uint32_t>(fields[first + 4]))});
  }
  return steps;
}

}  // namespace

std::vector<std::string_view> ChainableKinds() {
  std::vector<std::string_view> names(kKinds.size());
  std::ranges::transform(kKinds, names.begin(), &Kind::first);
  return names;
}

std::vector<ChainStep> StepsOf(std::string_view kind, const Attributes& attributes) {
  if (kind == "chain") return Decode(attributes.Integers("steps"));
  const auto* found = std::ranges::find(kKinds, kind, &Kind::first);
  if (found == kKinds.end()) return {};
  Function function = found->second;
  if (attributes.Flag("tanh")) function = function == kGelu ? kTanhGelu : kTanhGeluBackward;
  return {{.function = function,
           .input = function >= kAdd ? 1 : ChainStep::kNone,
           .output = 0,
           .factor = static_cast<float>(attributes.Real("factor", 1))}};
}

Attributes WithSteps(Attributes attributes, std::span<const ChainStep> steps) {
  Shape fields;
  for (const ChainStep& step : steps) {
    fields.insert(fields.end(),
                  {static_cast<int64_t>(step.function), step.input, step.swapped ? 1 : 0,
                   step.output, std::bit_cast<uint32_t>(step.factor)});
  }
  attributes.Set("steps", std::move(fields));
  return attributes;
}

}  // namespace troupe
