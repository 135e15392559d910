#include "runtime/observe/kernel_tally.h"

#include <algorithm>
#include <functional>
#include <map>
#include <string>
#include <tuple>
#include <unordered_map>

#include "job/kinds/step.h"
#include "job/kinds/training.h"
#include "job/ops/registry.h"
#include "job/plan/plan.h"
#include "runtime/execute/bind.h"
#include "runtime/kernels/kernel_cost.h"

namespace troupe {
namespace {

// A long job repeats a few kernels, so each is costed once.
class Costs {
 public:
  struct Entry {
    KernelCost cost;
    KernelTally* tally = nullptr;  // Null for what the host does.
    bool reads_step = false;
  };

  Costs(const proto::Plan& plan, DeviceKind device) : plan_(plan), device_(device) {}

  const Entry& Of(const proto::Instruction& instruction) {
    const proto::KernelCall& call = instruction.kernel();
    key_.assign(call.kind()).append(call.attributes());
    const auto append = [&](int64_t number) {
      key_.append(reinterpret_cast<const char*>(&number), sizeof(number));
    };
    append(OwnWorkspaceBytes(plan_, call));
    for (const auto* operands : {&instruction.input(), &instruction.output()}) {
      for (const proto::Operand& operand : *operands) append(operand.part());
    }
    const auto [found, added] = entries_.try_emplace(key_);
    if (!added) return found->second;
    const KernelSpec spec = KernelSpecOf(plan_, instruction);
    if (spec.op.Is(ops::kReadStop, ops::kReadSettings)) return found->second;
    const KernelCost cost = CostOf(spec, device_);
    return found->second = {cost, &TallyOf(call.kind(), cost), ReadsStep(spec.op)};
  }

  KernelTally& TallyOf(const std::string& kind, const KernelCost& cost) {
    return tallies_
        .try_emplace({kind, cost.library, cost.tensor_cores},
                     KernelTally{kind, cost.library, cost.tensor_cores})
        .first->second;
  }

  std::vector<KernelTally> Sorted() const {
    std::vector<KernelTally> all;
    all.reserve(tallies_.size());
    for (const auto& [key, tally] : tallies_) all.push_back(tally);
    std::ranges::stable_sort(all, std::greater(), &KernelTally::bytes);
    return all;
  }

 private:
  const proto::Plan& plan_;
  DeviceKind device_;
  std::string key_;  // Kept for its memory.
  std::unordered_map<std::string, Entry> entries_;
  std::map<std::tuple<std::string, bool, bool>, KernelTally> tallies_;
};

}  // namespace

std::vector<KernelTally> TallyKernels(const proto::Plan& plan, DeviceKind device) {
  Costs costs(plan, device);
  std::vector<bool> reads_step(plan.actor_size());
  for (int index = 0; index < plan.actor_size(); ++index) {
    const int64_t times = plan.actor(index).per_micro_batch() ? plan.micro_batches() : 1;
    ForEachInstruction(plan.actor(index).instruction(), [&](const proto::Instruction& instruction) {
      if (!instruction.has_kernel()) return;
      const Costs::Entry& entry = costs.Of(instruction);
      if (entry.tally == nullptr) return;
      entry.tally->launches += times * entry.cost.launches;
      entry.tally->bytes += static_cast<double>(times) * static_cast<double>(entry.cost.bytes);
      if (entry.reads_step) reads_step[index] = true;
    });
  }
  // A GPU takes a launch to change the step and the micro-batch that its kernels read.
  int64_t current = -1;
  for (const auto [actor, micro_batch] : FiringsOf(plan)) {
    if (device != DeviceKind::kCuda || !reads_step[actor] || current == micro_batch) continue;
    current = micro_batch;
    ++costs.TallyOf("write_counters", {}).launches;
  }
  return costs.Sorted();
}

}  // namespace troupe
