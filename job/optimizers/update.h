// What a rule emits the update of one variable with.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "job/graph/graph.h"
#include "job/kinds/training.h"
#include "job/ops/builder.h"

namespace troupe {

// What the updates on one placement share. All are broadcast on it.
struct SharedValues {
  ValueId factors = kNoValue;
  ValueId settings = kNoValue;
  // The two factors as scalars. They are emitted when a rule first needs them.
  ValueId gradient_scale = kNoValue;
  ValueId skips = kNoValue;
};

// Updates are added once layouts are chosen. The weights, the gradient and the state here all have
// the layout of the reduced gradient, which under ZeRO is a shard of the variable's.
class Update {
 public:
  // Emits the sources of the state. `source` is the variable's node, and `shared` outlives this.
  Update(Graph& graph, const Variable& variable, const Node& source, SharedValues& shared,
         const std::vector<std::string_view>& state_names, bool keeps_average);

  Builder& builder() { return builder_; }
  const std::string& name() const { return variable_.names[0]; }
  const Shape& shape() const { return builder_.shape(variable_.value); }
  const Layout& layout() const { return builder_.graph().layout(variable_.gradient); }
  int64_t settings_row() const { return variable_.job_index; }

  // The whole update as one fused kernel, which takes the operands that job/kinds/training.h lists.
  void EmitKernel(Op op);

  // The rest is for a rule that is written as ordinary ops.

  // The result takes the layout of the first input that has the most axes.
  ValueId Emit(Op op, ValueIds inputs);
  // A scalar, on the placement of `beside`.
  ValueId Constant(double value, ValueId beside);
  // A scalar: one of this variable's settings in this step.
  ValueId Setting(float ops::UpdateSettings::* field);
  ValueId ClippedGradient();
  ValueId Weights();
  ValueId state(size_t index) const { return state_[index]; }

  // Both work in place, and change nothing in a step that is skipped. So the old value must have no
  // reader but the ops that `next` comes from. A rule ends with the second.
  void SetState(ValueId state, ValueId next);
  void SetWeights(ValueId next);

 private:
  Layout Broadcast() const { return Layout::Uniform(layout().placement, Sbp::Broadcast()); }
  ValueId AddState(std::string_view name, const TensorType& type, const Layout& layout);
  ValueId Element(ValueId table, int64_t index);
  ValueId UnlessSkipped(ValueId next, ValueId old);
  void Store(ValueId value, ValueId destination);
  void StoreWeights(ValueId weights);
  void UpdateAverage(ValueId weights);

  Builder builder_;
  const Variable& variable_;
  SharedValues& shared_;
  ValueId weights_ = kNoValue;
  ValueIds state_;
  ValueId average_ = kNoValue;
  ValueId averaged_steps_ = kNoValue;
};

}  // namespace troupe
