// Passes that make a step cheaper and leave its results as they are, up to rounding. Each rewrites
// one block, and returns false only if it changed nothing. They run once layouts are chosen, so no
// sharding rule or gradient needs to know of them. job/kinds/ describes the forms that they call
// for.
#pragma once

#include "job/graph/graph.h"

namespace troupe {

// These come before ChoosePrecision.

// Lets attention and rotary embeddings read heads where the projections wrote them.
bool ReadHeadsInPlace(Graph& graph);
// Computes a cross-entropy over whole classes together with its gradient.
bool MergeCrossEntropy(Graph& graph);
// Pads a large number of classes for such a kernel, so that the products around it are aligned.
bool PadClasses(Graph& graph);
// Stores the images around convolutions with their channels last.
bool StoreChannelsLast(Graph& graph);

// This comes before AssignPhases.

// Has an elementwise gradient compute again the activations that follow from what it reads anyway.
bool Rematerialize(Graph& graph);

// These come after AssignPhases, and keep the order of its phases.

// Joins elementwise ops to one another, and to the products and norms beside them.
bool FuseNeighbours(Graph& graph);
// Has a chain or a norm's gradient also write its result's column sums, and the norm a BF16 copy.
// Only GPU kernels do those.
bool FuseColumnSums(Graph& graph);
// Puts a large head, its cross-entropy and its gradients side by side, to be lowered in chunks.
bool ChunkHeads(Graph& graph);
// Puts an op's output in the memory of its spare input, where nothing else needs that.
bool OverwriteSpareInputs(Graph& graph);
// Has a product add each micro-batch's gradient to the total itself.
bool AccumulateInProducts(Graph& graph);
// Has the optimiser write the BF16 copies of the weights.
bool UpdateBF16Copies(Graph& graph);

}  // namespace troupe
