// Where processes listen, and the secret that lets one in.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace troupe {

// A Unix socket if `path` is set, and otherwise a TCP port.
struct Address {
  std::string host;
  uint16_t port = 0;
  std::string path;
};

inline constexpr std::string_view kLoopback = "127.0.0.1";

// Reads "PORT", which is on loopback, "HOST:PORT" or "[IPV6]:PORT".
absl::StatusOr<Address> ParseAddress(std::string_view text);
std::string ToString(const Address& address);

// Equal for the processes that share a loopback interface. Containers may share a name and not
// that.
std::string NetworkIdentity();

// The numeric addresses of one interface or, given no name, of all that are up but for loopback.
// They are IPv4, unless there are only IPv6 ones.
std::vector<std::string> InterfaceAddresses(std::string_view interface);

// 256 random bits, in hexadecimal.
absl::StatusOr<std::string> NewToken();

}  // namespace troupe
