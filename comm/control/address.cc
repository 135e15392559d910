#include "comm/control/address.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <fstream>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "comm/host_name.h"

namespace troupe {

absl::StatusOr<Address> ParseAddress(std::string_view text) {
  const size_t colon = text.rfind(':');
  const bool has_host = colon != std::string_view::npos;
  std::string_view host = has_host ? text.substr(0, colon) : kLoopback;
  const bool bracketed = absl::ConsumePrefix(&host, "[");
  const bool sound = bracketed ? absl::ConsumeSuffix(&host, "]") : !absl::StrContains(host, ':');
  uint32_t port = 0;
  if (!sound || host.empty() || !absl::SimpleAtoi(text.substr(has_host ? colon + 1 : 0), &port) ||
      port > UINT16_MAX) {
    return Refusal("'", text, "' is not PORT or HOST:PORT, with a port up to ", UINT16_MAX);
  }
  return Address{std::string(host), static_cast<uint16_t>(port)};
}

std::string ToString(const Address& address) {
  if (!address.path.empty()) return address.path;
  return absl::StrContains(address.host, ':') ? absl::StrCat("[", address.host, "]:", address.port)
                                              : absl::StrCat(address.host, ":", address.port);
}

std::string NetworkIdentity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code ignored;
  return absl::StrCat(HostName(), " ", boot, " ",
                      std::filesystem::read_symlink("/proc/self/ns/net", ignored).string());
}

std::vector<std::string> InterfaceAddresses(std::string_view interface) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};
  std::vector<std::string> version4;
  std::vector<std::string> version6;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & IFF_UP) == 0) continue;
    if (interface.empty() ? (entry->ifa_flags & IFF_LOOPBACK) != 0 : interface != entry->ifa_name) {
      continue;
    }
    const int family = entry->ifa_addr->sa_family;
    std::array<char, NI_MAXHOST> text{};
    if ((family != AF_INET && family != AF_INET6) ||
        getnameinfo(entry->ifa_addr, family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6),
                    text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) != 0) {
      continue;
    }
    // A link-local address names one of this host's interfaces, so no other host can use it.
    if (absl::StrContains(text.data(), '%')) continue;
    (family == AF_INET ? version4 : version6).emplace_back(text.data());
  }
  freeifaddrs(first);
  return version4.empty() ? version6 : version4;
}

absl::StatusOr<std::string> NewToken() {
  std::string bytes(32, '\0');
  if (getentropy(bytes.data(), bytes.size()) != 0) {
    return absl::ErrnoToStatus(errno, "cannot draw a token");
  }
  return absl::BytesToHexString(bytes);
}

}  // namespace troupe
