#include "job/passes/dictated_splits.h"

#include <algorithm>

#include "job/kinds/layers.h"
#include "job/kinds/products.h"

namespace troupe {
namespace {

constexpr int kHeads = 1;
constexpr int kQueries = 2;
constexpr int kSavedLogSumExp = 5;  // Among the inputs of attention's gradient.

Sbps Arriving(const SignatureRequest& request, int input) {
  return SbpOnArrival(*request.available[input][0], request.placement);
}

// Splits `axis` of that operand along the mesh axis.
void Dictate(SignatureRequest& request, int mesh_axis, int operand, int axis) {
  std::vector<Factor>& factors = request.rule.factors;
  const auto factor =
      std::ranges::find(factors, axis, [&](const Factor& each) { return each.axes[operand]; });
  factor->only_on_request = false;
  request.dictated.resize(request.placement->axes(), Factor::kAbsent);
  request.dictated[mesh_axis] = static_cast<int>(factor - factors.begin());
}

void DictateAttention(SignatureRequest& request) {
  const Shape& mesh = request.placement->mesh();
  const Sbps q = Arriving(request, 0);
  int64_t sharing_heads = 1;
  for (int axis = 0; axis < mesh.size(); ++axis) {
    if (q[axis].Splits(kHeads)) sharing_heads *= mesh[axis];
  }
  const int64_t groups = (*request.operands.shapes[1])[kHeads];
  for (int axis = 0; axis < mesh.size(); ++axis) {
    if (!q[axis].Splits(kQueries) || mesh[axis] == 1) continue;
    const bool has_heads = groups % (sharing_heads * mesh[axis]) == 0;
    if (has_heads) sharing_heads *= mesh[axis];
    Dictate(request, axis, 0, has_heads ? kHeads : kQueries);
    if (!request.required) request.wanted.assign(mesh.size(), Sbp::Any());
    request.required = true;
    if (request.wanted[axis].is_any()) request.wanted[axis] = Sbp::Split(kQueries);
  }
}

// Splits the operand as `like` is split, along those mesh axes that split one of its first axes.
void Follow(SignatureRequest& request, int operand, const Sbps& like, int axes) {
  for (int axis = 0; axis < like.size(); ++axis) {
    if (like[axis].is_split() && like[axis].axis < axes)
      Dictate(request, axis, operand, like[axis].axis);
  }
}

}  // namespace

void DictateSplits(const Node& node, SignatureRequest& request) {
  if (node.Is(ops::kAttention)) {
    DictateAttention(request);
  } else if (node.Is(ops::kAttentionBackward)) {
    Follow(request, kSavedLogSumExp, Arriving(request, kSavedLogSumExp), kQueries + 1);
  } else if (node.Is(ops::kRoutedMatmul)) {
    Follow(request, 1, Arriving(request, 1), 1);
  } else if (node.Is(ops::kRoutedMatmulBackwardWeight)) {
    Follow(request, request.operands.inputs, request.wanted, 1);
  }
}

std::vector<int> AxesSplittingQueries(const Graph& graph, const Node& node) {
  if (!node.Is(ops::kAttention, ops::kAttentionBackward)) return {};
  const Sbps& log_sum_exp =
      graph.layout(node.Is(ops::kAttention) ? node.outputs[1] : node.inputs[kSavedLogSumExp]).sbp;
  std::vector<int> axes;
  for (int axis = 0; axis < log_sum_exp.size(); ++axis) {
    if (log_sum_exp[axis].Splits(kQueries)) axes.push_back(axis);
  }
  return axes;
}

}  // namespace troupe
