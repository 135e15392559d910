// Settings that hold on one thread for as long as a local variable lives.
#pragma once

#include <optional>
#include <string>

#include "api/placement.h"

namespace troupe::api {

class Module;

struct ScopeOptions {
  std::string name;  // Added to the path that names ops in errors, plans and traces.
  // Ops run here, and their inputs, which must be global, are moved here.
  std::optional<Placement> placement;
  // In a graph: keep only the last op's result, and compute the rest again for the backward pass.
  bool recompute = false;
};

class Scope {
 public:
  explicit Scope(ScopeOptions options);
  // Calling a module opens this one. A module's other methods can do the same.
  explicit Scope(const Module& module);
  ~Scope();

  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
};

// No gradient flows through the ops under it, so they keep nothing for one.
class NoGrad {
 public:
  NoGrad();
  ~NoGrad();

  NoGrad(const NoGrad&) = delete;
  NoGrad& operator=(const NoGrad&) = delete;

 private:
  bool was_enabled_;
};

}  // namespace troupe::api
