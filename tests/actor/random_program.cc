#include "tests/actor/random_program.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <string>

namespace troupe {
namespace {

constexpr int64_t kIncomplete = -1;

int Below(int64_t bound, std::mt19937& random) { return static_cast<int>(random() % bound); }

// Fires actors at random as their inputs appear, and gives each register the slots that this needs.
void ChooseOrder(const std::vector<int>& rates, ActorProgram& program, std::mt19937& random) {
  std::vector<int64_t> fired(rates.size());
  std::vector<int64_t> published(program.registers.size());
  const auto oldest_piece_in_use = [&](int register_index, int64_t newest) {
    for (size_t actor = 0; actor < rates.size(); ++actor) {
      for (const Port& port : program.actors[actor].inputs) {
        if (port.register_index != register_index) continue;
        newest = std::min(newest, fired[actor] / port.firings_per_slot);
      }
    }
    return newest;
  };
  while (std::ssize(program.order) < std::accumulate(rates.begin(), rates.end(), 0)) {
    const int actor = Below(std::ssize(rates), random);
    const auto is_ready = [&](const Port& port) {
      return fired[actor] / port.firings_per_slot < published[port.register_index];
    };
    if (fired[actor] == rates[actor]) continue;
    if (!std::ranges::all_of(program.actors[actor].inputs, is_ready)) continue;
    for (const auto [index, firings_per_slot] : program.actors[actor].outputs) {
      const int64_t piece = fired[actor] / firings_per_slot;
      int& slots = program.registers[index].slots;
      slots = std::max(slots, static_cast<int>(piece - oldest_piece_in_use(index, piece) + 1));
      published[index] = (fired[actor] + 1) / firings_per_slot;
    }
    ++fired[actor];
    program.order.push_back(actor);
  }
}

}  // namespace

ActorProgram RandomProgram(int streams, std::mt19937& random) {
  constexpr std::array kRates = {1, 2, 3, 6};
  ActorProgram program;
  // Firings of each actor in a step, and pieces of each register.
  std::vector<int> rates;
  std::vector<int> pieces;
  for (int actors = 2 + Below(10, random); actors > 0; --actors) {
    const int rate = kRates[Below(kRates.size(), random)];
    ActorSpec actor{"actor " + std::to_string(rates.size()), Below(streams, random)};
    for (int tries = pieces.empty() ? 0 : Below(5, random); tries > 0; --tries) {
      const int index = Below(std::ssize(pieces), random);
      if (rate % pieces[index] == 0) actor.inputs.push_back({index, rate / pieces[index]});
    }
    for (int outputs = 1 + Below(2, random); outputs > 0; --outputs) {
      const int firings_per_slot = std::gcd(rate, kRates[Below(kRates.size(), random)]);
      actor.outputs.push_back({static_cast<int>(pieces.size()), firings_per_slot});
      program.registers.push_back(
          {"register " + std::to_string(pieces.size()), 1 + Below(2, random)});
      pieces.push_back(rate / firings_per_slot);
    }
    rates.push_back(rate);
    program.actors.push_back(actor);
  }
  ChooseOrder(rates, program, random);
  return program;
}

RegisterContents::RegisterContents(const ActorProgram& program) : program_(program) {
  for (const RegisterSpec& spec : program.registers) slots_.emplace_back(spec.slots, kIncomplete);
}

bool RegisterContents::Fire(int actor, int64_t earlier_firings) {
  bool right = true;
  for (const auto [index, firings_per_slot] : program_.actors[actor].inputs) {
    const int64_t piece = earlier_firings / firings_per_slot;
    right = right && slots_[index][piece % std::ssize(slots_[index])] == piece;
  }
  for (const auto [index, firings_per_slot] : program_.actors[actor].outputs) {
    const int64_t piece = earlier_firings / firings_per_slot;
    const bool complete = (earlier_firings + 1) % firings_per_slot == 0;
    slots_[index][piece % std::ssize(slots_[index])] = complete ? piece : kIncomplete;
  }
  return right;
}

}  // namespace troupe
