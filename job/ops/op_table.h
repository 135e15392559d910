// Where the families of ops add their definitions. Only they and the registry include this, which
// keeps Boost.PFR out of every other file.
#pragma once

#include <boost/pfr/core.hpp>
#include <boost/pfr/core_name.hpp>
#include <cstdint>
#include <optional>
#include <type_traits>
#include <unordered_map>
#include <utility>
#include <vector>

#include "job/kinds/chain.h"
#include "job/ops/fields.h"
#include "job/ops/job_op.h"
#include "job/ops/op_definition.h"

namespace troupe {
namespace reflection {

template <typename T>
void Walk(std::optional<T>& value, FieldVisitor& visitor);
template <typename T>
void Walk(std::vector<T>& values, FieldVisitor& visitor);

template <typename T>
void Walk(T& value, FieldVisitor& visitor) {
  if constexpr (std::is_floating_point_v<T>) {
    double real = value;
    visitor.Real(real);
    value = static_cast<T>(real);
  } else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
    std::string_view text;
    if constexpr (std::is_same_v<T, bool>) text = value ? "true" : "false";
    if constexpr (std::is_same_v<T, DType>) text = NameOf(value);
    auto integer = static_cast<int64_t>(value);
    visitor.Integer(integer, text);
    value = static_cast<T>(integer);
  } else if constexpr (std::is_same_v<T, OpKind>) {
    // An attribute only ever names a scalar function.
    int64_t index = ScalarFunctionIndex(value);
    visitor.Integer(index, value.name());
    const std::span<const ScalarFunction> table = ScalarFunctions();
    value = index >= 0 && index < std::ssize(table) ? table[index].kind : OpKind();
  } else if constexpr (std::is_same_v<T, ops::OptionalInput> ||
                       std::is_same_v<T, ops::OptionalOutput>) {
    int64_t index = value.index;
    visitor.Operand(index);
    value.index = static_cast<int>(index);
  } else {
    visitor.BeginStruct();
    boost::pfr::for_each_field(value, [&](auto& field, auto index) {
      visitor.Field(boost::pfr::get_name<decltype(index)::value, T>());
      Walk(field, visitor);
    });
    visitor.EndStruct();
  }
}

template <typename T>
void Walk(std::optional<T>& value, FieldVisitor& visitor) {
  bool present = value.has_value();
  visitor.Optional(present);
  if (!present) return value.reset();
  if (!value) value = T();
  Walk(*value, visitor);
}

template <typename T>
void Walk(std::vector<T>& values, FieldVisitor& visitor) {
  int64_t size = std::ssize(values);
  visitor.BeginList(size);
  values.resize(size);
  for (T& value : values) Walk(value, visitor);
  visitor.EndList();
}

template <typename Attributes>
void VisitFields(Op& op, FieldVisitor& visitor) {
  Walk(op.Edit<Attributes>(), visitor);
}

template <typename Attributes>
OptionalOperands FindOptionalOperands(const Op& op) {
  OptionalOperands found;
  boost::pfr::for_each_field(op.As<Attributes>(), [&]<typename T>(const T& field) {
    if constexpr (std::is_same_v<T, ops::OptionalInput>) found.inputs.Add(field.index);
    if constexpr (std::is_same_v<T, ops::OptionalOutput>) found.outputs.Add(field.index);
  });
  return found;
}

}  // namespace reflection

struct OpTable {
  struct Entry {
    OpDefinition definition;
    Op prototype;  // With the default attributes.
    // Null for a kind without attributes.
    void (*visit_fields)(Op&, FieldVisitor&) = nullptr;
    OptionalOperands (*optional_operands)(const Op&) = nullptr;
  };

  template <typename Attributes>
  void Define(ops::Kind<Attributes> kind, OpDefinition definition) {
    Entry& entry = Add(kind({}), std::move(definition));
    if constexpr (!std::is_same_v<Attributes, ops::Plain>) {
      entry.visit_fields = reflection::VisitFields<Attributes>;
      entry.optional_operands = reflection::FindOptionalOperands<Attributes>;
    }
  }
  void Define(proto::Op::KindCase kind, JobOp op);
  Entry& Add(const Op& prototype, OpDefinition definition);

  std::unordered_map<uint64_t, Entry> kinds;  // By OpKind::id.
  std::unordered_map<int, JobOp> job_ops;     // By their field's number.
};

// For the entries of a definition that give an attribute, as in `Field<&ops::Dropout::random>`.
template <auto kMember>
auto& Field(Op& op) {
  return []<typename T, typename Attributes>(Op& edited, T Attributes::* member) -> T& {
    return edited.Edit<Attributes>().*member;
  }(op, kMember);
}

// For the kinds that can add their result to an addend, or to that of the earlier micro-batches.
template <typename Attributes>
OpDefinition ThatAdds(OpDefinition definition) {
  definition.spare_input = [](const Op& op) { return op.As<Attributes>().addend; };
  definition.reads_step = [](const Op& op) { return op.As<Attributes>().accumulates; };
  return definition;
}

// For the entries that are a predicate.
inline bool Always(const Op& /*op*/) { return true; }

// The families, a file each.
void DefineAttentionOps(OpTable& table);
void DefineBatchNormOps(OpTable& table);
void DefineContractOps(OpTable& table);
void DefineControlOps(OpTable& table);
void DefineEinsumOps(OpTable& table);
void DefineElementwiseOps(OpTable& table);
void DefineEmbeddingOps(OpTable& table);
void DefineImageOps(OpTable& table);
void DefineIndexingOps(OpTable& table);
void DefineLogicOps(OpTable& table);
void DefineLossOps(OpTable& table);
void DefineMatmulOps(OpTable& table);
void DefineNormalizationOps(OpTable& table);
void DefineReductionOps(OpTable& table);
void DefineRotaryOps(OpTable& table);
void DefineRoutedMatmulOps(OpTable& table);
void DefineScalarFunctionOps(OpTable& table);
void DefineSelectionOps(OpTable& table);
void DefineShapeOps(OpTable& table);
void DefineSourceOps(OpTable& table);
void DefineStepOps(OpTable& table);

}  // namespace troupe
