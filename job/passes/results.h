// What a step leaves behind: outputs, and the few numbers that all ranks must agree on.
#pragma once

#include <string_view>

#include "job/graph/graph.h"
#include "job/ops/builder.h"

namespace troupe {

// Whether the node is the part of a cross-entropy that takes the logits and the labels.
bool IsCrossEntropy(const Node& node);

// Before layouts are chosen. Adds the metrics "labels" and "correct" if the loss has one
// cross-entropy, and "weight" if it is that cross-entropy, whose mean is over labels, not samples.
void AddAccuracy(Graph& graph);

// Copies each output, as a sum if it is partial, to memory that outlives the step.
void AddOutputs(Graph& graph);

// Adds the metric "squared_norm" of the reduced gradients, to which each element counts once.
void AddGradientNorm(Graph& graph);

// Adds the metric "faults", sums all metrics with one all-reduce over all ranks, and reports them
// to the host. Returns them as a vector.
ValueId AddSummary(Graph& graph);

// A builder for the end of the step, on all ranks.
Builder StepBuilder(Graph& graph, std::string_view name);

}  // namespace troupe
