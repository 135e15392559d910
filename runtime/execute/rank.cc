#include "runtime/execute/rank.h"

#include <unistd.h>

#include <algorithm>
#include <iterator>
#include <set>
#include <thread>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/host_stream.h"
#include "comm/host_collectives.h"
#include "comm/host_name.h"
#include "comm/thread_transport.h"
#include "comm/watched.h"
#include "runtime/cpu/cpu_device.h"
#include "runtime/cpu/threads.h"
#include "runtime/options.pb.h"

namespace troupe {
namespace {

std::vector<int> RanksWith(const std::vector<std::string>& values, int like) {
  std::vector<int> ranks;
  for (int rank = 0; rank < values.size(); ++rank) {
    if (values[rank] == values[like]) ranks.push_back(rank);
  }
  return ranks;
}

absl::Status AddStreams(Rank& rank, bool communicates_apart) {
  const auto add = [&](absl::StatusOr<std::unique_ptr<Stream>> stream) {
    if (!stream.ok()) return stream.status();
    rank.streams.push_back(rank.owned_streams.emplace_back(*std::move(stream)).get());
    return absl::OkStatus();
  };
  TROUPE_RETURN_IF_ERROR(add(rank.device->NewStream(Device::StreamRole::kCompute)));
  if (communicates_apart) {
    TROUPE_RETURN_IF_ERROR(add(rank.device->NewStream(Device::StreamRole::kTransfer)));
  } else {
    rank.streams.push_back(rank.streams[0]);
  }
  TROUPE_RETURN_IF_ERROR(add(std::make_unique<HostStream>()));
  TROUPE_RETURN_IF_ERROR(add(rank.device->NewStream(Device::StreamRole::kTransfer)));
  if (rank.device->kind() == DeviceKind::kCuda)
    return add(rank.device->NewStream(Device::StreamRole::kTransfer));
  // A CPU's collectives keep their thread busy, so a background stream would overlap nothing.
  rank.streams.push_back(rank.streams[1]);
  return absl::OkStatus();
}

absl::StatusOr<CoreShare> ShareHostCores(const Rank& rank, int local_rank) {
  TROUPE_ASSIGN_OR_RETURN(const std::vector<std::string> all_masks,
                          AllGatherStrings(*rank.host, absl::StrJoin(AffinityCores(), ",")));
  std::vector<std::vector<int>> masks;
  for (const int sharer : rank.sharers) {
    masks.emplace_back();
    for (const std::string_view word : absl::StrSplit(all_masks[sharer], ',')) {
      if (int core = 0; absl::SimpleAtoi(word, &core)) masks.back().push_back(core);
    }
  }
  return ShareCores(masks, local_rank, HostCores());
}

absl::Status OpenCpu(Rank& rank, const CoreShare& share, const proto::RunOptions& options) {
  const bool alone = rank.host->size() == 1;
  const int cores = share.threads + (share.spare_core ? 1 : 0);
  const auto [threads, notice] = CountThreads(options.threads(), alone ? cores : share.threads);
  if (!notice.empty()) rank.notices.push_back(notice);
  rank.target.threads = threads;
  TROUPE_ASSIGN_OR_RETURN(rank.device, NewCpuDevice(threads));
  // MPI spins while it waits, so a communication thread needs a core that compute leaves free.
  return AddStreams(
      rank, options.has_communication_thread() ? options.communication_thread() : threads < cores);
}

absl::Status OpenCuda(Rank& rank, int local_rank, CudaBackend& cuda) {
  Transport& host = *rank.host;
  const int ordinal = local_rank % cuda.device_count();
  absl::StatusOr<std::unique_ptr<Device>> device = cuda.NewDevice(ordinal);
  const absl::StatusOr<std::string> identity = cuda.DeviceIdentity(ordinal);
  TROUPE_RETURN_IF_ERROR(AgreeOn(host, device.ok() ? identity.status() : device.status()));
  rank.device = *std::move(device);
  TROUPE_ASSIGN_OR_RETURN(const std::vector<std::string> gpus, AllGatherStrings(host, *identity));
  TROUPE_ASSIGN_OR_RETURN(const std::vector<std::string> processes,
                          AllGatherStrings(host, absl::StrCat(HostName(), ":", getpid())));
  rank.sharers = RanksWith(gpus, host.rank());
  const bool shares_gpu = std::set(gpus.begin(), gpus.end()).size() < gpus.size();
  const bool one_process = RanksWith(processes, 0).size() == processes.size();
  // Threads that share a GPU copy on the device, through the transport that they already have.
  if (host.size() > 1 && !(shares_gpu && one_process)) {
    TROUPE_ASSIGN_OR_RETURN(rank.nccl, cuda.NewNcclTransport(host, ordinal, shares_gpu));
    if (shares_gpu) {
      rank.notices.emplace_back("ranks share a GPU, so NCCL goes through sockets, which is slow");
    }
  }
  return AddStreams(rank, true);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Rank>> Rank::Open(Transport& host, CudaBackend* cuda,
                                                 const proto::RunOptions& options) {
  UndoOpenMpBinding();
  auto rank = std::make_unique<Rank>();
  rank->host = &host;
  if (auto* watched = dynamic_cast<Watched*>(&host)) {
    rank->watch = watched->Attach([&source = rank->diagnostics] { return source.Collect(); });
  }
  TROUPE_ASSIGN_OR_RETURN(const std::vector<std::string> hosts, AllGatherStrings(host, HostName()));
  // The two kinds of device are opened with different collectives, so this check cannot wait.
  TROUPE_ASSIGN_OR_RETURN(const std::vector<std::string> kinds,
                          AllGatherStrings(host, cuda != nullptr ? "cuda" : "cpu"));
  for (int other = 1; other < host.size(); ++other) {
    if (kinds[other] == kinds[0]) continue;
    return Refusal("ranks 0 and ", other, " have different kinds of device: ", kinds[0], " on ",
                   hosts[0], " and ", kinds[other], " on ", hosts[other]);
  }
  rank->sharers = RanksWith(hosts, host.rank());
  const auto local_rank =
      static_cast<int>(std::ranges::find(rank->sharers, host.rank()) - rank->sharers.begin());
  // A GPU rank needs cores too: its threads launch kernels, load data and drive NCCL's proxies.
  TROUPE_ASSIGN_OR_RETURN(const CoreShare share, ShareHostCores(*rank, local_rank));
  if (!share.notice.empty()) rank->notices.push_back(share.notice);
  TROUPE_RETURN_IF_ERROR(AgreeOn(
      host, cuda != nullptr ? OpenCuda(*rank, local_rank, *cuda) : OpenCpu(*rank, share, options)));
  absl::StatusOr<Buffer> counter_memory = rank->device->Allocate(sizeof(StepCounters));
  TROUPE_RETURN_IF_ERROR(AgreeOn(host, counter_memory.status()));
  rank->counter_memory = *std::move(counter_memory);
  Target& target = rank->target;
  target.rank = host.rank();
  target.device = rank->device->kind();
  target.one_op_per_actor = options.one_op_per_actor();
  target.memory_limit = std::min(options.has_memory_limit() ? options.memory_limit() : INT64_MAX,
                                 rank->device->capacity_bytes() / std::ssize(rank->sharers));
  return rank;
}

absl::Status Rank::SetCounters(const StepCounters& values, Stream& stream) {
  if (std::exchange(written_counters, values) == values) return absl::OkStatus();
  return device->WriteCounters(values, reinterpret_cast<StepCounters*>(counter_memory.get()),
                               stream);
}

absl::StatusOr<std::vector<std::string>> Rank::GatherNotices() {
  std::ranges::move(device->TakeFallbacks(), std::back_inserter(notices));
  constexpr std::string_view kSeparator("\0", 1);
  TROUPE_ASSIGN_OR_RETURN(
      const std::vector<std::string> all,
      AllGatherStrings(*host, absl::StrJoin(std::exchange(notices, {}), kSeparator)));
  std::vector<std::string> fresh;
  for (const std::string& of_rank : all) {
    for (const std::string_view notice : absl::StrSplit(of_rank, kSeparator, absl::SkipEmpty())) {
      if (gathered_notices.emplace(notice).second) fresh.emplace_back(notice);
    }
  }
  return fresh;
}

absl::Status RunOnThreads(int ranks, const std::function<absl::Status(Transport&)>& main) {
  const std::vector<std::unique_ptr<Transport>> transports = NewThreadTransports(ranks);
  std::vector<absl::Status> statuses(ranks);
  {
    std::vector<std::jthread> threads;
    threads.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      threads.emplace_back([&, rank] { statuses[rank] = main(*transports[rank]); });
    }
  }
  // The rank that failed knows why; the others were only aborted.
  const auto cause = std::ranges::find_if(statuses, [](const absl::Status& status) {
    return !status.ok() && !absl::IsAborted(status);
  });
  return cause != statuses.end() ? *cause : statuses[0];
}

}  // namespace troupe
