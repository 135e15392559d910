// One call of an op, and what the compiler's definition makes of it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "api/internal/tensor_spec.h"
#include "api/tensor.h"
#include "job/ops.pb.h"

namespace troupe::api {

struct Op {
  proto::Op::KindCase kind = proto::Op::KIND_NOT_SET;
  std::span<const Tensor> inputs;
  // The message of the schema's field for that kind. Null: an empty one.
  const google::protobuf::Message* attributes = nullptr;
  bool is_random = false;
  // For a source or a change of layout: where it runs, and any SBP that its result must have,
  // either as the user wrote it or as a tensor has it.
  std::optional<Location> location;
  std::string_view written_sbp;
  std::span<const Sbp> sbp;

  // The kind, as the schema spells it.
  std::string_view name() const;
  // Sets the kind and its attributes in a job's op.
  void WriteKind(proto::Op& written) const;
};

// Checks the inputs, and then records the op in a build, or runs it outside one.
Tensor Apply(const Op& op);
// Runs it at once, whatever the scopes and even in a build.
absl::StatusOr<Tensor> RunEagerly(const Op& op, const Location& location);
// The same for a change of layout, which is free if `x` has it.
absl::StatusOr<Tensor> Convert(const Tensor& x, const TensorSpec& spec);
// Copies this rank's shard to a tensor of another spec, on any device, whose shard is as large.
absl::StatusOr<Tensor> Reinterpret(const Tensor& x, const SpecPointer& spec);

// The backward pass of an op, before its layouts are chosen. Those follow from the gradient's.
struct Derivative {
  std::string key;
  // Its variables are the saved values. Its outputs are the gradients of the `wanted` inputs.
  troupe::Graph graph;
  std::vector<int> wanted;
  std::vector<Location> locations;
  ValueId result = kNoValue;
  ValueId result_gradient = kNoValue;

  // With the result's gradient as one more variable, and with layouts.
  troupe::Graph For(const TensorSpec& gradient, bool from_data) const;
};

struct Inference {
  // With layouts. Its variables are the op's inputs. Its outputs are the result, then the values
  // that the derivative needs.
  troupe::Graph graph;
  std::vector<Location> locations;
  std::shared_ptr<Derivative> derivative;
};

// A random op's numbers depend on `name` and `seed`.
absl::StatusOr<Inference> Infer(const Op& op, const Location& location, bool differentiates,
                                const std::string& name, uint64_t seed);

}  // namespace troupe::api
