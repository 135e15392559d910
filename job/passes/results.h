// What a step leaves behind: outputs, and the few numbers that all ranks must agree on.
#pragma once

#include <string_view>

#include "job/graph/graph.h"
#include "job/ops/builder.h"

namespace troupe {

inline constexpr std::string_view kSquaredNormOf = "squared norm of ";
inline constexpr std::string_view kLossWeight = "weight";

// Whether the node is the part of a cross-entropy that takes the logits and the labels.
bool IsCrossEntropy(const Node& node);

// Before layouts are chosen. Adds the metrics "labels" and "correct" if the loss has one
// cross-entropy, and kLossWeight if it is that cross-entropy, whose mean is over labels, not
// samples.
void AddAccuracy(Graph& graph);

// Copies each output, as a sum if it is partial, to memory that outlives the step. Returns whether
// there are any.
bool AddOutputs(Graph& graph);

// Adds a metric for each trained variable: the squared norm of its reduced gradient, to which each
// element counts once. They follow one another, and their names start with kSquaredNormOf.
void AddGradientNorms(Graph& graph);

// Adds the metrics "faults" and "stops", sums all metrics with one all-reduce over all ranks, and
// reports them to the host. Returns them as a vector. Where a metric's value is itself a vector,
// the following metrics name its other elements.
ValueId AddSummary(Graph& graph);

// A builder for the end of the step, on all ranks.
Builder StepBuilder(Graph& graph, std::string_view name);

}  // namespace troupe
