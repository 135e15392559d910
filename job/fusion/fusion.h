// Passes that make a step cheaper and leave its results as they are, up to rounding. Each rewrites
// one block. All but the first run once layouts are chosen, so no sharding rule or gradient needs
// to know of them. job/kinds/ describes the forms that they call for.
#pragma once

#include "job/graph/graph.h"

namespace troupe {

// Runs products that share an input as one. It comes before autograd, and uses only plain ops.
void JoinProducts(Graph& graph);

// These come before ChoosePrecision.

// Lets attention and rotary embeddings read heads where the projections wrote them.
void ReadHeadsInPlace(Graph& graph);
// Computes a cross-entropy over whole classes together with its gradient.
void MergeCrossEntropy(Graph& graph);
// Pads a large number of classes for such a kernel, so that the products around it are aligned.
void PadClasses(Graph& graph);
// Stores the images around convolutions with their channels last. Only GPU kernels take those.
void StoreChannelsLast(Graph& graph);

// These come after Schedule, and keep its order.

// Joins elementwise ops to one another, and to the products and norms beside them.
void FuseNeighbours(Graph& graph);
// Puts an op's output in the memory of its spare input, where nothing else needs that.
void OverwriteSpareInputs(Graph& graph);
// Has the optimiser write the BF16 copies of the weights.
void UpdateBF16Copies(Graph& graph);

}  // namespace troupe
