// Runs ops at once, and their gradients in backward().

#include <algorithm>
#include <map>
#include <unordered_map>
#include <utility>

#include "api/creation.h"
#include "api/internal/context.h"
#include "api/internal/op.h"
#include "api/internal/program.h"
#include "api/internal/recorder.h"
#include "api/internal/tape.h"

namespace troupe::api {
namespace {

using DataPointers = absl::InlinedVector<const Data*, 8>;

void AppendText(std::string& key, std::string_view text) {
  AppendBytes(key, static_cast<uint32_t>(text.size()));
  key += text;
}

// All that the op's program depends on.
void WriteKey(const Op& op, const Location& location, bool differentiates, std::string& key) {
  key.clear();
  AppendBytes(key, op.kind);
  location.AppendTo(key);
  AppendText(key, op.written_sbp);
  AppendSbp(key, op.sbp);
  AppendBytes(key, differentiates);
  AppendBytes(key, static_cast<uint32_t>(op.inputs.size()));
  for (const Tensor& input : op.inputs) {
    key += SpecOf(input).key;
    AppendBytes(key, input.state()->requires_grad);
  }
  // Its length keeps the message apart from what a random op appends.
  AppendBytes(key, op.attributes == nullptr ? size_t{0} : op.attributes->ByteSizeLong());
  if (op.attributes != nullptr) op.attributes->AppendToString(&key);
}

absl::Status Mixed(const Op& op, size_t first, size_t second, std::string_view advice) {
  return Refusal("input ", first, " is ", SpecOf(op.inputs[first]).location.description(),
                 ", but input ", second, " is ", SpecOf(op.inputs[second]).location.description(),
                 "; ", advice);
}

absl::StatusOr<Location> LocationOf(const Op& op, const Context& context) {
  std::optional<Location> location = op.location;
  if (!location && !context.scopes.empty() && context.scopes.back().options.placement) {
    location.emplace(*context.scopes.back().options.placement);
  }
  if (location) {
    if (location->is_global()) TROUPE_RETURN_IF_ERROR(location->placement()->status());
    for (size_t index = 0; index < op.inputs.size(); ++index) {
      const Location& own = SpecOf(op.inputs[index]).location;
      if (own.SharesEngineWith(*location)) continue;
      return Refusal("input ", index, " is ", own.description(), ", but the op is ",
                     location->description());
    }
    return *location;
  }
  if (op.inputs.empty()) return Refusal("needs an input");
  const Location& first = SpecOf(op.inputs[0]).location;
  for (size_t index = 1; index < op.inputs.size(); ++index) {
    const Location& other = SpecOf(op.inputs[index]).location;
    if (other == first) continue;
    return Mixed(
        op, 0, index,
        first.is_global() || other.is_global() ? "move one with to_global" : "move one with to");
  }
  return first;
}

// The backward pass of one run of an op.
struct Gradient {
  std::string_view kind;
  std::shared_ptr<const Derivative> derivative;
  std::vector<std::pair<Data, int64_t>> saved;  // With the version of each.
  int64_t step = 0;
  bool from_data = false;

  absl::StatusOr<Tensors> operator()(const Tensor& gradient) const {
    DataPointers variables;
    for (const auto& [data, version] : saved) {
      if (data.memory->version != version) {
        return Refusal("a tensor that ", kind, " read has since been changed in place");
      }
      variables.push_back(&data);
    }
    TROUPE_ASSIGN_OR_RETURN(variables.emplace_back(), DataOf(gradient));
    TROUPE_ASSIGN_OR_RETURN(Engine* const engine,
                            Context::Current().EngineFor(derivative->locations[0]));
    const std::string key =
        absl::StrCat(from_data ? "data'" : "weights'", SpecOf(gradient).key, derivative->key);
    const auto compile = [&] {
      return Program::Compile(*engine, derivative->For(SpecOf(gradient), from_data),
                              derivative->locations);
    };
    TROUPE_ASSIGN_OR_RETURN(const std::shared_ptr<Program> program, engine->Cached(key, compile));
    TROUPE_ASSIGN_OR_RETURN(DataList results, program->Run(*engine, variables, {step}));
    Tensors gradients;
    for (Data& result : results) gradients.push_back(NewTensor(std::move(result)));
    return gradients;
  }
};

absl::Status Accumulate(Tensor& total, const Tensor& term) {
  if (!total.defined()) {
    total = term;
    return absl::OkStatus();
  }
  const std::array terms = {total, term};
  TROUPE_ASSIGN_OR_RETURN(total, RunEagerly({proto::Op::kAdd, terms}, SpecOf(total).location));
  return absl::OkStatus();
}

// Entries run from the last to the first, which is the same order on every rank.
class BackwardPass {
 public:
  absl::Status Run(const Tensor& root, const Tensor& gradient) {
    TROUPE_RETURN_IF_ERROR(Send({root.state()->producer, root}, gradient));
    while (!waiting_.empty()) {
      const auto last = waiting_.extract(std::prev(waiting_.end()));
      TapeEntry& entry = *last.key().second;
      if (!entry.differentiate) {
        return Refusal("an earlier backward() has freed these ops; run the forward pass again");
      }
      TROUPE_ASSIGN_OR_RETURN(const Tensors terms, entry.differentiate(last.mapped()));
      entry.differentiate = nullptr;
      const std::vector<TapeEntry::Edge> edges = std::exchange(entry.edges, {});
      for (size_t index = 0; index < edges.size(); ++index) {
        TROUPE_RETURN_IF_ERROR(Send(edges[index], terms[index]));
      }
    }
    // All uses of a tensor have been added as they were, often as partial sums, so it has one
    // reduction however often it is used.
    for (auto& [leaf, total] : leaves_) {
      TROUPE_ASSIGN_OR_RETURN(total, Convert(total, SpecOf(leaf)));
      if (leaf.grad().defined()) TROUPE_RETURN_IF_ERROR(Accumulate(total, leaf.grad()));
    }
    for (auto& [leaf, total] : leaves_) leaf.state()->grad = std::move(total);
    return absl::OkStatus();
  }

 private:
  absl::Status Send(const TapeEntry::Edge& edge, const Tensor& term) {
    if (edge.producer) return Accumulate(waiting_[{edge.producer->order, edge.producer}], term);
    const auto [place, added] = leaf_places_.emplace(edge.leaf.state().get(), leaves_.size());
    if (added) leaves_.emplace_back(edge.leaf, Tensor());
    return Accumulate(leaves_[place->second].second, term);
  }

  std::map<std::pair<int64_t, std::shared_ptr<TapeEntry>>, Tensor> waiting_;
  std::vector<std::pair<Tensor, Tensor>> leaves_;
  std::unordered_map<const TensorState*, size_t> leaf_places_;
};

absl::Status Backward(const Tensor& root, const Tensor& given) {
  if (Context::Current().recorder != nullptr) {
    return Refusal("a graph has its own backward pass; give it an optimiser and return the loss");
  }
  TROUPE_RETURN_IF_ERROR(DataOf(root).status());
  if (!root.requires_grad())
    return Refusal("no tensor that this one comes from requires a gradient");
  const NoGrad untaped;
  if (!given.defined()) {
    if (root.numel() != 1) {
      return Refusal("needs a gradient, because the tensor has shape ", ToString(root.shape()));
    }
    return BackwardPass().Run(root, ones(root.shape(), root.options()));
  }
  TROUPE_RETURN_IF_ERROR(DataOf(given).status());
  const Location& location = SpecOf(root).location;
  if (given.shape() != root.shape() || given.dtype() != root.dtype() ||
      SpecOf(given).location != location) {
    return Refusal("the gradient must be ", NameOf(root.dtype()), " ", ToString(root.shape()), ", ",
                   location.description());
  }
  // A copy, so that no grad() is a view of the caller's tensor.
  TROUPE_ASSIGN_OR_RETURN(const Tensor gradient, Reinterpret(given, given.state()->data.spec));
  return BackwardPass().Run(root, gradient);
}

}  // namespace

Tensor Apply(const Op& op) {
  Context& context = Context::Current();
  for (const Tensor& input : op.inputs) {
    if (!input.defined()) return OrFailed(op.name(), input.status());
    if (!input.state()->status.ok()) return input;
  }
  const absl::StatusOr<Location> location = LocationOf(op, context);
  if (!location.ok()) return OrFailed(op.name(), location.status());
  return OrFailed(op.name(), context.recorder != nullptr ? context.recorder->Record(op, *location)
                                                         : RunEagerly(op, *location));
}

absl::StatusOr<Tensor> RunEagerly(const Op& op, const Location& location) {
  Context& context = Context::Current();
  DataPointers variables;
  bool differentiates = false;
  bool from_data = false;
  for (const Tensor& input : op.inputs) {
    TROUPE_ASSIGN_OR_RETURN(variables.emplace_back(), DataOf(input));
    differentiates |= context.gradients_enabled && input.state()->requires_grad;
    from_data |= input.state()->from_data;
  }
  TROUPE_ASSIGN_OR_RETURN(Engine* const engine, context.EngineFor(location));
  Generator& generator = context.GeneratorFor(location);
  WriteKey(op, location, differentiates, context.key);
  std::string name;
  if (op.is_random) {
    name = generator.ops.FullName(generator.ops.Take(context.Path(op.name())));
    AppendText(context.key, name);
    AppendBytes(context.key, generator.seed);
  }
  const auto compile = [&]() -> absl::StatusOr<std::shared_ptr<Program>> {
    TROUPE_ASSIGN_OR_RETURN(Inference inference,
                            Infer(op, location, differentiates, name, generator.seed));
    TROUPE_ASSIGN_OR_RETURN(std::shared_ptr<Program> program,
                            Program::Compile(*engine, inference.graph, inference.locations));
    if (inference.derivative != nullptr) inference.derivative->key = context.key;
    program->derivative = std::move(inference.derivative);
    return program;
  };
  TROUPE_ASSIGN_OR_RETURN(const std::shared_ptr<Program> program,
                          engine->Cached(context.key, compile));
  TROUPE_ASSIGN_OR_RETURN(DataList outputs, program->Run(*engine, variables, {generator.step}));

  Tensor result = NewTensor(outputs[0]);
  result.state()->from_data = from_data;
  if (program->derivative == nullptr) return result;
  Gradient gradient{op.name(), program->derivative, {}, generator.step, from_data};
  gradient.saved.reserve(outputs.size() - 1);
  for (Data& saved : std::span(outputs).subspan(1)) {
    const int64_t version = saved.memory->version;
    gradient.saved.emplace_back(std::move(saved), version);
  }
  absl::InlinedVector<Tensor, 4> wanted;
  for (const int index : program->derivative->wanted) wanted.push_back(op.inputs[index]);
  Tape(result, wanted, std::move(gradient));
  return result;
}

absl::StatusOr<Tensor> Convert(const Tensor& x, const TensorSpec& spec) {
  TROUPE_RETURN_IF_ERROR(x.status());
  if (SpecOf(x).key == spec.key) return x;
  if (!SpecOf(x).location.SharesEngineWith(spec.location)) {
    return Refusal("a tensor that was ", SpecOf(x).location.description(), " is now ",
                   spec.location.description());
  }
  return RunEagerly({.kind = proto::Op::kIdentity, .inputs = {&x, 1}, .sbp = spec.layout.sbp},
                    spec.location);
}

void Tape(const Tensor& result, std::span<const Tensor> inputs,
          TapeEntry::Differentiate differentiate) {
  auto entry = std::make_shared<TapeEntry>();
  int64_t& order = Context::Current().taped_ops;
  entry->edges.reserve(inputs.size());
  for (const Tensor& input : inputs) {
    const std::shared_ptr<TapeEntry>& producer = input.state()->producer;
    entry->edges.push_back({producer, producer ? Tensor() : input});
    if (producer) order = std::max(order, producer->order);  // It may be another thread's.
  }
  entry->order = ++order;
  entry->differentiate = std::move(differentiate);
  result.state()->requires_grad = true;
  result.state()->producer = std::move(entry);
}

// In a loop, since a long tape would overflow the stack.
TapeEntry::~TapeEntry() {
  while (!edges.empty()) {
    const std::shared_ptr<TapeEntry> producer = std::move(edges.back().producer);
    edges.pop_back();
    if (producer.use_count() != 1) continue;
    std::ranges::move(producer->edges, std::back_inserter(edges));
    producer->edges.clear();
  }
}

absl::Status Tensor::backward(const Tensor& gradient) const {
  if (defined() && !ok()) return status();
  return Annotate(Backward(*this, gradient), "backward");
}

}  // namespace troupe::api
