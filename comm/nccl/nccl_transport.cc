#include "comm/nccl/nccl_transport.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/str_join.h"
#include "comm/argument_checks.h"
#include "comm/host_collectives.h"
#include "comm/nccl/link_watch.h"
#include "comm/pieces.h"

namespace troupe {
namespace {

absl::StatusOr<ncclDataType_t> SummedType(DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return ncclFloat32;
    case DType::kBF16:
      return ncclBfloat16;
    case DType::kI32:
      return ncclInt32;
    case DType::kI64:
      return ncclInt64;
    default:
      return absl::UnimplementedError(absl::StrCat("cannot sum ", NameOf(dtype), " values"));
  }
}

bool AllEqual(std::span<const int64_t> counts) {
  return std::ranges::adjacent_find(counts, std::not_equal_to()) == counts.end();
}

// Calls visit(member, index of its first element) for each piece that has elements, until one call
// fails.
template <typename Visit>
ncclResult_t ForEachPiece(std::span<const int64_t> counts, Visit visit) {
  ncclResult_t result = ncclSuccess;
  int64_t first = 0;
  for (int member = 0; member < std::ssize(counts) && result == ncclSuccess; ++member) {
    if (counts[member] > 0) result = visit(member, first);
    first += counts[member];
  }
  return result;
}

// Starts a group's entry in the text that its first member publishes. The group's id follows.
std::string Heading(const Transport::Group& group) {
  return absl::StrCat("<group ", absl::StrJoin(group, ","), ">");
}

class NcclTransport final : public Transport {
 public:
  NcclTransport(Transport& host, std::shared_ptr<CommunicatorSet> communicators,
                std::unique_ptr<Stream> stream, Buffer scratch)
      : host_(host),
        communicators_(std::move(communicators)),
        stream_(std::move(stream)),
        scratch_(std::move(scratch)) {
    watch_.emplace(*communicators_, [this](const absl::Status& reason) { Abort(reason); });
  }
  NcclTransport(const NcclTransport&) = delete;
  NcclTransport& operator=(const NcclTransport&) = delete;
  ~NcclTransport() override {
    watch_.reset();
    for (const Joined& group : joined_) communicators_->Destroy(group.communicator);
  }

  int rank() const override { return host_.rank(); }
  int size() const override { return host_.size(); }

  absl::StatusOr<std::vector<GroupId>> Connect(std::span<const Group> groups,
                                               std::span<const int> peers) override {
    TROUPE_RETURN_IF_ERROR(communicators_->abort_status());
    TROUPE_RETURN_IF_ERROR(CheckConnect(*this, groups, peers));
    // Row r says whom rank r exchanges with. If anyone does, all join one communicator for that.
    std::string row(size(), '0');
    for (const int peer : peers) row[peer] = '1';
    TROUPE_ASSIGN_OR_RETURN(const auto rows, AllGatherStrings(host_, row));
    const bool exchanges = std::ranges::count(rows, std::string(size(), '0')) < size();
    Group everyone(size());
    std::iota(everyone.begin(), everyone.end(), 0);

    std::set<Group> missing(groups.begin(), groups.end());
    if (exchanges) missing.insert(everyone);
    TROUPE_RETURN_IF_ERROR(Join(std::move(missing), ids_));
    if (exchanges) {
      world_ = joined_[ids_[everyone]].communicator;
      TROUPE_RETURN_IF_ERROR(GreetPeers(rows));
    }

    std::vector<GroupId> ids;
    for (const Group& group : groups) ids.push_back(ids_[group]);
    return ids;
  }

  // NCCL runs the calls on one communicator one after another, so these get their own.
  absl::StatusOr<std::vector<GroupId>> ConnectBackground(std::span<const Group> groups) override {
    TROUPE_RETURN_IF_ERROR(communicators_->abort_status());
    TROUPE_RETURN_IF_ERROR(CheckConnect(*this, groups, {}));
    TROUPE_RETURN_IF_ERROR(Join({groups.begin(), groups.end()}, background_ids_));
    std::vector<GroupId> ids;
    for (const Group& group : groups) ids.push_back(background_ids_[group]);
    return ids;
  }

  absl::Status AllReduce(GroupId group, const void* input, void* output, int64_t count, DType dtype,
                         Stream& stream) override {
    TROUPE_RETURN_IF_ERROR(CheckGroupId(group, joined_.size()));
    TROUPE_RETURN_IF_ERROR(CheckCounts({&count, 1}, 1));
    TROUPE_ASSIGN_OR_RETURN(const ncclDataType_t type, SummedType(dtype));
    return Issue("all-reduce", joined_[group].communicator, stream,
                 [&](ncclComm_t communicator, cudaStream_t queue) {
                   if (count == 0) return ncclSuccess;
                   return ncclAllReduce(input, output, count, type, ncclSum, communicator, queue);
                 });
  }

  absl::Status ReduceScatter(GroupId group, const void* input, void* output,
                             std::span<const int64_t> counts, DType dtype,
                             Stream& stream) override {
    TROUPE_RETURN_IF_ERROR(CheckPieces(group, counts));
    TROUPE_ASSIGN_OR_RETURN(const ncclDataType_t type, SummedType(dtype));
    return Issue("reduce-scatter", joined_[group].communicator, stream,
                 [&](ncclComm_t communicator, cudaStream_t queue) {
                   if (AllEqual(counts) && counts[0] > 0) {
                     return ncclReduceScatter(input, output, counts[0], type, ncclSum, communicator,
                                              queue);
                   }
                   return ForEachPiece(counts, [&](int member, int64_t first) {
                     return ncclReduce(ElementAt(input, first, dtype), output, counts[member], type,
                                       ncclSum, member, communicator, queue);
                   });
                 });
  }

  absl::Status AllGather(GroupId group, const void* input, void* output,
                         std::span<const int64_t> counts, DType dtype, Stream& stream) override {
    TROUPE_RETURN_IF_ERROR(CheckPieces(group, counts));
    return Issue("all-gather", joined_[group].communicator, stream,
                 [&](ncclComm_t communicator, cudaStream_t queue) {
                   if (AllEqual(counts) && counts[0] > 0) {
                     return ncclAllGather(input, output, counts[0] * SizeOf(dtype), ncclInt8,
                                          communicator, queue);
                   }
                   return ForEachPiece(counts, [&](int member, int64_t first) {
                     return ncclBroadcast(input, ElementAt(output, first, dtype),
                                          counts[member] * SizeOf(dtype), ncclInt8, member,
                                          communicator, queue);
                   });
                 });
  }

  absl::Status Exchange(std::span<const Message> sends, std::span<const Message> receives,
                        Stream& stream) override {
    TROUPE_RETURN_IF_ERROR(CheckMessages(*this, sends));
    TROUPE_RETURN_IF_ERROR(CheckMessages(*this, receives));
    if (sends.empty() && receives.empty()) return communicators_->abort_status();
    return Issue("send and receive", world_, stream,
                 [&](ncclComm_t communicator, cudaStream_t queue) {
                   ncclResult_t result = ncclSuccess;
                   for (const auto& [peer, data, bytes] : sends) {
                     if (bytes == 0 || result != ncclSuccess) continue;
                     result = ncclSend(data, bytes, ncclInt8, peer, communicator, queue);
                   }
                   for (const auto& [peer, data, bytes] : receives) {
                     if (bytes == 0 || result != ncclSuccess) continue;
                     result = ncclRecv(data, bytes, ncclInt8, peer, communicator, queue);
                   }
                   return result;
                 });
  }

  void Abort(const absl::Status& reason) override {
    // The host goes first: under MPI it ends every process, with no wait for a GPU.
    host_.Abort(reason);
    communicators_->Abort(reason);
  }

 private:
  struct Joined {
    ncclComm_t communicator;
    size_t members;
  };

  absl::Status CheckPieces(GroupId group, std::span<const int64_t> counts) const {
    TROUPE_RETURN_IF_ERROR(CheckGroupId(group, joined_.size()));
    return CheckCounts(counts, joined_[group].members);
  }

  template <typename Calls>
  absl::Status Issue(const char* action, ncclComm_t communicator, Stream& stream, Calls calls) {
    TROUPE_RETURN_IF_ERROR(stream.Bind());
    return communicators_->Issue(action, communicator, [&] {
      return calls(communicator, static_cast<cudaStream_t>(stream.native_handle()));
    });
  }

  // Joining blocks until all members arrive. Every rank goes through its groups in the set's order,
  // so the first group that is still open anywhere has all its members waiting for it.
  absl::Status Join(std::set<Group> groups, std::map<Group, GroupId>& ids) {
    std::erase_if(groups, [&](const Group& group) { return ids.contains(group); });
    TROUPE_RETURN_IF_ERROR(stream_->Bind());
    ncclUniqueId id;
    std::string led;
    for (const Group& group : groups) {
      if (group.front() != rank()) continue;
      TROUPE_RETURN_IF_ERROR(NcclStatus(ncclGetUniqueId(&id), "name a communicator"));
      led.append(Heading(group)).append(id.internal, sizeof(id.internal));
    }
    TROUPE_ASSIGN_OR_RETURN(const auto published, AllGatherStrings(host_, led));

    for (const Group& group : groups) {
      const std::string heading = Heading(group);
      const std::string& text = published[group.front()];
      const size_t entry = text.find(heading);
      const auto member = static_cast<int>(std::ranges::find(group, rank()) - group.begin());
      if (entry == std::string::npos) {
        return absl::InternalError(absl::StrCat("the ranks disagree about ", heading));
      }
      text.copy(id.internal, sizeof(id.internal), entry + heading.size());
      TROUPE_ASSIGN_OR_RETURN(ncclComm_t communicator,
                              communicators_->Join(id, static_cast<int>(group.size()), member));
      const auto group_id = static_cast<GroupId>(joined_.size());
      joined_.push_back({communicator, group.size()});
      ids[group] = group_id;
      watch_->Add(communicator,
                  absl::StrCat("keep ranks ", absl::StrJoin(group, ", "), " connected"));
      // A link that does not work should fail here, and not in step 1.
      TROUPE_RETURN_IF_ERROR(
          AllReduce(group_id, scratch_.get(), scratch_.get(), 1, DType::kF32, *stream_));
      TROUPE_RETURN_IF_ERROR(stream_->Synchronize());
    }
    return absl::OkStatus();
  }

  // NCCL connects two peers at their first message in each direction, and blocks while it does.
  absl::Status GreetPeers(const std::vector<std::string>& rows) {
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int peer = 0; peer < size(); ++peer) {
      if (rows[rank()][peer] == '0' && rows[peer][rank()] == '0') continue;
      sends.push_back({peer, scratch_.get(), 1});
      receives.push_back({peer, scratch_.get() + (peer + 1) * kBufferAlignment, 1});
    }
    TROUPE_RETURN_IF_ERROR(Exchange(sends, receives, *stream_));
    return stream_->Synchronize();
  }

  Transport& host_;
  std::shared_ptr<CommunicatorSet> communicators_;
  std::unique_ptr<Stream> stream_;
  Buffer scratch_;
  std::map<Group, GroupId> ids_;
  std::map<Group, GroupId> background_ids_;
  std::vector<Joined> joined_;  // By GroupId, which is an order that all ranks share.
  ncclComm_t world_ = nullptr;
  std::optional<LinkWatch> watch_;
};

}  // namespace

std::unique_ptr<Transport> NewNcclTransport(Transport& host,
                                            std::shared_ptr<CommunicatorSet> communicators,
                                            std::unique_ptr<Stream> stream, Buffer scratch) {
  return std::make_unique<NcclTransport>(host, std::move(communicators), std::move(stream),
                                         std::move(scratch));
}

}  // namespace troupe
