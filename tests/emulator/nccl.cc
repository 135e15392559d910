// The part of NCCL that Troupe calls, with non-blocking communicators. A collective is a message
// from each member to each that needs it. It holds up its stream until all have arrived, so calls
// in a wrong order deadlock as they would on GPUs.

#include <nccl.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "tests/emulator/machine.h"
#include "tests/emulator/mailboxes.h"
#include "tests/emulator/matrix.h"
#include "tests/emulator/violation.h"

namespace troupe::emulator {
namespace {

// What a communicator's queued work shares with it, and may outlive it by.
struct Link {
  Link(const std::string& name, int size, int member, uint64_t place)
      : mailboxes(name, size, member, place) {}

  Mailboxes mailboxes;
  std::atomic<bool> aborted = false;
  std::atomic<bool> failed = false;
  std::atomic<int> unfinished = 0;
};

size_t SizeOf(ncclDataType_t dtype) {
  if (dtype == ncclInt8) return 1;
  if (dtype == ncclBfloat16) return 2;
  if (dtype == ncclInt32 || dtype == ncclFloat32) return 4;
  if (dtype != ncclInt64) Violation("NCCL: type ", static_cast<int>(dtype), " is not emulated");
  return 8;
}

template <typename T>
void AddIntegers(void* total, const void* terms, size_t count) {
  for (size_t i = 0; i < count; ++i) static_cast<T*>(total)[i] += static_cast<const T*>(terms)[i];
}

void Add(void* total, std::vector<std::byte>& terms, ncclDataType_t dtype) {
  const size_t count = terms.size() / SizeOf(dtype);
  if (dtype == ncclInt8) return AddIntegers<uint8_t>(total, terms.data(), count);
  if (dtype == ncclInt32) return AddIntegers<uint32_t>(total, terms.data(), count);
  if (dtype == ncclInt64) return AddIntegers<uint64_t>(total, terms.data(), count);
  const Elements sums = {total, dtype == ncclBfloat16};
  const Elements more = {terms.data(), sums.is_bf16};
  for (int64_t i = 0; std::cmp_less(i, count); ++i) sums.Store(i, sums.Load(i) + more.Load(i));
}

// The messages of one group of calls.
struct Operation {
  struct Outgoing {
    int peer;
    Mailboxes::Label label;
    std::span<const std::byte> rest;
    bool done = false;
  };
  struct Incoming {
    int peer;
    Mailboxes::Label label;
    void* destination;
    bool adds;
    // Nothing is written until all is sent, since an output may be an input.
    std::vector<std::byte> arrived;
    size_t missing = 0;
  };

  // True when it is done. Messages to one peer go in order, as do those from one.
  bool Advance(Mailboxes& mailboxes) {
    std::set<int> sending;
    std::set<int> receiving;
    for (Outgoing& send : sends) {
      if (send.done || sending.contains(send.peer)) continue;
      send.done = mailboxes.Send(send.peer, send.label, send.rest);
      if (!send.done) sending.insert(send.peer);
    }
    for (Incoming& receive : receives) {
      if (receiving.contains(receive.peer)) continue;
      receive.arrived.resize(receive.label.bytes);
      std::span<std::byte> rest = std::span(receive.arrived).last(receive.missing);
      if (!mailboxes.Receive(receive.peer, receive.label, rest)) receiving.insert(receive.peer);
      receive.missing = rest.size();
    }
    if (!sending.empty() || !receiving.empty()) return false;
    for (Incoming& receive : receives) {
      if (receive.adds) {
        Add(receive.destination, receive.arrived, static_cast<ncclDataType_t>(receive.label.dtype));
      } else {
        std::memcpy(receive.destination, receive.arrived.data(), receive.arrived.size());
      }
    }
    return true;
  }

  ncclComm_t communicator = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Outgoing> sends;
  std::vector<Incoming> receives;
};

// The calling thread's open group.
struct Group {
  static Group& Get() {
    thread_local Group group;
    return group;
  }

  int depth = 0;
  Operation operation;
};

}  // namespace
}  // namespace troupe::emulator

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

struct ncclComm {
  int size = 0;
  int member = 0;
  int gpu = 0;
  std::shared_ptr<troupe::emulator::Link> link;

  std::mutex mutex;  // Guards the members below.
  bool ready = false;
  bool finalizing = false;
  int64_t operations = 0;
  // A call that returned ncclInProgress. It reaches its stream as late as it may: when it is
  // polled.
  std::shared_ptr<troupe::emulator::Operation> pending;
};

namespace troupe::emulator {
namespace {

void QueuePending(ncclComm& communicator) {
  const bool fails = ++communicator.operations == Machine::Get().settings().failing_operation &&
                     communicator.member == communicator.size - 1;
  const std::shared_ptr<Operation> operation = std::exchange(communicator.pending, nullptr);
  ++communicator.link->unfinished;
  Machine::Get().Enqueue(operation->stream, [operation, fails, link = communicator.link] {
    if (fails) link->failed = true;
    const bool done = link->aborted || (!link->failed && operation->Advance(link->mailboxes));
    if (done) --link->unfinished;
    return done;
  });
}

enum class Call : uint8_t { kMessage, kAllReduce, kReduceScatter, kAllGather, kReduce, kBroadcast };

// One call. It is a group by itself unless the caller has opened one.
class Messages {
 public:
  Messages(Call call, size_t count, ncclDataType_t dtype, ncclComm_t communicator,
           cudaStream_t stream)
      : label_{static_cast<int32_t>(call), dtype, count * SizeOf(dtype)},
        communicator_(communicator) {
    if (communicator == nullptr || stream == nullptr) Violation("NCCL: no communicator or stream");
    if (stream->capture) Violation("NCCL: calls in a graph are not emulated");
    if (stream->queue->gpu != communicator->gpu) Violation("NCCL: the stream is another GPU's");
    if (operation_.communicator != nullptr &&
        (operation_.communicator != communicator || operation_.stream != stream)) {
      Violation("NCCL: only groups on one communicator and stream are emulated");
    }
    const std::scoped_lock lock(communicator->mutex);
    if (!communicator->ready || communicator->pending != nullptr || communicator->finalizing) {
      Violation("NCCL: a call on a communicator whose last call is still in progress");
    }
    operation_.communicator = communicator;
    operation_.stream = stream;
    ncclGroupStart();
  }

  // `piece` counts in messages from `data`.
  void Send(int peer, const void* data, int piece = 0) {
    const std::byte* first = static_cast<const std::byte*>(data) + piece * label_.bytes;
    Check(peer, first);
    operation_.sends.push_back({peer, label_, {first, label_.bytes}});
  }
  void Receive(int peer, void* data, int piece = 0, bool adds = false) {
    std::byte* first = static_cast<std::byte*>(data) + piece * label_.bytes;
    Check(peer, first);
    operation_.receives.push_back({peer, label_, first, adds, {}, label_.bytes});
  }
  // Every member adds in the same order, and so gets the same bits.
  void ReceiveSum(void* total, ncclRedOp_t reduction) {
    if (reduction != ncclSum) Violation("NCCL: only sums are emulated");
    for (int peer = 0; peer < communicator_->size; ++peer) Receive(peer, total, 0, peer > 0);
  }

 private:
  void Check(int peer, const void* data) const {
    if (peer < 0 || peer >= communicator_->size) Violation("NCCL: there is no rank ", peer);
    Machine::Get().memory().CheckOnGpu("NCCL: a buffer", data, label_.bytes, communicator_->gpu,
                                       SizeOf(static_cast<ncclDataType_t>(label_.dtype)));
  }

  Mailboxes::Label label_;
  ncclComm_t communicator_;
  Operation& operation_ = Group::Get().operation;
};

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited or there was a network error"
                                   : "invalid usage";
}
const char* ncclGetLastError(ncclComm_t /*communicator*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  std::random_device random;
  absl::StrCat("/troupe-emulated-nccl-", getpid(), "-", random(), "-", random())
      .copy(id->internal, sizeof(id->internal) - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* communicator, int size, ncclUniqueId id, int member,
                                    ncclConfig_t* config) {
  if (config->blocking != 0) Violation("NCCL: a blocking communicator cannot be aborted safely");
  // Two ranks may share a GPU only if they seem to be on different hosts.
  const char* host = std::getenv("NCCL_HOSTID");
  const int gpu = Machine::CurrentGpu();
  const uint64_t place = std::hash<std::string>()(absl::StrCat(gpu, host == nullptr ? "" : host));
  *communicator =
      new ncclComm{size, member, gpu, std::make_shared<Link>(id.internal, size, member, place)};
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* state) {
  const std::scoped_lock lock(communicator->mutex);
  const Link& link = *communicator->link;
  if (communicator->pending != nullptr) QueuePending(*communicator);
  if (link.failed) {
    *state = ncclRemoteError;
  } else if (!link.mailboxes.AllJoined() || (communicator->finalizing && link.unfinished > 0)) {
    *state = ncclInProgress;
  } else {
    communicator->ready = communicator->ready || !link.mailboxes.AnyShareAPlace();
    *state = communicator->ready ? ncclSuccess : ncclInvalidUsage;
  }
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t communicator) {
  const std::scoped_lock lock(communicator->mutex);
  communicator->finalizing = true;
  return ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
  if (communicator->link->unfinished > 0) Violation("NCCL: a communicator is destroyed in use");
  delete communicator;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  communicator->link->aborted = true;
  delete communicator;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++Group::Get().depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  Group& group = Group::Get();
  ncclComm_t communicator = group.operation.communicator;
  if (--group.depth > 0 || communicator == nullptr) return ncclSuccess;
  const std::scoped_lock lock(communicator->mutex);
  communicator->pending = std::make_shared<Operation>(std::exchange(group.operation, {}));
  return ncclInProgress;
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t dtype, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  Messages(Call::kMessage, count, dtype, communicator, stream).Send(peer, data);
  return ncclGroupEnd();
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t dtype, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  Messages(Call::kMessage, count, dtype, communicator, stream).Receive(peer, data);
  return ncclGroupEnd();
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t dtype,
                           ncclRedOp_t reduction, ncclComm_t communicator, cudaStream_t stream) {
  Messages messages(Call::kAllReduce, count, dtype, communicator, stream);
  for (int peer = 0; peer < communicator->size; ++peer) messages.Send(peer, input);
  messages.ReceiveSum(output, reduction);
  return ncclGroupEnd();
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t dtype,
                               ncclRedOp_t reduction, ncclComm_t communicator,
                               cudaStream_t stream) {
  Messages messages(Call::kReduceScatter, count, dtype, communicator, stream);
  for (int peer = 0; peer < communicator->size; ++peer) messages.Send(peer, input, peer);
  messages.ReceiveSum(output, reduction);
  return ncclGroupEnd();
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t dtype,
                           ncclComm_t communicator, cudaStream_t stream) {
  Messages messages(Call::kAllGather, count, dtype, communicator, stream);
  for (int peer = 0; peer < communicator->size; ++peer) {
    messages.Send(peer, input);
    messages.Receive(peer, output, peer);
  }
  return ncclGroupEnd();
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t dtype,
                        ncclRedOp_t reduction, int root, ncclComm_t communicator,
                        cudaStream_t stream) {
  Messages messages(Call::kReduce, count, dtype, communicator, stream);
  messages.Send(root, input);
  if (communicator->member == root) messages.ReceiveSum(output, reduction);
  return ncclGroupEnd();
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t dtype,
                           int root, ncclComm_t communicator, cudaStream_t stream) {
  Messages messages(Call::kBroadcast, count, dtype, communicator, stream);
  for (int peer = 0; peer < communicator->size && communicator->member == root; ++peer) {
    messages.Send(peer, input);
  }
  messages.Receive(root, output);
  return ncclGroupEnd();
}

}  // extern "C"
}  // namespace troupe::emulator

// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
