// The record of eager ops that backward() walks.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "api/internal/state.h"

namespace troupe::api {

struct TapeEntry {
  // An input's producer, or the input itself if it has none. An entry thus keeps no activation
  // alive that its gradient does not read.
  struct Edge {
    std::shared_ptr<TapeEntry> producer;
    Tensor leaf;
  };
  // From the result's gradient, one for each edge.
  using Differentiate = std::function<absl::StatusOr<Tensors>(const Tensor& gradient)>;

  ~TapeEntry();

  int64_t order = 0;  // Above that of its inputs' producers.
  std::vector<Edge> edges;
  Differentiate differentiate;  // Unset once it has been used.
};

// Makes `result` require a gradient, which `differentiate` passes on to `inputs`.
void Tape(const Tensor& result, std::span<const Tensor> inputs,
          TapeEntry::Differentiate differentiate);

}  // namespace troupe::api
