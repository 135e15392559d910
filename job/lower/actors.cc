#include "job/lower/actors.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "job/plan/plan.h"

namespace troupe {
namespace {

using proto::Actor;
constexpr int kNone = -1;

class ActorBuilder {
 public:
  ActorBuilder(const Timetable& timetable, bool one_op_per_actor, proto::Plan& plan)
      : timetable_(timetable),
        one_op_per_actor_(one_op_per_actor),
        plan_(plan),
        histories_(plan.buffer_size()) {}

  void Run(std::deque<Task> tasks) {
    const bool communicates = std::ranges::any_of(tasks, Communicates, &Task::stream);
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
  // By stream of communication, its latest actor.
  using Awaited = std::array<int, Actor::Stream_ARRAYSIZE>;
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

  // What the compute stream has waited for, once it has also waited for the inputs of `task`.
  Awaited AwaitedWith(const Task& task) const {
    Awaited latest = awaited_;
    const auto consider = [&](int index) {
      if (index == kNone || !Communicates(actor(index).stream())) return;
      int& of_stream = latest[actor(index).stream()];
      of_stream = std::max(of_stream, index);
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
           task.per_micro_batch == last.per_micro_batch() && AwaitedWith(task) == awaited_;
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
    if (task.stream == Actor::COMPUTE) awaited_ = AwaitedWith(task);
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

  // An actor adds to a total in each micro-batch, in a buffer that another has written: a second
  // use of a tied weight, or a neighbour in a bucket. A register would pass it on only after the
  // last micro-batch, and their stream's order is enough.
  bool AddsInTurn(int buffer) const {
    const int writer = histories_[buffer].writer;
    const Actor& reader = actor(last_actor());
    return writer != kNone && !plan_.buffer(buffer).per_micro_batch() && reader.per_micro_batch() &&
           reader.stream() == Actor::COMPUTE && actor(writer).stream() == Actor::COMPUTE &&
           actor(writer).phase() != kProloguePhase;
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
      constexpr std::array kVerbs = {"", "move ", "load ", "upload ", "move "};
      named.set_name(
          absl::StrCat(kVerbs[named.stream()], first, first == last ? "" : " .. " + last));
    }
  }

  void Order() {
    std::vector<std::vector<int>> by_phase(timetable_.transfers.size());
    for (int index = 0; index < plan_.actor_size(); ++index) {
      if (actor(index).phase() == kProloguePhase) {
        plan_.add_order(index);
      } else {
        by_phase[actor(index).phase()].push_back(index);
      }
    }
    turns_.resize(by_phase.size());
    for (int turn = 0; turn < timetable_.turns.size(); ++turn) {
      const auto [phase, micro_batch] = timetable_.turns[turn];
      if (!by_phase[phase].empty()) turns_[phase].push_back(turn);
      for (const int index : by_phase[phase]) {
        if (actor(index).per_micro_batch() || micro_batch == plan_.micro_batches() - 1)
          plan_.add_order(index);
      }
    }
  }

  void HoldBackCommunication() {
    int compute = 0;
    int repeated_compute = 0;
    std::map<Actor::Stream, int> last_to_communicate;
    for (int index = 1; index < last_actor(); ++index) {
      if (actor(index).stream() == Actor::COMPUTE) {
        compute = index;
        if (actor(index).per_micro_batch()) repeated_compute = index;
      } else if (Communicates(actor(index).stream())) {
        last_to_communicate[actor(index).stream()] = index;
        // What precedes the head of a phase differs from one micro-batch to the next. Only its
        // slots hold such an actor back.
        const bool same_phase = actor(repeated_compute).phase() == actor(index).phase();
        const int before = !actor(index).per_micro_batch() ? compute
                           : same_phase                    ? repeated_compute
                                                           : 0;
        orderings_.emplace(before, index);
      }
    }
    for (const auto& [stream, index] : last_to_communicate) orderings_.emplace(index, last_actor());
  }

  // The most micro-batches that the first phase has begun and the second has not finished.
  int InFlight(int from, int to) {
    const auto [known, added] = in_flight_.try_emplace({from, to}, 1);
    for (size_t done = 0; added && done < turns_[to].size(); ++done) {
      const auto begun = std::ranges::upper_bound(turns_[from], turns_[to][done]);
      known->second =
          std::max(known->second, static_cast<int>(begun - turns_[from].begin() - done));
    }
    return known->second;
  }

  int SlotsOf(const RegisterKey& key) {
    const auto& [producer, consumers, per_micro_batch] = key;
    const Actor& source = actor(producer);
    int slots = 1;
    for (const int consumer : per_micro_batch ? std::span(consumers) : std::span<const int>()) {
      slots = std::max(slots, InFlight(source.phase(), actor(consumer).phase()));
      // A second one lets the next transfer proceed while this one is in use.
      if (timetable_.transfers[source.phase()] || timetable_.transfers[actor(consumer).phase()])
        slots = std::max(slots, 2);
    }
    // One more lets the next batch load.
    return source.stream() == Actor::LOADER || source.stream() == Actor::UPLOAD ? slots + 1 : slots;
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

  const Timetable& timetable_;
  const bool one_op_per_actor_;
  proto::Plan& plan_;
  std::vector<History> histories_;
  int last_position_ = kNone;
  Awaited awaited_ = {};                 // By the compute stream. Actor 0 never communicates.
  std::vector<std::vector<int>> turns_;  // By phase, its places in the timetable.
  std::map<std::pair<int, int>, int> in_flight_;
  std::map<RegisterKey, std::vector<int>> registers_;
  std::set<std::pair<int, int>> orderings_;
};

}  // namespace

void BuildActors(std::deque<Task> tasks, const Timetable& timetable, bool one_op_per_actor,
                 proto::Plan& plan) {
  ActorBuilder(timetable, one_op_per_actor, plan).Run(std::move(tasks));
}

}  // namespace troupe
