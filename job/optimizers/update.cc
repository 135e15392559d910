#include "job/optimizers/update.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "job/kinds/elementwise.h"
#include "job/kinds/movement.h"
#include "job/kinds/step.h"
#include "job/optimizers/state_names.h"

namespace troupe {
namespace {

// For a struct that has only floats.
template <typename Struct>
int64_t PositionOf(float Struct::* field) {
  const Struct example;
  const auto* start = reinterpret_cast<const std::byte*>(&example);
  return (reinterpret_cast<const std::byte*>(&(example.*field)) - start) / int64_t{sizeof(float)};
}

}  // namespace

Update::Update(Graph& graph, const Variable& variable, const Node& source, SharedValues& shared,
               const std::vector<std::string_view>& state_names, bool keeps_average)
    : builder_(graph, source, Role::kUpdate), variable_(variable), shared_(shared) {
  const TensorType& type = graph.type(variable.value);
  for (const std::string_view state : state_names) {
    state_.push_back(AddState(state, type, layout()));
  }
  if (!keeps_average) return;
  average_ = AddState(kAverage, type, layout());
  averaged_steps_ = AddState(kAveragedSteps, {}, Broadcast());
}

ValueId Update::AddState(std::string_view name, const TensorType& type, const Layout& layout) {
  const ValueId state = builder_.Placed(builder_.Emit(ops::kOptimizerState({type})), layout);
  builder_.graph().values[state].name = StateName(this->name(), name);
  return state;
}

void Update::EmitKernel(Op op) {
  ValueIds inputs = {shared_.factors, shared_.settings, variable_.gradient, Weights()};
  inputs.insert(inputs.end(), state_.begin(), state_.end());
  const ValueId updated =
      builder_.Placed(builder_.Emit(std::move(op), std::move(inputs)), layout());
  UpdateAverage(updated);
  if (weights_ != variable_.value) StoreWeights(updated);
}

ValueId Update::Emit(Op op, ValueIds inputs) {
  const auto axes = [&](ValueId input) { return builder_.shape(input).size(); };
  const Layout& layout = builder_.graph().layout(std::ranges::max(inputs, {}, axes));
  return builder_.Placed(builder_.Emit(std::move(op), std::move(inputs)), layout);
}

ValueId Update::Constant(double value, ValueId beside) {
  const Placement* placement = builder_.graph().layout(beside).placement;
  return builder_.Placed(builder_.Constant({}, value),
                         Layout::Uniform(placement, Sbp::Broadcast()));
}

ValueId Update::Element(ValueId table, int64_t index) {
  const ValueId flat = Emit(ops::kReshape({{ElementCount(builder_.shape(table))}}), {table});
  return Emit(ops::kReshape({}), {Emit(ops::kSlice({0, index, 1}), {flat})});
}

ValueId Update::Setting(float ops::UpdateSettings::* field) {
  return Element(shared_.settings,
                 settings_row() * ops::kFloatsInUpdateSettings + PositionOf(field));
}

ValueId Update::ClippedGradient() {
  if (shared_.gradient_scale == kNoValue) {
    shared_.gradient_scale =
        Element(shared_.factors, PositionOf(&ops::UpdateFactors::gradient_scale));
  }
  return Emit(ops::kMul, {variable_.gradient, shared_.gradient_scale});
}

ValueId Update::Weights() {
  if (weights_ == kNoValue) weights_ = builder_.Reshard(variable_.value, layout(), "");
  return weights_;
}

// It selects rather than multiplies, because `next` may not be finite in a step that is skipped.
ValueId Update::UnlessSkipped(ValueId next, ValueId old) {
  if (shared_.skips == kNoValue) {
    shared_.skips = Emit(ops::kCast({DType::kBool}),
                         {Element(shared_.factors, PositionOf(&ops::UpdateFactors::skip))});
  }
  return Emit(ops::kWhere, {shared_.skips, old, next});
}

void Update::Store(ValueId value, ValueId destination) {
  builder_.Placed(builder_.Emit(ops::kReshardInto, {value, destination}),
                  builder_.graph().layout(destination));
}

void Update::SetState(ValueId state, ValueId next) { Store(UnlessSkipped(next, state), state); }

void Update::SetWeights(ValueId next) {
  const ValueId updated = UnlessSkipped(next, Weights());
  UpdateAverage(updated);
  StoreWeights(updated);
}

void Update::StoreWeights(ValueId weights) {
  Store(weights, variable_.value);
  if (weights_ == variable_.value) return;
  builder_.last_node().cause =
      absl::StrCat("ZeRO updates ", name(), " as ", ToString(layout().sbp));
}

// The first update copies the weights. The device counts the updates, because the host does not
// know in time whether a step will be skipped.
void Update::UpdateAverage(ValueId weights) {
  if (average_ == kNoValue) return;
  const ValueId one = Constant(1, weights);
  const ValueId is_first = Emit(ops::kLess, {averaged_steps_, one});
  const ValueId rate =
      Emit(ops::kWhere, {is_first, one, Setting(&ops::UpdateSettings::average_rate)});
  const ValueId change = Emit(ops::kMul, {Emit(ops::kSub, {weights, average_}), rate});
  SetState(average_, Emit(ops::kAdd, {average_, change}));
  SetState(averaged_steps_, Emit(ops::kAdd, {averaged_steps_, one}));
}

}  // namespace troupe
