#include "api/control_flow.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "api/internal/context.h"
#include "api/internal/recorder.h"
#include "api/internal/state.h"
#include "api/ops.h"
#include "runtime/execute/interpreter.h"

namespace troupe::api {
namespace {

constexpr std::string_view kName = "while_loop";

// One call of while_loop. Its statuses have their path already, as those of tensors do.
class Loop {
 public:
  Loop(const LoopCondition& condition, const LoopBody& body, int64_t max_iterations)
      : condition_(condition), body_(body), max_iterations_(max_iterations) {}

  absl::StatusOr<Tensors> Run(Tensors state) {
    TROUPE_RETURN_IF_ERROR(Start(state));
    if (context_.recorder == nullptr) return RunEagerly(std::move(state));
    absl::StatusOr<Tensors> last = context_.recorder->RecordLoop(
        [this](const Tensors& now) { return Test(now); },
        [this](const Tensors& now) { return Advance(now); }, state, max_iterations_, *location_);
    if (last.ok() || last.status() == failure_) return last;
    return context_.Locate(kName, last.status());
  }

 private:
  template <typename... Words>
  absl::Status Refuse(const Words&... words) const {
    return context_.Locate(kName, Refusal(words...));
  }

  absl::Status StatusOf(const Tensor& tensor) const {
    return tensor.defined() ? tensor.status() : context_.Locate(kName, tensor.status());
  }

  // Checks the arguments, and moves the state to the scope's placement as any op's inputs are.
  absl::Status Start(Tensors& state) {
    if (!condition_ || !body_) return Refuse("needs a condition and a body");
    if (state.empty()) return Refuse("needs a state of one tensor or more");
    if (max_iterations_ < 1) return Refuse("max_iterations must be 1 or more");
    const std::optional<Placement> placement =
        context_.scopes.empty() ? std::nullopt : context_.scopes.back().options.placement;
    for (size_t index = 0; index < state.size(); ++index) {
      Tensor& tensor = state[index];
      if (placement && tensor.is_global() && tensor.placement() != placement) {
        tensor = tensor.to_global(*placement);
      }
      TROUPE_RETURN_IF_ERROR(StatusOf(tensor));
      if (index == 0) location_ = placement ? Location(*placement) : SpecOf(tensor).location;
      if (SpecOf(tensor).location == *location_) continue;
      return Refuse("state ", index, " is ", SpecOf(tensor).location.description(),
                    ", but the loop is ", location_->description());
    }
    return absl::OkStatus();
  }

  absl::Status CheckCondition(const Tensor& verdict) const {
    TROUPE_RETURN_IF_ERROR(StatusOf(verdict));
    if (verdict.dtype() == DType::kBool && verdict.numel() == 1) return absl::OkStatus();
    return Refuse("the condition must give one BOOL element, not ", NameOf(verdict.dtype()), " ",
                  ToString(verdict.shape()));
  }

  absl::Status CheckNext(const Tensors& state, const Tensors& next) const {
    for (const Tensor& tensor : next) TROUPE_RETURN_IF_ERROR(StatusOf(tensor));
    if (next.size() != state.size()) {
      return Refuse("the body must give ", state.size(), " tensors, one for each state, but gives ",
                    next.size());
    }
    for (size_t index = 0; index < state.size(); ++index) {
      const Tensor& before = state[index];
      const Tensor& after = next[index];
      if (SpecOf(after).location != *location_) {
        return Refuse("the body leaves state ", index, " ", SpecOf(after).location.description(),
                      ", but the loop is ", location_->description());
      }
      if (after.dtype() == before.dtype() && after.shape() == before.shape()) continue;
      return Refuse("the body turns state ", index, " from ", NameOf(before.dtype()), " ",
                    ToString(before.shape()), " into ", NameOf(after.dtype()), " ",
                    ToString(after.shape()), ", but a state must keep its type");
    }
    return absl::OkStatus();
  }

  // These two call the user's functions. They note a failure, and give a tensor that holds it.
  Tensor Test(const Tensors& state) {
    const Tensor verdict = condition_(state);
    failure_ = CheckCondition(verdict);
    return failure_.ok() ? verdict : Failed(failure_);
  }
  Tensors Advance(const Tensors& state) {
    const Tensors next = body_(state);
    failure_ = CheckNext(state, next);
    return failure_.ok() ? next : Tensors{Failed(failure_)};
  }

  // Ranks that computed the condition a rounding apart would leave the loop at different times. So,
  // as in a plan, the first rank's verdict counts for all.
  static absl::StatusOr<double> Read(const Tensor& verdict) {
    const std::optional<Placement> placement = verdict.placement();
    if (!placement || placement->ranks().size() == 1) return verdict.item();
    const Placement first(placement->is_cuda() ? "cuda" : "cpu", {placement->ranks()[0]});
    return cast(verdict, DType::kI32).to_global(first).item();
  }

  // Random ops get the names and the steps that they have in a plan, and so draw the same numbers.
  absl::StatusOr<Tensors> RunEagerly(Tensors state) {
    Generator& generator = context_.GeneratorFor(*location_);
    const std::string name = generator.ops.Take(context_.Path(kName));
    const int64_t step = generator.step;
    OpNames outer = std::move(generator.ops);
    const absl::Cleanup restore = [&] {
      generator.step = step;
      generator.ops = std::move(outer);
    };
    for (int64_t iteration = 0;; ++iteration) {
      generator.step = StepOfIteration(step, iteration);
      generator.ops = outer.InBlock(name, "condition");
      TROUPE_ASSIGN_OR_RETURN(const double goes_on, Read(Test(state)));
      if (goes_on == 0) return state;
      if (iteration == max_iterations_) {
        return context_.Locate(
            kName,
            absl::OutOfRangeError(absl::StrCat(
                "its condition still holds after max_iterations, which is ", max_iterations_)));
      }
      generator.ops = outer.InBlock(name, "body");
      state = Advance(state);
      TROUPE_RETURN_IF_ERROR(failure_);
    }
  }

  Context& context_ = Context::Current();
  const LoopCondition& condition_;
  const LoopBody& body_;
  const int64_t max_iterations_;
  std::optional<Location> location_;
  absl::Status failure_;
};

}  // namespace

Tensors while_loop(const LoopCondition& condition, const LoopBody& body, const Tensors& state,
                   int64_t max_iterations) {
  absl::StatusOr<Tensors> last = Loop(condition, body, max_iterations).Run(state);
  if (last.ok()) return *std::move(last);
  return Tensors(std::max<size_t>(state.size(), 1), Failed(last.status()));
}

}  // namespace troupe::api
