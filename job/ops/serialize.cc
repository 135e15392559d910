#include "job/ops/serialize.h"

#include <bit>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "job/ops/registry.h"

namespace troupe {
namespace {

class Printer final : public FieldVisitor {
 public:
  std::string Finish() && { return std::move(open_[0].text); }

  void Integer(int64_t& value, std::string_view text) override {
    if (text != "false") Append(text.empty() ? absl::StrCat(value) : std::string(text));
  }
  void Real(double& value) override { Append(absl::StrCat(value)); }
  void Operand(int64_t& index) override {
    if (index >= 0) Append(absl::StrCat("#", index));
  }
  void Optional(bool& /*present*/) override {}
  void BeginList(int64_t& /*size*/) override { open_.emplace_back(); }
  void EndList() override { Append(absl::StrCat("[", Close(), "]")); }
  void BeginStruct() override { open_.emplace_back(); }
  void Field(std::string_view name) override { open_.back().field = name; }
  void EndStruct() override {
    if (const std::string text = Close(); !text.empty()) Append(absl::StrCat("{", text, "}"));
  }

 private:
  struct Group {
    std::string text;
    std::string_view field;  // Empty in a list.
  };

  void Append(const std::string& value) {
    auto& [text, field] = open_.back();
    if (!text.empty()) text += field.empty() ? ", " : " ";
    absl::StrAppend(&text, field, field.empty() ? "" : "=", value);
  }
  std::string Close() {
    std::string text = std::move(open_.back().text);
    open_.pop_back();
    return text;
  }

  std::vector<Group> open_ = {{}};
};

// Every field is a number, which `Number` writes or reads.
class Codec : public FieldVisitor {
 public:
  void Integer(int64_t& value, std::string_view /*text*/) override { Number(value); }
  void Real(double& value) override {
    auto bits = std::bit_cast<int64_t>(value);
    Number(bits);
    value = std::bit_cast<double>(bits);
  }
  void Operand(int64_t& index) override {
    Number(++index);
    --index;
  }
  void Optional(bool& present) override {
    int64_t flag = present ? 1 : 0;
    Number(flag);
    present = flag != 0;
  }
  void BeginList(int64_t& size) override { Number(size); }

 protected:
  // Numbers are varints, as in Protobuf, because most are small and a plan has many.
  static constexpr unsigned kMore = 0x80;

  virtual void Number(int64_t& value) = 0;
};

class Encoder final : public Codec {
 public:
  std::string Finish() && { return std::move(bytes_); }

 private:
  void Number(int64_t& value) override {
    auto bits = static_cast<uint64_t>(value);
    for (; bits >= kMore; bits >>= 7U) bytes_ += static_cast<char>(bits | kMore);
    bytes_ += static_cast<char>(bits);
  }

  std::string bytes_;
};

class Decoder final : public Codec {
 public:
  explicit Decoder(std::string_view bytes) : rest_(bytes) {}

  bool ok() const { return !failed_ && rest_.empty(); }

  void BeginList(int64_t& size) override {
    Number(size);
    if (size >= 0 && size <= std::ssize(rest_)) return;  // Each element takes a byte or more.
    failed_ = true;
    size = 0;
  }

 private:
  void Number(int64_t& value) override {
    uint64_t bits = 0;
    for (unsigned shift = 0; shift < 64 && !rest_.empty(); shift += 7) {
      const auto byte = static_cast<uint8_t>(rest_[0]);
      rest_.remove_prefix(1);
      bits |= uint64_t{byte & (kMore - 1)} << shift;
      if (byte >= kMore) continue;
      value = static_cast<int64_t>(bits);
      return;
    }
    failed_ = true;
  }

  std::string_view rest_;
  bool failed_ = false;
};

template <typename Visitor>
std::string Written(Op op) {
  Visitor visitor;
  VisitFields(op, visitor);
  return std::move(visitor).Finish();
}

}  // namespace

std::string ToString(const Op& op) {
  const std::string attributes = Written<Printer>(op);
  return absl::StrCat(op.name(), attributes.empty() ? "" : " ", attributes);
}

std::string EncodeAttributes(const Op& op) { return Written<Encoder>(op); }

Op DecodeOp(std::string_view kind, std::string_view attributes) {
  Op op = KindNamed(kind);
  if (!op) return op;
  Decoder decoder(attributes);
  VisitFields(op, decoder);
  return decoder.ok() ? op : Op();
}

}  // namespace troupe
