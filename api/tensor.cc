#include "api/tensor.h"

#include <algorithm>
#include <ostream>

#include "absl/base/no_destructor.h"
#include "api/creation.h"
#include "api/internal/context.h"
#include "api/internal/op.h"
#include "api/internal/tape.h"
#include "api/launch.h"

namespace troupe::api {
namespace {

absl::StatusOr<std::vector<std::byte>> ShardOnHost(const Tensor& tensor) {
  TROUPE_ASSIGN_OR_RETURN(const Data* data, DataOf(tensor));
  TROUPE_ASSIGN_OR_RETURN(const Engine* engine, Context::Current().EngineFor(data->spec->location));
  std::vector<std::byte> bytes(engine->ShardBytes(*data->spec));
  TROUPE_RETURN_IF_ERROR(engine->Copy(bytes.data(), data->address(), std::ssize(bytes)));
  return bytes;
}

SpecPointer BroadcastOn(const Location& location, const TensorType& type) {
  return NewSpec(type, location, Sbps(location.mesh()->axes()));
}

absl::StatusOr<Tensor> ToLocal(const Tensor& tensor) {
  TROUPE_ASSIGN_OR_RETURN(const Data* data, DataOf(tensor));
  if (!tensor.is_global()) return tensor;
  TROUPE_ASSIGN_OR_RETURN(const Engine* engine, Context::Current().EngineFor(data->spec->location));
  const TensorType shard = {tensor.dtype(), engine->ShardOf(*data->spec).shape};
  return Reinterpret(tensor, BroadcastOn(Location(tensor.device()), shard));
}

absl::StatusOr<Tensor> Whole(const Tensor& tensor) {
  TROUPE_ASSIGN_OR_RETURN(const Data* data, DataOf(tensor));
  if (!tensor.is_global()) return tensor;
  const Location& own = data->spec->location;
  const Location everywhere = own.mesh()->ranks().size() == world_size()
                                  ? own
                                  : Location(Placement::all(own.is_cuda() ? "cuda" : "cpu"));
  TROUPE_ASSIGN_OR_RETURN(const Tensor copies,
                          Convert(tensor, *BroadcastOn(everywhere, data->spec->type)));
  return ToLocal(copies);
}

// The logical value of `x` in `spec`, from any location.
absl::StatusOr<Tensor> Transfer(const Tensor& x, const SpecPointer& spec) {
  const Location& to = spec->location;
  if (SpecOf(x).location.SharesEngineWith(to)) return Convert(x, *spec);
  TROUPE_ASSIGN_OR_RETURN(const Tensor local, Whole(x));
  if (!to.is_global()) return Reinterpret(local, spec);
  const Placement first(to.is_cuda() ? "cuda" : "cpu", {to.mesh()->ranks()[0]});
  TROUPE_ASSIGN_OR_RETURN(const Tensor given,
                          Reinterpret(local, BroadcastOn(Location(first), spec->type)));
  return Convert(given, *spec);
}

absl::Status CheckChangeable(const Tensor& tensor) {
  TROUPE_RETURN_IF_ERROR(tensor.status());
  if (Context::Current().recorder != nullptr) {
    return Refusal("a graph's build cannot change a tensor in place");
  }
  return tensor.state()->deferred ? absl::OkStatus() : DataOf(tensor).status();
}

absl::Status Assign(const Tensor& target, const Tensor& source) {
  TROUPE_RETURN_IF_ERROR(CheckChangeable(target));
  TROUPE_RETURN_IF_ERROR(source.status());
  if (source.dtype() != target.dtype() || source.shape() != target.shape()) {
    return Refusal("the tensor is ", NameOf(target.dtype()), " ", ToString(target.shape()),
                   ", but the source is ", NameOf(source.dtype()), " ", ToString(source.shape()));
  }
  const NoGrad untaped;
  TROUPE_ASSIGN_OR_RETURN(const Data* to, DataOf(target));
  TROUPE_ASSIGN_OR_RETURN(const Tensor moved, Transfer(source, to->spec));
  TROUPE_ASSIGN_OR_RETURN(const Data* from, DataOf(moved));
  TROUPE_ASSIGN_OR_RETURN(const Engine* engine, Context::Current().EngineFor(to->spec->location));
  ++to->memory->version;
  target.state()->init.reset();
  return engine->Copy(to->address(), from->address(), engine->ShardBytes(*to->spec));
}

absl::Status PlaceOn(const Tensor& tensor, const Location& location, std::string_view sbp) {
  TROUPE_RETURN_IF_ERROR(CheckChangeable(tensor));
  if (tensor.state()->producer != nullptr) {
    return Refusal("an op made this tensor, and keeps it for its gradient; use to_global or to");
  }
  TROUPE_ASSIGN_OR_RETURN(const SpecPointer spec, ParseSpec(SpecOf(tensor).type, location, sbp));
  return Redistribute(tensor, spec);
}

double ElementAt(DType dtype, const std::byte* elements, int64_t index) {
  switch (dtype) {
    case DType::kF32:
      return reinterpret_cast<const float*>(elements)[index];
    case DType::kI32:
      return reinterpret_cast<const int32_t*>(elements)[index];
    case DType::kI64:
      return static_cast<double>(reinterpret_cast<const int64_t*>(elements)[index]);
    default:
      return static_cast<double>(elements[index]);
  }
}

// Leaves out the middle of a long axis.
void PrintElements(std::ostream& out, DType dtype, std::span<const int64_t> shape,
                   const std::byte* elements) {
  constexpr int64_t kAtEachEnd = 3;
  if (shape.empty()) {
    if (dtype == DType::kI64) {
      out << *reinterpret_cast<const int64_t*>(elements);
    } else if (IsFloat(dtype)) {
      out << ElementAt(dtype, elements, 0);
    } else {
      out << static_cast<int64_t>(ElementAt(dtype, elements, 0));
    }
    return;
  }
  const int64_t row_bytes = ElementCount(shape.subspan(1)) * SizeOf(dtype);
  out << '[';
  for (int64_t row = 0; row < shape[0]; ++row) {
    if (row > 0) out << ", ";
    if (row == kAtEachEnd && shape[0] > 2 * kAtEachEnd + 2) {
      out << "..., ";
      row = shape[0] - kAtEachEnd;
    }
    PrintElements(out, dtype, shape.subspan(1), elements + row * row_bytes);
  }
  out << ']';
}

absl::Status PrintShard(std::ostream& out, const Tensor& tensor) {
  const TensorSpec& spec = SpecOf(tensor);
  // Making the value of a global tensor on one rank alone would put its draws out of step.
  if (tensor.is_lazy() || (tensor.is_global() && tensor.state()->deferred)) {
    out << (tensor.is_lazy() ? "lazy '" + tensor.state()->name + "'" : "not used yet");
    return absl::OkStatus();
  }
  TROUPE_ASSIGN_OR_RETURN(const std::vector<std::byte> elements, ShardOnHost(tensor));
  if (tensor.is_global() && !spec.layout.placement->Contains(rank())) {
    out << "nothing on rank " << rank();
    return absl::OkStatus();
  }
  const Region shard = ShardOf(tensor.shape(), spec.layout, tensor.is_global() ? rank() : 0);
  if (tensor.is_global()) {
    const bool partial = std::ranges::any_of(spec.layout.sbp, &Sbp::is_partial);
    out << "rank " << rank() << (partial ? " has the term" : " has");
    if (shard.shape != tensor.shape()) out << " from " << ToString(shard.start) << ":";
    out << ' ';
  }
  PrintElements(out, tensor.dtype(), shard.shape, elements.data());
  return absl::OkStatus();
}

}  // namespace

Tensor NewTensor(Data data) {
  auto state = std::make_shared<TensorState>();
  state->data = std::move(data);
  return Tensor(std::move(state));
}

Tensor Failed(absl::Status status) {
  Tensor tensor = NewTensor({});
  tensor.state()->status = std::move(status);
  return tensor;
}

Tensor OrFailed(std::string_view what, absl::StatusOr<Tensor> result) {
  return result.ok() ? *std::move(result)
                     : Failed(Context::Current().Locate(what, result.status()));
}

Tensor Deferred(SpecPointer spec, Init init) {
  Tensor tensor = NewTensor({std::move(spec)});
  tensor.state()->init = init;
  tensor.state()->deferred = true;
  return tensor;
}

absl::StatusOr<Tensor> FromHost(const SpecPointer& spec, const void* from) {
  TROUPE_ASSIGN_OR_RETURN(Engine* const engine, Context::Current().EngineFor(spec->location));
  TROUPE_ASSIGN_OR_RETURN(Data data, engine->Allocate(spec));
  TROUPE_RETURN_IF_ERROR(engine->Copy(data.address(), from, engine->ShardBytes(*spec)));
  return NewTensor(std::move(data));
}

absl::StatusOr<Tensor> Reinterpret(const Tensor& x, const SpecPointer& spec) {
  Context& context = Context::Current();
  TROUPE_ASSIGN_OR_RETURN(const Data* from, DataOf(x));
  TROUPE_ASSIGN_OR_RETURN(const Engine* source, context.EngineFor(from->spec->location));
  TROUPE_ASSIGN_OR_RETURN(Engine* const target, context.EngineFor(spec->location));
  TROUPE_ASSIGN_OR_RETURN(Data to, target->Allocate(spec));
  // Only one side can be outside its placement, and then the other is ignored or zero.
  const int64_t bytes = target->ShardBytes(*spec);
  const std::vector<std::byte> zeros(source->ShardBytes(*from->spec) < bytes ? bytes : 0);
  const Engine& copier = spec->location.is_cuda() ? *target : *source;
  TROUPE_RETURN_IF_ERROR(source->stream().Synchronize());
  TROUPE_RETURN_IF_ERROR(
      copier.Copy(to.address(), zeros.empty() ? from->address() : zeros.data(), bytes));

  Tensor result = NewTensor(std::move(to));
  result.state()->from_data = x.state()->from_data;
  if (!context.gradients_enabled || !x.requires_grad()) return result;
  // Each term of a sum has the sum's whole gradient.
  Tape(result, {&x, 1},
       [before = WithoutPartial(*from->spec),
        after = WithoutPartial(*spec)](const Tensor& gradient) -> absl::StatusOr<Tensors> {
         TROUPE_ASSIGN_OR_RETURN(const Tensor aligned, Convert(gradient, *after));
         TROUPE_ASSIGN_OR_RETURN(Tensor back, Reinterpret(aligned, before));
         return Tensors{std::move(back)};
       });
  return result;
}

absl::Status Redistribute(const Tensor& tensor, const SpecPointer& spec) {
  TensorState& state = *tensor.state();
  if (state.data.spec->key == spec->key) return absl::OkStatus();
  if (state.deferred && std::ranges::none_of(spec->layout.sbp, &Sbp::is_partial)) {
    state.data.spec = spec;
    return absl::OkStatus();
  }
  const NoGrad untaped;
  TROUPE_ASSIGN_OR_RETURN(const Tensor moved, Transfer(tensor, spec));
  // A copy, because a shard may be a view that keeps the whole tensor's memory alive.
  TROUPE_ASSIGN_OR_RETURN(const Tensor own, Reinterpret(moved, spec));
  if (state.grad.defined()) {
    TROUPE_ASSIGN_OR_RETURN(state.grad, Transfer(state.grad, spec));
  }
  ++state.data.memory->version;
  state.data = own.state()->data;
  return absl::OkStatus();
}

absl::Status Tensor::status() const {
  return defined() ? state_->status : Refusal("the tensor is not defined");
}

DType Tensor::dtype() const { return ok() ? SpecOf(*this).type.dtype : DType::kF32; }

const Shape& Tensor::shape() const {
  static const absl::NoDestructor<Shape> kNone;
  return ok() ? SpecOf(*this).type.shape : *kNone;
}

int64_t Tensor::size(int64_t axis) const {
  return axis >= -dim() && axis < dim() ? shape()[axis < 0 ? axis + dim() : axis] : 0;
}

bool Tensor::is_lazy() const { return defined() && !state_->name.empty(); }

Device Tensor::device() const {
  return ok() ? Context::Current().DeviceOf(SpecOf(*this).location) : Device::cpu();
}

std::optional<Placement> Tensor::placement() const {
  return ok() ? SpecOf(*this).location.placement() : std::nullopt;
}

std::string Tensor::sbp() const { return is_global() ? ToString(SpecOf(*this).layout.sbp) : ""; }

TensorOptions Tensor::options(DType dtype) const {
  if (is_global()) return {.dtype = dtype, .placement = placement()};
  return {.dtype = dtype, .device = device()};
}

Tensor Tensor::to_global(const Placement& placement, std::string_view sbp) const {
  if (!is_global()) return from_local(*this, {.placement = placement, .sbp = std::string(sbp)});
  const Location location(placement);
  if (!placement.status().ok()) return OrFailed("to_global", placement.status());
  const bool same_engine = SpecOf(*this).location.SharesEngineWith(location);
  if (same_engine && sbp.empty()) {
    return Apply({.kind = proto::Op::kIdentity, .inputs = {this, 1}, .location = location});
  }
  const absl::StatusOr<SpecPointer> spec = ParseSpec(SpecOf(*this).type, location, sbp);
  if (!spec.ok()) return OrFailed("to_global", spec.status());
  if (same_engine) {
    return Apply({.kind = proto::Op::kIdentity,
                  .inputs = {this, 1},
                  .location = location,
                  .written_sbp = sbp});
  }
  // Between the CPU and GPUs, each rank copies its own shard first.
  const Location& own = SpecOf(*this).location;
  const Location beside(
      Placement(location.is_cuda() ? "cuda" : "cpu", own.mesh()->ranks(), own.mesh()->mesh()));
  const SpecPointer copied = NewSpec(SpecOf(*this).type, beside, SpecOf(*this).layout.sbp);
  return OrFailed("to_global", Reinterpret(*this, copied)).to_global(placement, sbp);
}

Tensor Tensor::to_global(std::string_view sbp) const {
  if (is_global()) return to_global(*placement(), sbp);
  return ok() ? OrFailed("to_global", Refusal("a local tensor needs a placement")) : *this;
}

Tensor Tensor::to_local() const { return ok() ? OrFailed("to_local", ToLocal(*this)) : *this; }
Tensor Tensor::whole() const { return ok() ? OrFailed("whole", Whole(*this)) : *this; }

Tensor Tensor::to(Device device) const {
  if (!ok() || SpecOf(*this).location == Location(device)) return *this;
  if (is_global()) {
    return OrFailed("to", Refusal("the tensor is ", SpecOf(*this).location.description(),
                                  "; use to_global or to_local"));
  }
  return OrFailed("to", Reinterpret(*this, BroadcastOn(Location(device), SpecOf(*this).type)));
}

absl::Status Tensor::Read(DType dtype, void* out) const {
  const NoGrad untaped;
  TROUPE_ASSIGN_OR_RETURN(const Tensor local, Whole(*this));
  proto::Cast to;
  to.set_to(static_cast<proto::DType>(dtype));
  const Op cast{proto::Op::kCast, {&local, 1}, &to};
  TROUPE_ASSIGN_OR_RETURN(const Tensor typed, RunEagerly(cast, SpecOf(local).location));
  TROUPE_ASSIGN_OR_RETURN(const Engine* engine,
                          Context::Current().EngineFor(SpecOf(typed).location));
  return engine->Copy(out, typed.state()->data.address(), SpecOf(typed).type.bytes());
}

absl::StatusOr<double> Tensor::item() const {
  if (numel() != 1) return Refusal("item: the tensor has shape ", ToString(shape()));
  const NoGrad untaped;
  TROUPE_ASSIGN_OR_RETURN(const Tensor local, Whole(*this));
  TROUPE_ASSIGN_OR_RETURN(const std::vector<std::byte> element, ShardOnHost(local));
  return ElementAt(dtype(), element.data(), 0);
}

const void* Tensor::data() const {
  const absl::StatusOr<const Data*> data = DataOf(*this);
  return data.ok() ? (*data)->address() : nullptr;
}

absl::Status Tensor::assign(const Tensor& source) const {
  return Annotate(Assign(*this, source), "assign");
}

absl::Status Tensor::place(const Placement& placement, std::string_view sbp) const {
  return Annotate(PlaceOn(*this, Location(placement), sbp), "place");
}

absl::Status Tensor::place(Device device) const {
  return Annotate(PlaceOn(*this, Location(device), ""), "place");
}

bool Tensor::requires_grad() const { return defined() && state_->requires_grad; }

absl::Status Tensor::set_requires_grad(bool required) const {
  TROUPE_RETURN_IF_ERROR(status());
  if (is_lazy() || state_->producer != nullptr) {
    return Refusal("requires_grad can be set only on a tensor that no recorded op has made");
  }
  if (required && !IsFloat(dtype())) {
    return Refusal("only an F32 tensor can require a gradient, not ", NameOf(dtype()));
  }
  state_->requires_grad = required;
  state_->from_data = !required;
  return absl::OkStatus();
}

Tensor Tensor::grad() const { return defined() ? state_->grad : Tensor(); }

void Tensor::zero_grad() const {
  if (defined()) state_->grad = {};
}

Tensor Tensor::detach() const { return Apply({proto::Op::kStopGradient, {this, 1}}); }

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  out << "tensor(";
  const absl::Status status = tensor.ok() ? PrintShard(out, tensor) : tensor.status();
  if (!status.ok()) return out << "error: " << status.message() << ')';
  out << ", " << NameOf(tensor.dtype()) << ' ' << ToString(tensor.shape()) << ", ";
  if (tensor.is_global()) return out << tensor.sbp() << " on " << tensor.placement()->name() << ')';
  return out << tensor.device().name() << ')';
}

}  // namespace troupe::api
