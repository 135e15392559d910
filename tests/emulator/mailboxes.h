#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace troupe::emulator {

// What the members of an emulated communicator share, be they threads or processes: a mailbox from
// each to each, in shared memory. Nothing here blocks.
class Mailboxes {
 public:
  // What a message says of itself. Its two ends must agree on it.
  struct Label {
    bool operator==(const Label&) const = default;

    int32_t call = 0;
    int32_t dtype = 0;
    uint64_t bytes = 0;
  };

  // All members give the same name and size, and a `place` that tells their GPUs apart.
  Mailboxes(const std::string& name, int size, int member, uint64_t place);
  Mailboxes(const Mailboxes&) = delete;
  Mailboxes& operator=(const Mailboxes&) = delete;
  ~Mailboxes();

  bool AllJoined() const;
  bool AnyShareAPlace() const;

  // Each moves what it can of `rest`, and drops that from its front. They return true when the
  // whole message has arrived, so a send waits for its receive, as NCCL's may.
  bool Send(int to, const Label& label, std::span<const std::byte>& rest);
  bool Receive(int from, const Label& label, std::span<std::byte>& rest);

 private:
  struct Box;
  Box& BoxOf(int from, int to) const;

  const int size_;
  const int member_;
  Box* boxes_ = nullptr;
};

}  // namespace troupe::emulator
