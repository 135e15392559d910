#include "comm/argument_checks.h"

#include <algorithm>

#include "absl/strings/str_join.h"

namespace troupe {
namespace {

absl::Status CheckPeer(const Transport& transport, int peer) {
  if (peer < 0 || peer >= transport.size() || peer == transport.rank()) {
    return Refusal("rank ", transport.rank(), " of ", transport.size(), " cannot have rank ", peer,
                   " as a peer");
  }
  return absl::OkStatus();
}

absl::Status CheckGroup(const Transport& transport, const Transport::Group& group) {
  Transport::Group sorted = group;
  std::ranges::sort(sorted);
  if (!std::ranges::binary_search(sorted, transport.rank()) || sorted.front() < 0 ||
      sorted.back() >= transport.size() || std::ranges::adjacent_find(sorted) != sorted.end()) {
    return Refusal("group [", absl::StrJoin(group, ", "), "] must hold distinct ranks below ",
                   transport.size(), ", rank ", transport.rank(), " among them");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckConnect(const Transport& transport, std::span<const Transport::Group> groups,
                          std::span<const int> peers) {
  for (const Transport::Group& group : groups) TROUPE_RETURN_IF_ERROR(CheckGroup(transport, group));
  for (const int peer : peers) TROUPE_RETURN_IF_ERROR(CheckPeer(transport, peer));
  return absl::OkStatus();
}

absl::Status CheckGroupId(Transport::GroupId group, size_t connected_groups) {
  if (group < 0 || group >= connected_groups) return Refusal("group ", group, " is not connected");
  return absl::OkStatus();
}

absl::Status CheckCounts(std::span<const int64_t> counts, size_t members) {
  if (counts.size() != members) {
    return Refusal("a group of ", members, " ranks cannot take ", counts.size(), " counts");
  }
  for (const int64_t count : counts) {
    if (count < 0) return Refusal("a collective cannot move ", count, " elements");
  }
  return absl::OkStatus();
}

absl::Status CheckMessages(const Transport& transport,
                           std::span<const Transport::Message> messages) {
  for (size_t index = 0; index < messages.size(); ++index) {
    const Transport::Message& message = messages[index];
    TROUPE_RETURN_IF_ERROR(CheckPeer(transport, message.peer));
    if (message.bytes < 0) return Refusal("a message cannot have ", message.bytes, " bytes");
    if (std::ranges::count(messages.first(index), message.peer, &Transport::Message::peer) > 0) {
      return Refusal("an exchange has two messages one way for rank ", message.peer);
    }
  }
  return absl::OkStatus();
}

}  // namespace troupe
