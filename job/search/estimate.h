// A strategy's step and memory, from totals of the model and with no plan. It takes microseconds,
// and is good enough to say which few strategies are worth compiling.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string_view>
#include <tuple>
#include <vector>

#include "base/status.h"
#include "job/format/job_file.h"
#include "job/kinds/device_kind.h"
#include "job/report/hardware.h"
#include "job/search/model_cost.h"
#include "job/search/strategy.h"

namespace troupe {

struct Estimate {
  double seconds = 0;
  double bytes = 0;  // On the fullest rank.
};

class Estimator {
 public:
  static absl::StatusOr<Estimator> Of(const JobFile& file, const Hardware& hardware,
                                      DeviceKind device);

  Estimate operator()(const Strategy& strategy);

  // What the model has to split. 0: it has none.
  int64_t key_heads() const { return key_heads_; }
  int64_t experts() const { return experts_; }
  int64_t narrow_places() const { return narrow_places_; }

 private:
  // Of a node: its kind and FLOPs, and the bytes of its activations and of its weights.
  using Kernel = std::tuple<std::string_view, double, double, double>;
  // A strategy with all that it leaves open filled in.
  struct Case;

  Estimator() = default;
  void AddNodes(const Graph& graph);
  void AddSavedBytes(const Graph& graph);
  double Imbalance(int64_t chunks);
  double ComputeSeconds(const Case& each) const;
  double LayerTrafficSeconds(const Case& each) const;
  double WeightTrafficSeconds(const Case& each) const;
  double StateBytes(const Case& each) const;
  double ActivationBytes(const Case& each) const;

  Hardware hardware_;
  bool overlaps_ = false;
  proto::Train train_;
  bool trains_ = false;
  int64_t batch_ = 1;
  double width_ = 1;  // An activation's bytes, as a share of those in F32.

  std::vector<OpProfile> ops_;
  std::map<int64_t, double> imbalances_;  // By the number of chunks.
  std::map<Kernel, double> kernels_;      // With how many there are.
  double trained_bytes_ = 0;              // Those of experts included.
  double frozen_bytes_ = 0;
  double expert_bytes_ = 0;
  double largest_variable_bytes_ = 0;
  double optimizer_states_ = 0;
  // For the backward pass: with no recomputation, with the cheap one and with all.
  std::array<double, 3> saved_bytes_ = {};
  double checkpoints_ = 1;
  double largest_activation_bytes_ = 0;
  int64_t narrow_places_ = 0;
  double narrow_bytes_ = 0;  // What crosses the usual one.
  double attention_bytes_ = 0;
  double attentions_ = 0;
  double routed_products_ = 0;
  int64_t key_heads_ = 0;
  int64_t experts_ = 0;
};

}  // namespace troupe
