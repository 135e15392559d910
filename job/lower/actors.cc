#include "job/lower/actors.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "job/passes/schedule.h"

namespace troupe {
namespace {

using proto::Actor;
constexpr int kNone = -1;

class ActorBuilder {
 public:
  ActorBuilder(bool one_op_per_actor, proto::Plan& plan)
      : one_op_per_actor_(one_op_per_actor), plan_(plan), histories_(plan.buffer_size()) {}

  void Run(std::deque<Task> tasks) {
    const bool communicates = std::ranges::count(tasks, Actor::COMMUNICATION, &Task::stream) > 0;
    if (communicates) AddMarker("begin step", Actor::FORWARD, kProloguePhase);
    for (; !tasks.empty(); tasks.pop_front()) Append(tasks.front());
    if (communicates) AddMarker("end step", Actor::UPDATE, actor(last_actor()).phase());
    NameActors();
    Order();
    if (communicates) HoldBackCommunication();
    for (int buffer = 0; buffer < histories_.size(); ++buffer) CloseVersion(buffer);
    AddRegisters();
  }

 private:
  // Who wrote a buffer last, and who has read it since.
  struct History {
    int writer = kNone;
    std::vector<int> readers;
  };
  // Producer, consumers, and whether it passes a piece for each micro-batch.
  using RegisterKey = std::tuple<int, std::vector<int>, bool>;

  const Actor& actor(int index) const { return plan_.actor(index); }
  int last_actor() const { return plan_.actor_size() - 1; }

  // Actors with no work, between which all of a step's communication happens. Without them a
  // buffer's memory could still be in use by the step before.
  void AddMarker(std::string_view name, Actor::Role role, int phase) {
    Actor& marker = *plan_.add_actor();
    marker.set_name(name);
    marker.set_role(role);
    marker.set_phase(phase);
    last_position_ = kNone;
  }

  // The latest communication that `task` must wait for.
  int CommunicationBefore(const Task& task) const {
    int latest = kNone;
    const auto consider = [&](int index) {
      if (index != kNone && actor(index).stream() == Actor::COMMUNICATION) {
        latest = std::max(latest, index);
      }
    };
    for (const proto::Operand& input : task.instruction.input()) {
      consider(histories_[input.buffer()].writer);
    }
    for (const proto::Operand& output : task.instruction.output()) {
      consider(histories_[output.buffer()].writer);
      for (const int reader : histories_[output.buffer()].readers) consider(reader);
    }
    return latest;
  }

  bool Continues(const Task& task) const {
    if (last_position_ == kNone || actor(last_actor()).stream() != task.stream) return false;
    if (task.position == last_position_) return true;
    const Actor& last = actor(last_actor());
    // An actor waits for all its inputs before it starts, so a new wait starts a new actor.
    return task.stream == Actor::COMPUTE && !one_op_per_actor_ && task.phase == last.phase() &&
           static_cast<Actor::Role>(task.role) == last.role() &&
           task.per_micro_batch == last.per_micro_batch() && CommunicationBefore(task) <= awaited_;
  }

  void Append(Task& task) {
    if (!Continues(task)) {
      Actor& added = *plan_.add_actor();
      added.set_stream(task.stream);
      added.set_role(static_cast<Actor::Role>(task.role));
      added.set_phase(task.phase);
      added.set_per_micro_batch(task.per_micro_batch);
    }
    last_position_ = task.position;
    if (task.stream == Actor::COMPUTE) awaited_ = std::max(awaited_, CommunicationBefore(task));
    for (const proto::Operand& input : task.instruction.input()) Read(input.buffer());
    for (const proto::Operand& output : task.instruction.output()) Write(output.buffer());
    *plan_.mutable_actor(last_actor())->add_instruction() = std::move(task.instruction);
  }

  void Read(int buffer) {
    History& history = histories_[buffer];
    const bool known = !history.readers.empty() && history.readers.back() == last_actor();
    if (known || history.writer == last_actor() || AddsInTurn(buffer)) return;
    history.readers.push_back(last_actor());
  }

  // Two actors add to one total in each micro-batch, as the uses of a tied weight do. A register
  // would pass it on only after the last micro-batch, and their stream's order is enough.
  bool AddsInTurn(int buffer) const {
    const int writer = histories_[buffer].writer;
    const auto repeats = [&](int index) {
      return actor(index).per_micro_batch() && actor(index).stream() == Actor::COMPUTE;
    };
    return writer != kNone && !plan_.buffer(buffer).per_micro_batch() && repeats(writer) &&
           repeats(last_actor());
  }

  void Write(int buffer) {
    History& history = histories_[buffer];
    if (history.writer == last_actor()) return;
    const auto elsewhere = [&](int other) {
      return other != kNone && actor(other).stream() != actor(last_actor()).stream();
    };
    if (elsewhere(history.writer)) Read(buffer);
    std::array<int, Actor::Stream_ARRAYSIZE> last_readers;
    last_readers.fill(kNone);
    for (const int reader : history.readers) last_readers[actor(reader).stream()] = reader;
    for (const int reader : last_readers) {
      if (elsewhere(reader)) orderings_.emplace(reader, last_actor());
    }
    CloseVersion(buffer);
    history = {last_actor()};
  }

  void CloseVersion(int buffer) {
    History& history = histories_[buffer];
    if (history.writer == kNone || history.readers.empty()) return;
    const bool per_micro_batch = plan_.buffer(buffer).per_micro_batch();
    registers_[{history.writer, std::move(history.readers), per_micro_batch}].push_back(buffer);
  }

  void NameActors() {
    for (Actor& named : *plan_.mutable_actor()) {
      if (named.instruction().empty()) continue;
      const std::string& first = named.instruction().begin()->name();
      const std::string& last = named.instruction().rbegin()->name();
      constexpr std::array kVerbs = {"", "move ", "load ", "upload "};
      named.set_name(
          absl::StrCat(kVerbs[named.stream()], first, first == last ? "" : " .. " + last));
    }
  }

  void Order() {
    std::vector<std::pair<int64_t, int>> firings;
    const int64_t count = plan_.micro_batches();
    for (int index = 0; index < plan_.actor_size(); ++index) {
      const int64_t first = actor(index).per_micro_batch() ? 0 : count - 1;
      for (int64_t micro_batch = first; micro_batch < count; ++micro_batch) {
        firings.emplace_back(TimeOf(actor(index).phase(), micro_batch), index);
      }
    }
    std::ranges::sort(firings);
    for (const auto& [time, index] : firings) plan_.add_order(index);
  }

  void HoldBackCommunication() {
    int compute = 0;
    int repeated_compute = 0;
    int communication = kNone;
    for (int index = 1; index < last_actor(); ++index) {
      if (actor(index).stream() == Actor::COMPUTE) {
        compute = index;
        if (actor(index).per_micro_batch()) repeated_compute = index;
      } else if (actor(index).stream() == Actor::COMMUNICATION) {
        communication = index;
        // What precedes the head of a phase differs from one micro-batch to the next. Only its
        // slots hold such an actor back.
        const bool same_phase = actor(repeated_compute).phase() == actor(index).phase();
        const int before = !actor(index).per_micro_batch() ? compute
                           : same_phase                    ? repeated_compute
                                                           : 0;
        orderings_.emplace(before, index);
      }
    }
    orderings_.emplace(communication, last_actor());
  }

  int SlotsOf(const RegisterKey& key) const {
    const auto& [producer, consumers, per_micro_batch] = key;
    const Actor& source = actor(producer);
    const int span = actor(consumers.back()).phase() - source.phase();
    const int in_flight = static_cast<int>(std::min<int64_t>(
        per_micro_batch ? span / kPhasesPerMicroBatch + 1 : 1, plan_.micro_batches()));
    // One more lets the next batch load, or the next transfer proceed, while this one is in use.
    if (source.stream() == Actor::LOADER || source.stream() == Actor::UPLOAD) return in_flight + 1;
    const bool transfers = source.phase() % 2 != 0 || actor(consumers.back()).phase() % 2 != 0;
    return per_micro_batch && transfers ? std::max(in_flight, 2) : in_flight;
  }

  void AddRegisters() {
    for (const auto& [key, buffers] : registers_) {
      for (const int consumer : std::get<1>(key)) orderings_.erase({std::get<0>(key), consumer});
    }
    for (const auto& [before, after] : orderings_) {
      registers_[{
          before, {after}, actor(before).per_micro_batch() && actor(after).per_micro_batch()}];
    }
    for (const auto& [key, buffers] : registers_) {
      const auto& [producer, consumers, per_micro_batch] = key;
      proto::Register& added = *plan_.add_registers();
      added.set_slots(SlotsOf(key));
      added.set_per_micro_batch(per_micro_batch);
      added.mutable_buffer()->Assign(buffers.begin(), buffers.end());
      added.set_name(buffers.empty() ? "after " + actor(producer).name()
                                     : plan_.buffer(buffers[0]).name());
      if (buffers.size() > 1)
        absl::StrAppend(added.mutable_name(), " and ", buffers.size() - 1, " more");
      for (const int buffer : buffers) {
        proto::PlannedBuffer& planned = *plan_.mutable_buffer(buffer);
        planned.set_slots(std::max(planned.slots(), added.slots()));
      }
      plan_.mutable_actor(producer)->add_output(plan_.registers_size() - 1);
      for (const int consumer : consumers) {
        plan_.mutable_actor(consumer)->add_input(plan_.registers_size() - 1);
      }
    }
  }

  const bool one_op_per_actor_;
  proto::Plan& plan_;
  std::vector<History> histories_;
  int last_position_ = kNone;
  int awaited_ = kNone;  // The latest communication that the compute stream has waited for.
  std::map<RegisterKey, std::vector<int>> registers_;
  std::set<std::pair<int, int>> orderings_;
};

}  // namespace

void BuildActors(std::deque<Task> tasks, bool one_op_per_actor, proto::Plan& plan) {
  ActorBuilder(one_op_per_actor, plan).Run(std::move(tasks));
}

}  // namespace troupe
