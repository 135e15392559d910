#include "runtime/session/initialize.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <set>
#include <vector>

#include "absl/strings/str_join.h"
#include "base/list_of.h"
#include "job/ops/builder.h"
#include "job/plan/plan.h"
#include "runtime/device/random.h"
#include "runtime/kernels/float_pointer.h"

namespace troupe {
namespace {

// The Box-Muller transform of one Philox block. No training step has its counter.
std::array<double, 4> FourNormals(uint64_t key, int64_t block) {
  const RandomWords words = Philox(key, block, UINT64_MAX);
  std::array<double, 4> normals{};
  for (int pair = 0; pair < 4; pair += 2) {
    const double radius = std::sqrt(-2 * std::log((words.word[pair] + 0.5) * 0x1p-32));
    const double angle = 2 * std::numbers::pi * words.word[pair + 1] * 0x1p-32;
    normals[pair] = radius * std::cos(angle);
    normals[pair + 1] = radius * std::sin(angle);
  }
  return normals;
}

template <typename T>
void Fill(std::span<std::byte> bytes, double value) {
  std::fill_n(reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T), static_cast<T>(value));
}

void Initialize(const proto::StoredTensor& variable, uint64_t seed, const Region& region,
                std::span<std::byte> out) {
  const proto::Init& init = variable.init();
  if (variable.dtype() == proto::BF16) {
    proto::StoredTensor wide = variable;
    wide.set_dtype(proto::F32);
    std::vector<float> values(ElementCount(region.shape));
    Initialize(wide, seed, region, std::as_writable_bytes(std::span(values)));
    std::ranges::transform(values, reinterpret_cast<uint16_t*>(out.data()), ToBF16);
  } else if (init.has_normal()) {
    DrawNormal(RandomKeyOf(seed, variable.name(0)), init.normal().std(),
               {variable.shape().begin(), variable.shape().end()}, region,
               reinterpret_cast<float*>(out.data()));
  } else if (variable.dtype() == proto::F32) {
    Fill<float>(out, init.constant());
  } else if (variable.dtype() == proto::I32) {
    Fill<int32_t>(out, init.constant());
  } else if (variable.dtype() == proto::I64) {
    Fill<int64_t>(out, init.constant());
  } else {
    Fill<bool>(out, init.constant());
  }
}

class Initializer {
 public:
  explicit Initializer(const InitialValues& values)
      : seed_(values.seed),
        path_(values.file != nullptr ? values.file->path() : ""),
        file_(values.file) {}

  // Refuses a file that does not fit the job, before any of it is read. Returns the notice.
  absl::StatusOr<std::string> Match(const proto::Plan& plan) const {
    const std::vector<std::string> held =
        file_ != nullptr ? file_->names() : std::vector<std::string>();
    std::set<std::string> unused(held.begin(), held.end());
    std::vector<std::string> missing;
    std::vector<std::string> without_init;
    for (const proto::StoredTensor& variable : plan.variable()) {
      const std::vector<std::string> names = StoredNames(variable);
      for (const std::string& name : names) {
        TROUPE_RETURN_IF_ERROR(CheckShape(variable, name));
        unused.erase(name);
      }
      const bool has_init = variable.init().kind_case() != proto::Init::KIND_NOT_SET;
      if (names.empty()) (has_init ? missing : without_init).push_back(variable.name(0));
    }
    std::vector<std::string> parts;
    if (!without_init.empty()) {
      parts.push_back(
          absl::StrCat("variable '", without_init[0], "' has no init, and ",
                       file_ != nullptr ? path_ + " does not hold it" : "there is no --load"));
      if (without_init.size() > 1) {
        parts.push_back("the same goes for " + ListOf(std::span(without_init).subspan(1)));
      }
    } else if (!missing.empty() && file_ != nullptr) {
      parts.push_back(
          absl::StrCat(path_, " lacks ", ListOf(missing), ", which start from their init"));
    }
    if (!unused.empty()) {
      parts.push_back(absl::StrCat(path_, " holds ",
                                   ListOf(std::vector(unused.begin(), unused.end())),
                                   ", which the job does not have"));
    }
    const std::string text = absl::StrJoin(parts, "; ");
    if (without_init.empty()) return text;
    return Refusal(text);
  }

  // A few rows at a time, so that the host needs little memory beyond the plan's.
  absl::Status Upload(const proto::StoredTensor& variable, std::byte* address, Stream& stream) {
    constexpr int64_t kChunkBytes = int64_t{4} << 20U;
    const int64_t bytes = BytesOf(variable.shard());
    if (bytes == 0) return absl::OkStatus();
    const std::vector<std::string> names = StoredNames(variable);
    for (const std::string& name : names) TROUPE_RETURN_IF_ERROR(CheckShape(variable, name));
    const Region shard = RegionOf(variable.shard());
    const int64_t rows = shard.shape.empty() ? 1 : shard.shape[0];
    const int64_t row_bytes = bytes / rows;
    const int64_t chunk_rows = std::max<int64_t>(1, kChunkBytes / row_bytes);
    for (int64_t row = 0; row < rows; row += chunk_rows) {
      const int64_t count = std::min(chunk_rows, rows - row);
      Region chunk = shard;
      if (!chunk.shape.empty()) {
        chunk.start[0] += row;
        chunk.shape[0] = count;
      }
      values_.resize(count * row_bytes);
      TROUPE_RETURN_IF_ERROR(Produce(variable, names, chunk));
      TROUPE_RETURN_IF_ERROR(
          stream.Copy(address + row * row_bytes, values_.data(), count * row_bytes));
      TROUPE_RETURN_IF_ERROR(stream.Synchronize());
    }
    return absl::OkStatus();
  }

 private:
  // The names under which the file has this variable.
  std::vector<std::string> StoredNames(const proto::StoredTensor& variable) const {
    std::vector<std::string> names;
    for (const std::string& name : variable.name()) {
      if (file_ != nullptr && file_->FindShape(name) != nullptr) names.push_back(name);
    }
    return names;
  }

  absl::Status CheckShape(const proto::StoredTensor& variable, const std::string& name) const {
    const Shape& shape = *file_->FindShape(name);
    if (std::ranges::equal(shape, variable.shape())) return absl::OkStatus();
    const bool transposed =
        shape.size() == 2 && std::ranges::equal(Shape{shape[1], shape[0]}, variable.shape());
    return Refusal(path_, ": '", name, "' has shape ", ToString(shape),
                   ", but the job's variable has ", ToString(variable.shape()),
                   transposed ? "; declare it as it is stored, and use matmul's transpose_b" : "");
  }

  absl::Status Produce(const proto::StoredTensor& variable, const std::vector<std::string>& names,
                       const Region& chunk) {
    if (names.empty()) {
      Initialize(variable, seed_, chunk, values_);
      return absl::OkStatus();
    }
    const auto dtype = static_cast<DType>(variable.dtype());
    TROUPE_RETURN_IF_ERROR(file_->Read(names[0], chunk, dtype, values_.data()));
    for (const std::string& other : std::span(names).subspan(1)) {
      std::vector<std::byte> again(values_.size());
      TROUPE_RETURN_IF_ERROR(file_->Read(other, chunk, dtype, again.data()));
      if (again != values_) {
        return Refusal(path_, ": '", names[0], "' and '", other, "' differ, but the job ties them");
      }
    }
    return absl::OkStatus();
  }

  const uint64_t seed_;
  const std::string path_;
  const SafetensorsReader* file_;
  std::vector<std::byte> values_;
};

}  // namespace

void DrawNormal(uint64_t key, double deviation, const Shape& shape, const Region& region,
                float* out) {
  ForEachRun(shape, region, [&](int64_t first, int64_t count) {
    std::array<double, 4> normals{};
    for (int64_t index = first; index < first + count; ++index) {
      if (index == first || index % 4 == 0) normals = FourNormals(key, index / 4);
      *out++ = static_cast<float>(deviation * normals[index % 4]);
    }
  });
}

bool InitialValues::IsInFile(const proto::StoredTensor& variable) const {
  return file != nullptr && std::ranges::any_of(variable.name(), [&](const std::string& name) {
           return file->FindShape(name) != nullptr;
         });
}

absl::StatusOr<std::string> InitializeVariables(const StateView& state, const InitialValues& values,
                                                Stream& stream) {
  TROUPE_ASSIGN_OR_RETURN(std::string notice, Initializer(values).Match(*state.plan));
  std::set<std::string> all;
  for (const proto::StoredTensor& variable : state.plan->variable()) all.insert(variable.name(0));
  TROUPE_RETURN_IF_ERROR(InitializeSome(state, values, all, stream));
  return notice;
}

absl::Status InitializeSome(const StateView& state, const InitialValues& values,
                            const std::set<std::string>& names, Stream& stream) {
  Initializer initializer(values);
  TROUPE_RETURN_IF_ERROR(stream.Bind());
  for (const proto::StoredTensor& variable : state.plan->variable()) {
    if (!variable.has_shard() || !names.contains(variable.name(0))) continue;
    TROUPE_RETURN_IF_ERROR(initializer.Upload(variable, state.AddressOf(variable), stream));
  }
  return absl::OkStatus();
}

}  // namespace troupe
