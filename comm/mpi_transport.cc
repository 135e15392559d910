#include "comm/mpi_transport.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>

#include "comm/argument_checks.h"
#include "comm/mpi_library.h"
#include "comm/pieces.h"

namespace troupe {
namespace {

// Up to here latency counts most, and MPI's own collectives serve. Above it, members send their
// pieces straight to each other: Open MPI's reductions allocate and copy the whole buffer in each
// call, which makes them two to three times as slow.
constexpr int64_t kSmallBytes = int64_t{64} << 10;
// MPI 3 counts in ints, so longer messages go in parts.
constexpr int64_t kPartBytes = int64_t{16} << 20;
// Holds the terms of a reduction between their arrival and their sum, and should stay in cache.
constexpr int64_t kScratchBytes = int64_t{512} << 10;
constexpr int64_t kMinScratchBytesPerPeer = int64_t{16} << 10;

absl::Status Check(const MpiLibrary& mpi, int code, std::string_view call) {
  if (code == MPI_SUCCESS) return absl::OkStatus();
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  mpi.Error_string(code, text.data(), &length);
  return absl::InternalError(absl::StrCat(call, ": ", std::string_view(text.data(), length)));
}

#define TROUPE_MPI(mpi, function, ...) \
  TROUPE_RETURN_IF_ERROR(Check(mpi, (mpi).function(__VA_ARGS__), "MPI_" #function))

std::optional<MPI_Datatype> SummableType(const MpiLibrary& mpi, DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return mpi.floats;
    case DType::kI32:  // Unsigned, so that overflow wraps.
      return mpi.uint32s;
    case DType::kI64:
      return mpi.uint64s;
    default:
      return std::nullopt;
  }
}

class MpiTransport final : public Transport {
 public:
  explicit MpiTransport(const MpiLibrary& mpi) : mpi_(mpi) {}
  ~MpiTransport() override {
    for (Communicator& group : groups_) mpi_.Comm_free(&group.handle);
    if (exchanges_ != nullptr) mpi_.Comm_free(&exchanges_);
    mpi_.Finalize();
  }

  absl::Status Open() {
    TROUPE_MPI(mpi_, Comm_set_errhandler, mpi_.world, mpi_.errors_return);
    TROUPE_MPI(mpi_, Comm_rank, mpi_.world, &rank_);
    TROUPE_MPI(mpi_, Comm_size, mpi_.world, &size_);
    TROUPE_MPI(mpi_, Comm_dup, mpi_.world, &exchanges_);
    scratch_.resize(std::max(kScratchBytes, kMinScratchBytesPerPeer * size_));
    terms_.resize(size_);
    even_counts_.resize(size_);
    byte_counts_.resize(size_);
    byte_offsets_.resize(size_);
    requests_.reserve(2 * size_);
    return absl::OkStatus();
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  absl::StatusOr<std::vector<GroupId>> Connect(std::span<const Group> groups,
                                               std::span<const int> peers) override {
    TROUPE_RETURN_IF_ERROR(CheckConnect(*this, groups, peers));
    // Making a group blocks until all its members do, so all ranks go in one order.
    std::vector<Group> sorted(groups.begin(), groups.end());
    std::ranges::sort(sorted);
    for (const Group& members : sorted) {
      if (IdOf(members) == std::ssize(groups_)) TROUPE_RETURN_IF_ERROR(AddGroup(members));
    }
    std::vector<GroupId> ids;
    for (const Group& members : groups) ids.push_back(IdOf(members));
    return ids;
  }

  absl::Status AllReduce(GroupId id, const void* input, void* output, int64_t count, DType dtype,
                         Stream& stream) override {
    TROUPE_RETURN_IF_ERROR(CheckGroupId(id, groups_.size()));
    TROUPE_RETURN_IF_ERROR(CheckCounts({&count, 1}, 1));
    if (count == 0) return absl::OkStatus();
    const Communicator& group = groups_[id];
    const std::optional<MPI_Datatype> type = SummableType(mpi_, dtype);
    if (type.has_value() && count * SizeOf(dtype) <= kSmallBytes) {
      TROUPE_RETURN_IF_ERROR(stream.Synchronize());
      TROUPE_MPI(mpi_, Allreduce, input == output ? MPI_IN_PLACE : input, output,
                 static_cast<int>(count), *type, mpi_.sum, group.handle);
      return absl::OkStatus();
    }
    const auto counts = std::span(even_counts_).first(group.members.size());
    SplitEvenly(count, counts);
    void* own_piece = ElementAt(output, Total(counts.first(group.member)), dtype);
    TROUPE_RETURN_IF_ERROR(ReduceScatter(id, input, own_piece, counts, dtype, stream));
    return AllGather(id, own_piece, output, counts, dtype, stream);
  }

  absl::Status ReduceScatter(GroupId id, const void* input, void* output,
                             std::span<const int64_t> counts, DType dtype,
                             Stream& stream) override {
    TROUPE_RETURN_IF_ERROR(BeginCollective(id, counts, stream));
    const Communicator& group = groups_[id];
    const int members = static_cast<int>(counts.size());
    const int64_t stride = std::ssize(scratch_) / std::max(members - 1, 1) / SizeOf(dtype);
    // Each round reduces the next `stride` elements of every piece.
    for (int64_t done = 0, most = std::ranges::max(counts); done < most; done += stride) {
      const auto length_of = [&](int member) {
        return std::clamp<int64_t>(counts[member] - done, 0, stride);
      };
      const int64_t length = length_of(group.member);
      void* space = scratch_.data();
      int64_t first = 0;
      for (int member = 0; member < members; first += counts[member++]) {
        const void* part = ElementAt(input, first + std::min(done, counts[member]), dtype);
        terms_[member] = member == group.member ? part : space;
        if (member == group.member) continue;
        TROUPE_RETURN_IF_ERROR(StartReceive(group.handle, member, space, length * SizeOf(dtype)));
        TROUPE_RETURN_IF_ERROR(
            StartSend(group.handle, member, part, length_of(member) * SizeOf(dtype)));
        space = ElementAt(space, stride, dtype);
      }
      TROUPE_RETURN_IF_ERROR(FinishMessages());
      if (length == 0) continue;
      TROUPE_RETURN_IF_ERROR(stream.Sum(ElementAt(output, done, dtype),
                                        std::span(terms_).first(members), length, dtype));
      TROUPE_RETURN_IF_ERROR(stream.Synchronize());
    }
    return absl::OkStatus();
  }

  absl::Status AllGather(GroupId id, const void* input, void* output,
                         std::span<const int64_t> counts, DType dtype, Stream& stream) override {
    TROUPE_RETURN_IF_ERROR(BeginCollective(id, counts, stream));
    const Communicator& group = groups_[id];
    const int64_t total_bytes = Total(counts) * SizeOf(dtype);
    if (total_bytes == 0) return absl::OkStatus();
    const int64_t own_bytes = counts[group.member] * SizeOf(dtype);
    void* own_piece = ElementAt(output, Total(counts.first(group.member)), dtype);
    TROUPE_RETURN_IF_ERROR(stream.Copy(own_piece, input, own_bytes));
    TROUPE_RETURN_IF_ERROR(stream.Synchronize());
    if (total_bytes <= kSmallBytes) return GatherSmallInPlace(group, output, counts, dtype);

    int64_t first = 0;
    for (int member = 0; member < std::ssize(counts); first += counts[member++]) {
      if (member == group.member) continue;
      TROUPE_RETURN_IF_ERROR(StartReceive(group.handle, member, ElementAt(output, first, dtype),
                                          counts[member] * SizeOf(dtype)));
      TROUPE_RETURN_IF_ERROR(StartSend(group.handle, member, own_piece, own_bytes));
    }
    return FinishMessages();
  }

  absl::Status Exchange(std::span<const Message> sends, std::span<const Message> receives,
                        Stream& stream) override {
    TROUPE_RETURN_IF_ERROR(CheckMessages(*this, sends));
    TROUPE_RETURN_IF_ERROR(CheckMessages(*this, receives));
    TROUPE_RETURN_IF_ERROR(stream.Synchronize());
    for (const auto& [peer, data, bytes] : receives) {
      TROUPE_RETURN_IF_ERROR(StartReceive(exchanges_, peer, data, bytes));
    }
    for (const auto& [peer, data, bytes] : sends) {
      TROUPE_RETURN_IF_ERROR(StartSend(exchanges_, peer, data, bytes));
    }
    return FinishMessages();
  }

  void Abort(const absl::Status& reason) override {
    const std::string line = absl::StrCat("rank ", rank_, " failed: ", reason.message(), "\n");
    std::fputs(line.c_str(), stderr);
    mpi_.Abort(mpi_.world, 1);
  }

 private:
  struct Communicator {
    Group members;
    int member = 0;  // This rank's index among them, and its rank in `handle`.
    MPI_Comm handle = nullptr;
  };

  // One past the last id, for a group that is not connected.
  GroupId IdOf(const Group& members) const {
    return static_cast<GroupId>(std::ranges::find(groups_, members, &Communicator::members) -
                                groups_.begin());
  }

  absl::Status AddGroup(const Group& members) {
    MPI_Group world = nullptr;
    MPI_Group subset = nullptr;
    Communicator group{members};
    TROUPE_MPI(mpi_, Comm_group, mpi_.world, &world);
    TROUPE_MPI(mpi_, Group_incl, world, static_cast<int>(members.size()), members.data(), &subset);
    TROUPE_MPI(mpi_, Comm_create_group, mpi_.world, subset, /*tag=*/0, &group.handle);
    TROUPE_MPI(mpi_, Group_free, &subset);
    TROUPE_MPI(mpi_, Group_free, &world);
    TROUPE_MPI(mpi_, Comm_set_errhandler, group.handle, mpi_.errors_return);
    TROUPE_MPI(mpi_, Comm_rank, group.handle, &group.member);
    groups_.push_back(group);
    return absl::OkStatus();
  }

  absl::Status BeginCollective(GroupId id, std::span<const int64_t> counts, Stream& stream) {
    TROUPE_RETURN_IF_ERROR(CheckGroupId(id, groups_.size()));
    TROUPE_RETURN_IF_ERROR(CheckCounts(counts, groups_[id].members.size()));
    return stream.Synchronize();
  }

  absl::Status GatherSmallInPlace(const Communicator& group, void* buffer,
                                  std::span<const int64_t> counts, DType dtype) {
    int offset = 0;
    for (size_t member = 0; member < counts.size(); ++member) {
      byte_offsets_[member] = offset;
      byte_counts_[member] = static_cast<int>(counts[member] * SizeOf(dtype));
      offset += byte_counts_[member];
    }
    TROUPE_MPI(mpi_, Allgatherv, MPI_IN_PLACE, 0, mpi_.bytes, buffer, byte_counts_.data(),
               byte_offsets_.data(), mpi_.bytes, group.handle);
    return absl::OkStatus();
  }

  // Messages between two ranks do not overtake each other, so all can have the same tag.
  absl::Status StartSend(MPI_Comm among, int peer, const void* data, int64_t bytes) {
    for (int64_t done = 0; done < bytes; done += kPartBytes) {
      TROUPE_MPI(mpi_, Isend, static_cast<const std::byte*>(data) + done,
                 static_cast<int>(std::min(kPartBytes, bytes - done)), mpi_.bytes, peer, /*tag=*/0,
                 among, &requests_.emplace_back());
    }
    return absl::OkStatus();
  }

  absl::Status StartReceive(MPI_Comm among, int peer, void* data, int64_t bytes) {
    for (int64_t done = 0; done < bytes; done += kPartBytes) {
      TROUPE_MPI(mpi_, Irecv, static_cast<std::byte*>(data) + done,
                 static_cast<int>(std::min(kPartBytes, bytes - done)), mpi_.bytes, peer, /*tag=*/0,
                 among, &requests_.emplace_back());
    }
    return absl::OkStatus();
  }

  absl::Status FinishMessages() {
    const int code =
        mpi_.Waitall(static_cast<int>(requests_.size()), requests_.data(), MPI_STATUSES_IGNORE);
    requests_.clear();
    return Check(mpi_, code, "MPI_Waitall");
  }

  const MpiLibrary mpi_;
  int rank_ = 0;
  int size_ = 0;
  // Apart from the world, on which making a group sends messages of its own.
  MPI_Comm exchanges_ = nullptr;
  std::vector<Communicator> groups_;

  // Kept between calls, so that no step after the first allocates.
  std::vector<std::byte> scratch_;
  std::vector<const void*> terms_;
  std::vector<int64_t> even_counts_;
  std::vector<int> byte_counts_;
  std::vector<int> byte_offsets_;
  std::vector<MPI_Request> requests_;
};

}  // namespace

std::string MpiVersion() {
  const absl::StatusOr<MpiLibrary> mpi = MpiLibrary::Load();
  if (!mpi.ok()) return "no Open MPI";
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  mpi->Get_library_version(text.data(), &length);
  const std::string_view all = text.data();
  return std::string(all.substr(0, all.find_first_of(",\n")));
}

bool LaunchedByMpi() {
  return std::ranges::any_of(std::array{"OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK"},
                             [](const char* name) { return std::getenv(name) != nullptr; });
}

absl::StatusOr<std::unique_ptr<Transport>> NewMpiTransport() {
  TROUPE_ASSIGN_OR_RETURN(const MpiLibrary mpi, MpiLibrary::Load());
  int initialized = 0;
  TROUPE_MPI(mpi, Initialized, &initialized);
  if (initialized != 0) {
    return absl::FailedPreconditionError("MPI has already been initialised in this process");
  }
  // MPI_THREAD_MULTIPLE would make some builds of Open MPI leave UCX out. Only Abort can overlap
  // another call, and it is worth trying at any level, as it ends the process.
  int level = 0;
  TROUPE_MPI(mpi, Init_thread, nullptr, nullptr, MPI_THREAD_SERIALIZED, &level);
  auto transport = std::make_unique<MpiTransport>(mpi);
  if (level < MPI_THREAD_SERIALIZED) {
    return absl::FailedPreconditionError("this MPI library was built without support for threads");
  }
  TROUPE_RETURN_IF_ERROR(transport->Open());
  return transport;
}

}  // namespace troupe
