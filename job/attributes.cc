#include "job/attributes.h"

namespace troupe {
namespace {

template <typename T>
T ValueOr(const Attributes::Value* value, T fallback) {
  if (value == nullptr) return fallback;
  return std::get<T>(*value);
}

}  // namespace

Attributes& Attributes::Set(std::string_view name, Value value) {
  std::erase_if(entries_, [&](const Entry& entry) { return entry.first == name; });
  entries_.emplace_back(name, std::move(value));
  return *this;
}

int64_t Attributes::Integer(std::string_view name, int64_t fallback) const {
  return ValueOr(Find(name), fallback);
}

double Attributes::Real(std::string_view name, double fallback) const {
  return ValueOr(Find(name), fallback);
}

Shape Attributes::Integers(std::string_view name) const { return ValueOr(Find(name), Shape()); }

std::string Attributes::Text(std::string_view name) const {
  return ValueOr(Find(name), std::string());
}

const Attributes::Value* Attributes::Find(std::string_view name) const {
  for (const auto& [key, value] : entries_) {
    if (key == name) return &value;
  }
  return nullptr;
}

}  // namespace troupe
