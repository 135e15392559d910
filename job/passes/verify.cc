#include "job/passes/verify.h"

#include <vector>

#include "job/graph/op_definition.h"

namespace troupe {
namespace {

// What is wrong with `node`, or nothing. Marks its outputs as defined.
std::string_view FlawOf(const Graph& graph, const Node& node, std::vector<bool>& defined) {
  const bool placed = node.outputs.empty() || !graph.layout(node.outputs[0]).sbp.empty();
  for (const ValueId input : node.inputs) {
    if (input < 0 || !defined[input]) return "reads a value that is not defined yet";
    if (graph.values[input].per_micro_batch && !node.per_micro_batch) {
      return "runs once a step but reads a micro-batch";
    }
    if (placed && !node.Is("reshard") && graph.layout(input).placement != node.placement) {
      return "reads a value on another placement";
    }
  }
  for (const ValueId output : node.outputs) {
    if (defined[output]) return "defines a value again";
    defined[output] = true;
    const Layout& layout = graph.layout(output);
    if (layout.placement != node.placement) return "writes a value on another placement";
    if (placed && layout.sbp.size() != node.placement->axes())
      return "writes a value with no layout";
  }
  return {};
}

}  // namespace

absl::Status Verify(const Graph& graph, std::string_view pass) {
  std::vector<bool> defined(graph.values.size());
  for (const Node& node : graph.nodes) {
    if (const std::string_view flaw = FlawOf(graph, node, defined); !flaw.empty()) {
      return absl::InternalError(absl::StrCat("compiler bug after ", pass, ": ", node.op->name,
                                              " for ", graph.origins[node.origin].description, " ",
                                              flaw));
    }
  }
  return absl::OkStatus();
}

}  // namespace troupe
