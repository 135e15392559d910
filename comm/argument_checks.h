// What every transport checks before it touches memory or waits for a peer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "comm/transport.h"

namespace troupe {

absl::Status CheckConnect(const Transport& transport, std::span<const Transport::Group> groups,
                          std::span<const int> peers);
absl::Status CheckGroupId(Transport::GroupId group, size_t connected_groups);
// One count for each member, and none negative.
absl::Status CheckCounts(std::span<const int64_t> counts, size_t members);
// For the sends or the receives of one exchange.
absl::Status CheckMessages(const Transport& transport,
                           std::span<const Transport::Message> messages);

}  // namespace troupe
