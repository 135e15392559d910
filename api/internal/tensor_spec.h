// All that is known about a tensor without its value, which is the same on every rank.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "api/placement.h"
#include "api/tensor.h"
#include "job/graph/graph.h"

namespace troupe::api {

// Lives as long as the process, so that the compiler's layouts can point into it.
struct PlacementRecord {
  absl::Status status;
  bool is_cuda = false;
  troupe::Placement mesh;
};

// A local tensor's device, or a global tensor's placement.
class Location {
 public:
  explicit Location(Device device = {}) : device_(device) {}
  explicit Location(const Placement& placement) : placement_(placement) {}
  // Refuses options that contradict one another.
  static absl::StatusOr<Location> From(const TensorOptions& options);

  bool is_global() const { return placement_.has_value(); }
  bool is_cuda() const { return placement_ ? placement_->is_cuda() : device_.is_cuda(); }
  const std::optional<Placement>& placement() const { return placement_; }
  Device device() const { return device_; }
  // To the compiler, a local tensor is on the only rank there is.
  const troupe::Placement* mesh() const;
  // As in "local on cpu".
  std::string description() const;

  // Whether one graph of the compiler's can span both.
  bool SharesEngineWith(const Location& other) const;
  void AppendTo(std::string& key) const;
  bool operator==(const Location&) const = default;

 private:
  std::optional<Placement> placement_;
  Device device_;
};

struct TensorSpec {
  TensorType type;
  Location location;
  Layout layout;
  std::string key;  // Equal for equal specs, and never the start of another's.
};
using SpecPointer = std::shared_ptr<const TensorSpec>;

SpecPointer NewSpec(TensorType type, const Location& location, Sbps sbp);
// Checks what a user wrote.
absl::StatusOr<SpecPointer> ParseSpec(TensorType type, const Location& location,
                                      std::string_view sbp);
SpecPointer WithoutPartial(const TensorSpec& spec);
// Also with plain splits for those in blocks: what a job can write.
SpecPointer Writable(const TensorSpec& spec);

// Of a value whose layout is chosen, and whose ranks are those of one of `locations`.
SpecPointer SpecOf(const troupe::Graph& graph, ValueId value, std::span<const Location> locations);
// Appends a variable. Programs and plans take all memory that tensors own as variables.
ValueId AddVariable(troupe::Graph& graph, const TensorSpec& spec, std::string name);

template <typename T>
void AppendBytes(std::string& key, const T& value) {
  key.append(reinterpret_cast<const char*>(&value), sizeof(value));
}
void AppendSbp(std::string& key, std::span<const Sbp> sbp);

}  // namespace troupe::api
