// For talking to a test's own switchboard without its help, and badly.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <random>
#include <string>
#include <string_view>

#include "comm/control/switchboard.h"

namespace troupe {

inline std::string Framed(std::string_view message) {
  std::string bytes;
  for (const unsigned shift : {0, 8, 16, 24}) bytes += static_cast<char>(message.size() >> shift);
  return bytes.append(message);
}

inline std::string Greeting(std::string_view token) {
  return Framed(absl::StrCat(Switchboard::kGreeting, token));
}

// One to four edits, which favour the bytes that make lengths and varints extreme.
inline std::string Mutated(std::string bytes, std::mt19937& random) {
  for (int edits = 1 + random() % 4; edits > 0 && !bytes.empty(); --edits) {
    const size_t place = random() % bytes.size();
    const size_t length = 1 + random() % 9;
    switch (random() % 5) {
      case 0:
        bytes[place] = static_cast<char>(bytes[place] ^ (1U << (random() % 8)));
        break;
      case 1:
        bytes[place] = static_cast<char>(random());
        break;
      case 2:
        bytes.insert(place, length, '\xFF');
        break;
      case 3:
        bytes.erase(place, length);
        break;
      default:
        bytes.insert(place, bytes.substr(random() % bytes.size(), length));
    }
  }
  return bytes;
}

// A TCP connection to a port on loopback.
class RawConnection {
 public:
  explicit RawConnection(uint16_t port, std::string_view bytes = "") {
    const timeval patience{.tv_sec = 20};
    setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
    const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    connected_ =
        connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0;
    send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
  }
  ~RawConnection() { close(socket_); }
  RawConnection(const RawConnection&) = delete;
  RawConnection& operator=(const RawConnection&) = delete;

  void StopSending() const { shutdown(socket_, SHUT_WR); }

  // Reads until the other end closes. False if it never does, or never took the call.
  bool IsDropped() const {
    std::array<char, 4096> block{};
    ssize_t count = 1;
    while (count > 0) count = recv(socket_, block.data(), block.size(), 0);
    return connected_ && (count == 0 || errno == ECONNRESET);
  }

 private:
  int socket_ = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  bool connected_ = false;
};

}  // namespace troupe
