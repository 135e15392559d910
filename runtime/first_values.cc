#include "runtime/first_values.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <numbers>
#include <set>
#include <vector>

#include "absl/strings/str_join.h"
#include "job/ops/builder.h"
#include "job/plan.h"
#include "runtime/data/safetensors.h"
#include "runtime/device/random.h"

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
  if (init.has_normal()) {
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

std::string ListOf(std::vector<std::string> names) {
  constexpr size_t kListed = 5;
  const size_t count = names.size();
  names.resize(std::min(count, kListed));
  return absl::StrCat(absl::StrJoin(names, ", "),
                      count > kListed ? absl::StrCat(" and ", count - kListed, " more") : "");
}

class FirstValues {
 public:
  FirstValues(uint64_t seed, const std::string& path, const SafetensorsReader* file)
      : seed_(seed), path_(path), file_(file) {}

  // The names under which the file has this variable.
  absl::StatusOr<std::vector<std::string>> StoredNames(const proto::StoredTensor& variable) const {
    std::vector<std::string> names;
    for (const std::string& name : variable.name()) {
      const Shape* shape = file_ != nullptr ? file_->FindShape(name) : nullptr;
      if (shape == nullptr) continue;
      if (!std::ranges::equal(*shape, variable.shape())) {
        return Refusal(path_, ": '", name, "' has shape ", ToString(*shape),
                       ", but the job's variable has ", ToString(variable.shape()));
      }
      names.push_back(name);
    }
    if (names.empty() && variable.init().kind_case() == proto::Init::KIND_NOT_SET) {
      return Refusal("variable '", variable.name(0), "' has no init, and ",
                     file_ != nullptr ? path_ + " does not hold it" : "there is no --load");
    }
    return names;
  }

  // A few rows at a time, so that the host needs little memory beyond the plan's.
  absl::Status Upload(const proto::StoredTensor& variable, const std::vector<std::string>& names,
                      std::byte* address, Stream& stream) {
    constexpr int64_t kChunkBytes = int64_t{4} << 20U;
    const int64_t bytes = BytesOf(variable.shard());
    if (bytes == 0) return absl::OkStatus();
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
  const std::string& path_;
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

absl::StatusOr<std::string> SetFirstValues(const proto::Plan& plan, uint64_t seed,
                                           const std::string& load, const Arena& arena,
                                           Stream& stream) {
  std::unique_ptr<SafetensorsReader> file;
  std::set<std::string> unused;
  if (!load.empty()) {
    TROUPE_ASSIGN_OR_RETURN(file, SafetensorsReader::Open(load));
    for (std::string& name : file->names()) unused.insert(std::move(name));
  }
  TROUPE_RETURN_IF_ERROR(stream.Bind());
  FirstValues values(seed, load, file.get());
  std::vector<std::string> missing;
  for (const proto::StoredTensor& variable : plan.variable()) {
    TROUPE_ASSIGN_OR_RETURN(const std::vector<std::string> names, values.StoredNames(variable));
    for (const std::string& name : names) unused.erase(name);
    if (names.empty() && file != nullptr) missing.push_back(variable.name(0));
    if (!variable.has_shard()) continue;
    TROUPE_RETURN_IF_ERROR(
        values.Upload(variable, names, arena.AddressOf(plan, variable.shard()), stream));
  }
  std::vector<std::string> notices;
  if (!missing.empty()) {
    notices.push_back(
        absl::StrCat(load, " lacks ", ListOf(missing), ", which start from their init"));
  }
  if (!unused.empty()) {
    notices.push_back(absl::StrCat(load, " holds ", ListOf({unused.begin(), unused.end()}),
                                   ", which the job does not have"));
  }
  return absl::StrJoin(notices, "; ");
}

}  // namespace troupe
