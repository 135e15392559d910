// Einsum, as diagonals, sums, transposes and products of two tensors. It has no gradient of its
// own: of those steps only the products keep their inputs for the backward pass, so each operand is
// kept once, already reduced and transposed.

#include <algorithm>
#include <string>
#include <utility>

#include "job/kinds/elementwise.h"
#include "job/kinds/movement.h"
#include "job/kinds/products.h"
#include "job/ops/builder.h"
#include "job/ops/checks.h"
#include "job/ops/contraction_order.h"
#include "job/ops/einsum_equation.h"
#include "job/ops/op_table.h"

namespace troupe {
namespace {

bool Has(std::string_view labels, char label) { return labels.find(label) != std::string::npos; }

// Those of `labels` that are, or are not, among `others`, in their order.
std::string Among(std::string labels, std::string_view others) {
  std::erase_if(labels, [&](char label) { return !Has(others, label); });
  return labels;
}
std::string Without(std::string labels, std::string_view others) {
  std::erase_if(labels, [&](char label) { return Has(others, label); });
  return labels;
}

// Where each of `labels` is in `order`.
Shape Positions(std::string_view labels, std::string_view order) {
  Shape positions;
  for (const char label : labels) positions.push_back(static_cast<int64_t>(order.find(label)));
  return positions;
}

struct Tensor {
  ValueId value = kNoValue;
  std::string labels;
};

// The roles of the labels in a product, each group in the order that the kernel will see.
struct Product {
  const Tensor* a = nullptr;
  const Tensor* b = nullptr;
  std::string batch;
  std::string depth;
  std::string rows;
  std::string columns;

  bool transpose_a() const { return !rows.empty() && a->labels == batch + depth + rows; }
  bool transpose_b() const { return !columns.empty() && b->labels == batch + columns + depth; }
  std::string a_labels() const { return transpose_a() ? a->labels : batch + rows + depth; }
  std::string b_labels() const { return transpose_b() ? b->labels : batch + depth + columns; }
  std::string result_labels() const { return batch + rows + columns; }
};

class Lowering {
 public:
  Lowering(Builder& builder, Equation equation)
      : builder_(builder), equation_(std::move(equation)) {}

  absl::StatusOr<ValueId> Run(std::span<const ValueId> inputs) && {
    for (size_t index = 0; index < inputs.size(); ++index) {
      tensors_.push_back(DropBroadcastAxes(Diagonal({inputs[index], equation_.operands[index]})));
    }
    for (size_t index = 0; index < inputs.size(); ++index) {
      const Tensor operand = std::exchange(tensors_[index], {});
      tensors_[index] = SumAllBut(operand, NeededLabels());
      equation_.operands[index] = tensors_[index].labels;
    }
    for (const auto& [first, second] : ChooseContractionOrder(equation_)) {
      const Tensor a = std::exchange(tensors_[first], {});
      const Tensor b = std::exchange(tensors_[second], {});
      const std::string labels = Among(a.labels + Without(b.labels, a.labels), NeededLabels());
      TROUPE_RETURN_IF_ERROR(Annotate(CheckShape(equation_.ShapeOf(labels)),
                                      "a product of some of its operands is too large"));
      const bool is_last = tensors_.size() + 2 == 2 * inputs.size();
      const std::string& wanted = is_last ? equation_.output : labels;
      const bool sums = !Without(a.labels, labels).empty();
      tensors_.push_back(sums ? Contract(a, b, wanted, is_last) : Multiply(a, b, wanted));
    }
    const ValueId result = Arrange(tensors_.back(), equation_.output);
    return result == inputs[0] ? builder_.Emit(ops::kIdentity, {result}) : result;
  }

 private:
  // Those of the output, and of the tensors that have not been used up.
  std::string NeededLabels() const {
    std::string labels = equation_.output;
    for (const Tensor& tensor : tensors_) labels += tensor.labels;
    return labels;
  }

  Tensor Diagonal(const Tensor& tensor) {
    std::string labels;
    for (size_t axis = 0; axis < tensor.labels.size(); ++axis) {
      if (Has(labels, tensor.labels[axis])) continue;
      labels += tensor.labels[axis];
    }
    if (labels == tensor.labels) return tensor;
    return {builder_.Emit(ops::kDiagonal({Positions(tensor.labels, labels)}), {tensor.value}),
            labels};
  }

  // The tensor is constant along such an axis, as it is along any label that it lacks.
  Tensor DropBroadcastAxes(const Tensor& tensor) {
    std::string labels;
    for (size_t axis = 0; axis < tensor.labels.size(); ++axis) {
      const char label = tensor.labels[axis];
      if (builder_.shape(tensor.value)[axis] == equation_.sizes.at(label)) labels += label;
    }
    return {Reshape(tensor.value, equation_.ShapeOf(labels)), labels};
  }

  Tensor SumAllBut(const Tensor& tensor, std::string_view needed) {
    const std::string kept = Among(tensor.labels, needed);
    if (kept == tensor.labels) return tensor;
    const Shape axes = Positions(Without(tensor.labels, kept), tensor.labels);
    return {Reshape(builder_.Sum(tensor.value, axes), equation_.ShapeOf(kept)), kept};
  }

  ValueId Reshape(ValueId value, Shape shape) {
    return builder_.shape(value) == shape ? value : builder_.Reshape(value, std::move(shape));
  }

  ValueId Arrange(const Tensor& tensor, std::string_view order) {
    if (tensor.labels == order) return tensor.value;
    return builder_.Transpose(tensor.value, Positions(order, tensor.labels));
  }

  // With nothing to sum, a matrix product would be a batch of tiny ones.
  Tensor Multiply(const Tensor& a, const Tensor& b, const std::string& labels) {
    const auto align = [&](const Tensor& tensor) {
      Shape shape;
      for (const char label : labels) {
        if (Has(tensor.labels, label)) {
          shape.push_back(equation_.sizes.at(label));
        } else if (!shape.empty()) {
          shape.push_back(1);
        }
      }
      return Reshape(Arrange(tensor, Among(labels, tensor.labels)), std::move(shape));
    };
    const ValueId left = align(a);
    return {builder_.Emit(ops::kMul, {left, align(b)}), labels};
  }

  // The ways to multiply that could save a transpose: each group is in some tensor's order.
  static std::vector<Product> Candidates(const Tensor& first, const Tensor& second,
                                         const std::string& result) {
    std::vector<Product> products;
    for (const auto& [a, b] : {std::pair(&first, &second), std::pair(&second, &first)}) {
      const std::string shared = Among(a->labels, b->labels);
      for (const std::string& batch : {a->labels, b->labels, result}) {
        for (const std::string& depth : {a->labels, b->labels}) {
          for (const std::string& rows : {a->labels, result}) {
            for (const std::string& columns : {b->labels, result}) {
              products.push_back({a, b, Among(Among(batch, shared), result), Without(depth, result),
                                  Without(rows, b->labels), Without(columns, a->labels)});
            }
          }
        }
      }
    }
    return products;
  }

  // Copies as few elements as it can, counting the result if that must be in the order of `labels`.
  Tensor Contract(const Tensor& a, const Tensor& b, const std::string& labels, bool in_order) {
    const auto copied = [&](const std::string& from, const std::string& to) {
      return from == to ? 0 : ElementCount(equation_.ShapeOf(from));
    };
    const Product product = std::ranges::min(Candidates(a, b, labels), {}, [&](const Product& way) {
      return copied(way.a->labels, way.a_labels()) + copied(way.b->labels, way.b_labels()) +
             (in_order ? copied(way.result_labels(), labels) : 0);
    });
    const ValueId left = Arrange(*product.a, product.a_labels());
    const ValueId right = Arrange(*product.b, product.b_labels());
    return {builder_.Emit(ops::kContract({std::ssize(product.batch), std::ssize(product.depth),
                                          product.transpose_a(), product.transpose_b()}),
                          {left, right}),
            product.result_labels()};
  }

  Builder& builder_;
  Equation equation_;
  std::vector<Tensor> tensors_;  // Numbered as in a ContractionOrder, and cleared once used.
};

absl::StatusOr<ValueId> BuildEinsum(Builder& builder, std::span<const ValueId> inputs,
                                    const proto::Op& op) {
  TROUPE_RETURN_IF_ERROR(RequireFloat(builder, inputs));
  std::vector<Shape> shapes;
  for (const ValueId input : inputs) shapes.push_back(builder.shape(input));
  TROUPE_ASSIGN_OR_RETURN(Equation equation, ParseEquation(op.einsum().equation(), shapes));
  TROUPE_RETURN_IF_ERROR(CheckShape(equation.ShapeOf(equation.output)));
  return Lowering(builder, std::move(equation)).Run(inputs);
}

}  // namespace

void DefineEinsumOps(OpTable& table) {
  constexpr int kMostOperands = 256;  // Ordering them takes cubic time.
  table.Define(proto::Op::kEinsum, {1, kMostOperands, BuildEinsum});
}

}  // namespace troupe
