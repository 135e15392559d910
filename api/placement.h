// Where a tensor can be. Both kinds of place are one word, and are copied and compared as such.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/shape.h"
#include "base/status.h"

namespace troupe::api {

// Of a local tensor.
class Device {
 public:
  Device() = default;
  static Device cpu() { return {}; }
  static Device cuda(int index = 0) { return {true, index}; }

  bool is_cuda() const { return is_cuda_; }
  int index() const { return index_; }
  // As in "cpu" or "cuda:1".
  std::string name() const;

  bool operator==(const Device&) const = default;

 private:
  Device(bool is_cuda, int index) : is_cuda_(is_cuda), index_(index) {}

  bool is_cuda_ = false;
  int index_ = 0;
};

struct PlacementRecord;

// Of a global tensor: ranks in a row-major mesh, each with its own device of one kind.
class Placement {
 public:
  // `device` is "cpu" or "cuda". One size of the mesh may be -1, and no sizes mean one axis.
  Placement(std::string_view device, const std::vector<int>& ranks, const Shape& mesh = {});
  // Every rank of the launch.
  static Placement all(std::string_view device = "cpu", const Shape& mesh = {});

  // A placement that is not valid has no ranks, and whatever uses it fails with this.
  const absl::Status& status() const;
  bool is_cuda() const;
  const std::vector<int>& ranks() const;
  const Shape& mesh() const;
  bool contains(int rank) const;
  // As in "cpu[0, 1]" or "cuda[0, 1, 2, 3] as [2, 2]".
  const std::string& name() const;

  bool operator==(const Placement&) const = default;

  // For the library.
  const PlacementRecord& record() const { return *record_; }

 private:
  const PlacementRecord* record_;
};

}  // namespace troupe::api
