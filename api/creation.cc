#include "api/creation.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "api/internal/context.h"
#include "api/internal/op.h"
#include "api/internal/state.h"

namespace troupe::api {
namespace {

Tensor Finish(std::string_view what, absl::StatusOr<Tensor> made, const TensorOptions& options) {
  if (made.ok() && made->ok() && options.requires_grad && !made->requires_grad()) {
    if (const absl::Status status = made->set_requires_grad(true); !status.ok()) made = status;
  }
  return OrFailed(what, std::move(made));
}

absl::StatusOr<SpecPointer> SpecFrom(const TensorType& type, const TensorOptions& options) {
  TROUPE_ASSIGN_OR_RETURN(const Location location, Location::From(options));
  return ParseSpec(type, location, options.sbp);
}

Tensor Source(std::string_view what, proto::Op::KindCase kind,
              const google::protobuf::Message& attributes, const TensorOptions& options) {
  const absl::StatusOr<Location> location = Location::From(options);
  if (!location.ok()) return OrFailed(what, location.status());

  return Finish(what,
                Apply({.kind = kind,
                       .attributes = &attributes,
                       .location = *location,
                       .written_sbp = options.sbp}),
                options);
}

Tensor Constant(std::string_view what, const Shape& shape, double value,
                const TensorOptions& options) {
  proto::Constant constant;
  constant.mutable_shape()->Assign(shape.begin(), shape.end());
  constant.set_dtype(static_cast<proto::DType>(options.dtype));
  constant.set_value(value);
  Tensor tensor = Source(what, proto::Op::kConstant, constant, options);
  tensor.state()->init = Init::constant(value);
  return tensor;
}

absl::StatusOr<Tensor> Normal(const Shape& shape, const TensorOptions& options) {
  if (Context::Current().recorder != nullptr) {
    return Refusal(
        "a graph would draw only once; make the tensor outside, and pass it as an input");
  }
  if (options.dtype != DType::kF32)
    return Refusal("dtype must be F32, not ", NameOf(options.dtype));
  TROUPE_ASSIGN_OR_RETURN(const SpecPointer spec, SpecFrom({options.dtype, shape}, options));
  const Tensor draws = Deferred(WithoutPartial(*spec), Init::normal(1));
  TROUPE_RETURN_IF_ERROR(DataOf(draws).status());
  // No name in a job gives these draws again.
  draws.state()->init.reset();
  return Convert(draws, *spec);
}

absl::StatusOr<Tensor> FromLocal(const Tensor& local, const TensorOptions& options,
                                 const std::optional<Shape>& shape) {
  TROUPE_RETURN_IF_ERROR(DataOf(local).status());
  if (local.is_global())
    return Refusal("the tensor is already ", SpecOf(local).location.description());
  TROUPE_ASSIGN_OR_RETURN(SpecPointer spec,
                          SpecFrom({local.dtype(), shape.value_or(local.shape())}, options));
  const troupe::Placement& mesh = *spec->layout.placement;
  if (!shape) {
    Shape whole = local.shape();
    for (int axis = 0; axis < mesh.axes(); ++axis) {
      const Sbp& entry = spec->layout.sbp[axis];
      if (entry.is_split()) whole[entry.axis] *= mesh.mesh()[axis];
    }
    TROUPE_ASSIGN_OR_RETURN(spec, SpecFrom({local.dtype(), whole}, options));
  }
  TROUPE_ASSIGN_OR_RETURN(const Engine* engine, Context::Current().EngineFor(spec->location));
  const int rank = engine->rank().index();
  if (const Shape shard = engine->ShardOf(*spec).shape;
      mesh.Contains(rank) && shard != local.shape()) {
    return Refusal("rank ", rank, " must give shape ", ToString(shard), " of ",
                   ToString(spec->type.shape), " as ", ToString(spec->layout.sbp), ", not ",
                   ToString(local.shape()));
  }
  return Reinterpret(local, spec);
}

absl::StatusOr<Tensor> FromValues(const TensorType& type, std::span<const std::byte> values,
                                  const TensorOptions& options) {
  TROUPE_ASSIGN_OR_RETURN(const SpecPointer spec, SpecFrom(type, options));
  const int64_t size = SizeOf(type.dtype);
  if (std::ssize(values) != type.bytes()) {
    return Refusal("shape ", ToString(type.shape), " needs ", ElementCount(type.shape),
                   " values, not ", std::ssize(values) / size);
  }
  if (type.dtype == DType::kBool &&
      std::ranges::any_of(values, [](std::byte value) { return value > std::byte{1}; })) {
    return Refusal("a BOOL element must be the byte 0 or 1");
  }
  TROUPE_ASSIGN_OR_RETURN(const Engine* engine, Context::Current().EngineFor(spec->location));
  const SpecPointer summed = WithoutPartial(*spec);
  std::vector<std::byte> shard;
  if (engine->ShardBytes(*summed) != type.bytes()) {
    ForEachRun(type.shape, engine->ShardOf(*summed), [&](int64_t first, int64_t count) {
      const std::span<const std::byte> run = values.subspan(first * size, count * size);
      shard.insert(shard.end(), run.begin(), run.end());
    });
    values = shard;
  }
  TROUPE_ASSIGN_OR_RETURN(const Tensor tensor, FromHost(summed, values.data()));
  return Convert(tensor, *spec);
}

}  // namespace

Tensor full(const Shape& shape, double value, const TensorOptions& options) {
  return Constant("full", shape, value, options);
}

Tensor zeros(const Shape& shape, const TensorOptions& options) {
  return Constant("zeros", shape, 0, options);
}

Tensor ones(const Shape& shape, const TensorOptions& options) {
  return Constant("ones", shape, 1, options);
}

Tensor arange(double start, double stop, double step, const TensorOptions& options) {
  proto::Arange range;
  range.set_start(start);
  range.set_stop(stop);
  range.set_step(step);
  range.set_dtype(static_cast<proto::DType>(options.dtype));
  return Source("arange", proto::Op::kArange, range, options);
}

Tensor arange(int64_t stop, const TensorOptions& options) {
  return arange(0, static_cast<double>(stop), 1, options);
}

Tensor randn(const Shape& shape, const TensorOptions& options) {
  return Finish("randn", Normal(shape, options), options);
}

Tensor from_local(const Tensor& local, const TensorOptions& options,
                  const std::optional<Shape>& shape) {
  if (local.defined() && !local.ok()) return local;
  return Finish("from_local", FromLocal(local, options, shape), options);
}

Tensor from_values(DType dtype, std::span<const std::byte> values, const Shape& shape,
                   const TensorOptions& options) {
  return Finish("from_values", FromValues({dtype, shape}, values, options), options);
}

}  // namespace troupe::api
