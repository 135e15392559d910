#include "tests/emulator/mailboxes.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <set>

#include "tests/emulator/violation.h"

namespace troupe::emulator {

// All zeros is an empty box, so new shared memory needs no setting up.
struct Mailboxes::Box {
  std::atomic<uint64_t> place;  // Only in a member's box to itself. Not 0 once it has joined.
  std::atomic<bool> full;
  Label label;
  std::array<std::byte, 1 << 18> chunk;
};

Mailboxes::Mailboxes(const std::string& name, int size, int member, uint64_t place)
    : size_(size), member_(member) {
  const size_t bytes = sizeof(Box) * size * size;
  const int file = shm_open(name.c_str(), O_RDWR | O_CREAT, 0600);
  void* mapping = file < 0 || ftruncate(file, static_cast<off_t>(bytes)) != 0
                      ? MAP_FAILED
                      : mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (mapping == MAP_FAILED) Violation("NCCL: cannot share memory: ", std::strerror(errno));
  close(file);
  boxes_ = static_cast<Box*>(mapping);
  if (BoxOf(member, member).place.exchange(place | 1U) != 0) {
    Violation("NCCL: two ranks join as number ", member);
  }
  if (AllJoined()) shm_unlink(name.c_str());
}

Mailboxes::~Mailboxes() { munmap(boxes_, sizeof(Box) * size_ * size_); }

Mailboxes::Box& Mailboxes::BoxOf(int from, int to) const { return boxes_[from * size_ + to]; }

bool Mailboxes::AllJoined() const {
  for (int member = 0; member < size_; ++member) {
    if (BoxOf(member, member).place == 0) return false;
  }
  return true;
}

bool Mailboxes::AnyShareAPlace() const {
  std::set<uint64_t> places;
  for (int member = 0; member < size_; ++member) places.insert(BoxOf(member, member).place);
  return std::ssize(places) < size_;
}

bool Mailboxes::Send(int to, const Label& label, std::span<const std::byte>& rest) {
  Box& box = BoxOf(member_, to);
  if (box.full) return false;
  if (rest.empty()) return true;
  const size_t bytes = std::min(rest.size(), box.chunk.size());
  box.label = label;
  std::memcpy(box.chunk.data(), rest.data(), bytes);
  box.full = true;
  rest = rest.subspan(bytes);
  return false;
}

bool Mailboxes::Receive(int from, const Label& label, std::span<std::byte>& rest) {
  Box& box = BoxOf(from, member_);
  if (rest.empty() || !box.full) return rest.empty();
  if (box.label != label) {
    Violation("NCCL: ranks ", from, " and ", member_, " make different calls, of ", box.label.bytes,
              " and ", label.bytes, " bytes");
  }
  const size_t bytes = std::min(rest.size(), box.chunk.size());
  std::memcpy(rest.data(), box.chunk.data(), bytes);
  box.full = false;
  rest = rest.subspan(bytes);
  return rest.empty();
}

}  // namespace troupe::emulator
