#include "comm/host_collectives.h"

#include <cstdint>
#include <numeric>

#include "base/host_stream.h"
#include "comm/pieces.h"

namespace troupe {
namespace {

// A gather only copies, so any dtype of one byte will do.
constexpr DType kByte = DType::kBool;

absl::StatusOr<Transport::GroupId> ConnectEveryone(Transport& transport,
                                                   std::span<const int> peers) {
  Transport::Group everyone(transport.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  TROUPE_ASSIGN_OR_RETURN(const auto ids, transport.Connect({&everyone, 1}, peers));
  return ids[0];
}

absl::StatusOr<std::vector<int64_t>> AllGatherLengths(Transport& transport,
                                                      Transport::GroupId everyone,
                                                      std::string_view mine) {
  HostStream stream;
  const int64_t length = std::ssize(mine);
  const std::vector<int64_t> one_each(transport.size(), 1);
  std::vector<int64_t> lengths(transport.size());
  TROUPE_RETURN_IF_ERROR(
      transport.AllGather(everyone, &length, lengths.data(), one_each, DType::kI64, stream));
  return lengths;
}

}  // namespace

absl::StatusOr<std::vector<std::string>> AllGatherStrings(Transport& transport,
                                                          std::string_view mine) {
  TROUPE_ASSIGN_OR_RETURN(const Transport::GroupId everyone, ConnectEveryone(transport, {}));
  TROUPE_ASSIGN_OR_RETURN(const auto lengths, AllGatherLengths(transport, everyone, mine));
  HostStream stream;
  std::string joined(Total(lengths), '\0');
  TROUPE_RETURN_IF_ERROR(
      transport.AllGather(everyone, mine.data(), joined.data(), lengths, kByte, stream));
  std::vector<std::string> strings;
  int64_t first = 0;
  for (const int64_t length : lengths) {
    strings.push_back(joined.substr(first, length));
    first += length;
  }
  return strings;
}

absl::StatusOr<std::vector<std::string>> GatherStrings(Transport& transport,
                                                       std::string_view mine) {
  const bool gathering = transport.rank() == 0;
  std::vector<int> peers(gathering ? transport.size() - 1 : 1);
  std::iota(peers.begin(), peers.end(), gathering ? 1 : 0);
  TROUPE_ASSIGN_OR_RETURN(const Transport::GroupId everyone, ConnectEveryone(transport, peers));
  TROUPE_ASSIGN_OR_RETURN(const auto lengths, AllGatherLengths(transport, everyone, mine));

  std::vector<std::string> strings(gathering ? transport.size() : 0);
  std::vector<Transport::Message> sends;
  std::vector<Transport::Message> receives;
  if (gathering) {
    strings[0] = mine;
    for (const int peer : peers) {
      strings[peer].resize(lengths[peer]);
      receives.push_back({peer, strings[peer].data(), lengths[peer]});
    }
  } else {
    sends.push_back({0, const_cast<char*>(mine.data()), std::ssize(mine)});
  }
  HostStream stream;
  TROUPE_RETURN_IF_ERROR(transport.Exchange(sends, receives, stream));
  return strings;
}

absl::Status AgreeOn(Transport& transport, const absl::Status& mine) {
  // The code goes in the first byte.
  const std::string report =
      absl::StrCat(std::string(1, static_cast<char>(mine.code())), mine.message());
  const absl::StatusOr<std::vector<std::string>> reports = AllGatherStrings(transport, report);
  if (!reports.ok()) return mine.ok() ? reports.status() : mine;
  for (const std::string_view theirs : *reports) {
    TROUPE_RETURN_IF_ERROR(
        absl::Status(static_cast<absl::StatusCode>(theirs[0]), theirs.substr(1)));
  }
  return absl::OkStatus();
}

}  // namespace troupe
