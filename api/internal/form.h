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
class Site {
 public:
  explicit Site(Device device = {}) : device_(device) {}
  explicit Site(const Placement& placement) : placement_(placement) {}
  // Refuses options that contradict one another.
  static absl::StatusOr<Site> From(const TensorOptions& options);

  bool is_global() const { return placement_.has_value(); }
  bool is_cuda() const { return placement_ ? placement_->is_cuda() : device_.is_cuda(); }
  const std::optional<Placement>& placement() const { return placement_; }
  Device device() const { return device_; }
  // To the compiler, a local tensor is on the only rank there is.
  const troupe::Placement* mesh() const;
  // As in "local on cpu".
  std::string description() const;

  // Whether one graph of the compiler's can span both.
  bool SharesEngineWith(const Site& other) const;
  void AppendTo(std::string& key) const;
  bool operator==(const Site&) const = default;

 private:
  std::optional<Placement> placement_;
  Device device_;
};

struct Form {
  TensorType type;
  Site site;
  Layout layout;
  std::string key;  // Equal for equal forms, and never the start of another's.
};
using FormPointer = std::shared_ptr<const Form>;

FormPointer NewForm(TensorType type, const Site& site, std::vector<Sbp> sbp);
// Checks what a user wrote.
absl::StatusOr<FormPointer> ParseForm(TensorType type, const Site& site, std::string_view sbp);
FormPointer WithoutPartial(const Form& form);
// Also with plain splits for those in blocks: what a job can write.
FormPointer Writable(const Form& form);

// Of a value whose layout is chosen, and whose ranks are those of one of `sites`.
FormPointer FormOf(const troupe::Graph& graph, ValueId value, std::span<const Site> sites);
// Appends a variable. Programs and plans take all memory that tensors own as variables.
ValueId AddVariable(troupe::Graph& graph, const Form& form, std::string name);

template <typename T>
void AppendBytes(std::string& key, const T& value) {
  key.append(reinterpret_cast<const char*>(&value), sizeof(value));
}
void AppendSbp(std::string& key, std::span<const Sbp> sbp);

}  // namespace troupe::api
