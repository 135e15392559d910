#include "comm/control/switchboard.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <boost/asio/basic_socket_acceptor.hpp>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/local/stream_protocol.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/read.hpp>
#include <boost/asio/write.hpp>
#include <boost/endian/buffers.hpp>
#include <deque>
#include <filesystem>
#include <map>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/strip.h"

namespace troupe {
namespace {

namespace asio = boost::asio;
using Clock = std::chrono::steady_clock;
using Error = boost::system::error_code;
using Length = boost::endian::little_uint32_buf_t;
using Protocol = asio::generic::stream_protocol;

// Memory grows as a message arrives, whatever length its sender claims.
constexpr size_t kPieceBytes = size_t{64} << 10U;
constexpr Switchboard::Duration kBetweenSweeps(200);

// Takes as long for any guess of one length.
bool SameSecret(std::string_view guess, std::string_view secret) {
  if (guess.size() != secret.size()) return false;
  unsigned difference = 0;
  for (size_t index = 0; index < guess.size(); ++index) difference |= guess[index] ^ secret[index];
  return difference == 0;
}

struct Connection {
  Switchboard::Line line;
  Protocol::socket socket;
  std::optional<std::string> token;  // What the peer must show, if it was the one to call.
  Clock::time_point heard = Clock::now();
  bool admitted = false;
  Length length{0};
  std::string arriving;
  std::string sending;
  std::string queued;  // Behind `sending`.
};
using Shared = std::shared_ptr<Connection>;

struct Listener {
  asio::basic_socket_acceptor<Protocol> acceptor;
  std::string token;
  std::string path;
  bool accepting = false;
};

class AsioSwitchboard final : public Switchboard {
 public:
  explicit AsioSwitchboard(const Limits& limits) : limits_(limits) {}
  ~AsioSwitchboard() override { StopListening(); }

  absl::StatusOr<Address> Listen(const Address& address, std::string token) override {
    Address bound = address;
    const auto bind = [&](const Protocol::endpoint& endpoint) {
      Listener listener{asio::basic_socket_acceptor<Protocol>(io_, endpoint.protocol()),
                        std::move(token), address.path};
      listener.acceptor.set_option(asio::socket_base::reuse_address(true));
      if (std::filesystem::is_socket(address.path)) std::filesystem::remove(address.path);
      listener.acceptor.bind(endpoint);
      if (address.path.empty()) {
        const Protocol::endpoint local = listener.acceptor.local_endpoint();
        asio::ip::tcp::endpoint numbers;
        std::memcpy(numbers.data(), local.data(), local.size());
        bound = {numbers.address().to_string(), numbers.port()};
      } else {
        // No one can connect until the socket listens.
        std::filesystem::permissions(
            address.path, std::filesystem::perms::owner_read | std::filesystem::perms::owner_write);
      }
      listener.acceptor.listen();
      Accept(listeners_.emplace_back(std::make_shared<Listener>(std::move(listener))));
      return false;
    };
    const std::string error = ForEachEndpoint(address, bind);
    if (error.empty()) return bound;
    return Refusal("cannot listen on ", ToString(address), ": ", error);
  }

  void StopListening() override {
    for (const std::shared_ptr<Listener>& listener : std::exchange(listeners_, {})) {
      Error ignored;
      listener->acceptor.close(ignored);
      if (!listener->path.empty()) unlink(listener->path.c_str());
    }
  }

  absl::StatusOr<Line> Dial(std::span<const Address> addresses, std::string_view token) override {
    dial_error_ = "it has no address";
    std::vector<Shared> tries;
    const auto connect = [&](const Protocol::endpoint& endpoint) {
      const Shared attempt = tries.emplace_back(Add(Protocol::socket(io_), std::nullopt));
      attempt->socket.async_connect(
          endpoint, [this, attempt, greeting = absl::StrCat(kGreeting, token)](const Error& error) {
            if (error) return Close(*attempt, error.message());
            Send(attempt->line, greeting);
            ReadLength(attempt);
          });
      return true;
    };
    for (const Address& address : addresses) {
      if (std::string error = ForEachEndpoint(address, connect); !error.empty())
        dial_error_ = error;
    }
    const auto admitted = [&] { return std::ranges::find(tries, true, &Connection::admitted); };
    const auto open = [&](const Shared& attempt) { return lines_.contains(attempt->line); };
    RunUntil(2 * limits_.greeting,
             [&] { return admitted() != tries.end() || std::ranges::none_of(tries, open); });
    const Shared kept = admitted() != tries.end() ? *admitted() : nullptr;
    for (const Shared& attempt : tries) {
      if (attempt != kept) Drop(attempt->line);
    }
    if (kept == nullptr) return absl::UnavailableError(dial_error_);
    return kept->line;
  }

  void Send(Line line, std::string_view message) override {
    const auto found = lines_.find(line);
    if (found == lines_.end()) return;
    const Shared connection = found->second;
    if (connection->queued.size() > limits_.message_bytes) {
      return Close(*connection, "it does not read");
    }
    const Length length(static_cast<uint32_t>(message.size()));
    connection->queued.append(length.data(), length.data() + sizeof(length)).append(message);
    Write(connection);
  }

  void Drop(Line line) override {
    std::erase_if(events_, [&](const Event& event) { return event.line == line; });
    Remove(line);
  }

  std::optional<Event> Next(Duration limit) override {
    RunUntil(limit, [&] { return !events_.empty() || std::exchange(ran_task_, false); });
    if (events_.empty()) return std::nullopt;
    Event event = std::move(events_.front());
    events_.pop_front();
    return event;
  }

  void Flush(Duration limit) override {
    RunUntil(limit, [&] {
      return std::ranges::all_of(lines_, [](const auto& it) { return it.second->sending.empty(); });
    });
  }

  void Post(std::function<void()> task) override {
    asio::post(io_, [this, task = std::move(task)] {
      task();
      ran_task_ = true;
    });
  }

 private:
  // Goes on while `use` returns true. Returns what went wrong, if anything did.
  std::string ForEachEndpoint(const Address& address,
                              const std::function<bool(const Protocol::endpoint&)>& use) try {
    if (address.path.empty()) {
      for (const auto& entry :
           asio::ip::tcp::resolver(io_).resolve(address.host, absl::StrCat(address.port),
                                                asio::ip::resolver_base::numeric_service)) {
        if (!use(entry.endpoint())) break;
      }
      return "";
    }
    // A socket's name holds only 107 bytes, so its folder goes by a descriptor.
    const std::filesystem::path path = std::filesystem::absolute(address.path);
    const int folder = open(path.parent_path().c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0) return std::generic_category().message(errno);
    const absl::Cleanup close_folder = [folder] { close(folder); };
    use(asio::local::stream_protocol::endpoint(
        absl::StrCat("/proc/self/fd/", folder, "/", path.filename().string())));
    return "";
  } catch (const boost::system::system_error& error) {
    return error.code().message();
  } catch (const std::system_error& error) {
    return error.code().message();
  }

  void RunUntil(Duration limit, const std::function<bool()>& done) {
    const Clock::time_point end = Clock::now() + limit;
    while (!done()) {
      // What has already arrived comes first, also when the time is up.
      if (io_.poll_one() == 0) io_.run_one_until(std::min(end, next_sweep_));
      if (Clock::now() >= next_sweep_) Sweep();
      if (Clock::now() >= end) return;
    }
  }

  void Sweep() {
    const Clock::time_point now = Clock::now();
    next_sweep_ = now + kBetweenSweeps;
    for (auto next = lines_.begin(); next != lines_.end();) {
      const Shared connection = (next++)->second;
      const std::optional<Duration> limit = connection->admitted ? limits_.idle : limits_.greeting;
      if (limit && now - connection->heard > *limit) Close(*connection, "no answer in time");
    }
    for (const std::shared_ptr<Listener>& listener : listeners_) Accept(listener);
  }

  void Accept(const std::shared_ptr<Listener>& listener) {
    if (std::exchange(listener->accepting, true)) return;
    listener->acceptor.async_accept([this, listener](const Error& error, Protocol::socket socket) {
      listener->accepting = false;
      if (error) return;  // Such as a lack of descriptors. The next sweep tries again.
      if (MakeRoom()) ReadLength(Add(std::move(socket), listener->token));
      Accept(listener);
    });
  }

  bool MakeRoom() {
    if (lines_.size() < limits_.lines * (limits_.drops_quietest ? 2 : 1)) return true;
    const auto oldest =
        std::ranges::find_if(lines_, [](const auto& it) { return !it.second->admitted; });
    if (oldest == lines_.end()) return false;
    Remove(oldest->first);
    return true;
  }

  void DropQuietestIfFull() {
    Shared quietest;
    size_t admitted = 0;
    for (const auto& [line, connection] : lines_) {
      if (!connection->admitted) continue;
      ++admitted;
      if (quietest == nullptr || connection->heard < quietest->heard) quietest = connection;
    }
    if (quietest != nullptr && admitted >= limits_.lines) Drop(quietest->line);
  }

  Shared Add(Protocol::socket socket, std::optional<std::string> token) {
    const Line line = ++last_line_;
    return lines_[line] =
               std::make_shared<Connection>(Connection{line, std::move(socket), std::move(token)});
  }

  bool Remove(Line line) {
    const auto node = lines_.extract(line);
    Error ignored;
    if (node) node.mapped()->socket.close(ignored);
    return !node.empty();
  }

  void Close(const Connection& connection, std::string why) {
    if (!Remove(connection.line)) return;
    if (connection.admitted) {
      events_.push_back({connection.line, true, std::move(why)});
    } else if (!connection.token) {
      dial_error_ = std::move(why);
    }
  }

  void Read(const Shared& connection, asio::mutable_buffer buffer) {
    asio::async_read(connection->socket, buffer, [this, connection](const Error& error, size_t) {
      if (!lines_.contains(connection->line)) return;
      if (!error) return ReadRest(connection);
      Close(*connection, error == asio::error::eof ? "the connection closed" : error.message());
    });
  }

  void ReadLength(const Shared& connection) {
    Read(connection, asio::buffer(connection->length.data(), sizeof(Length)));
  }

  void ReadRest(const Shared& connection) {
    const size_t length = connection->length.value();
    if (length >
        (connection->admitted ? limits_.message_bytes : kGreeting.size() + kLongestToken)) {
      return Close(*connection, "it sent a message that is too long");
    }
    std::string& arriving = connection->arriving;
    const size_t arrived = arriving.size();
    if (connection->admitted) connection->heard = Clock::now();
    if (arrived < length) {
      arriving.resize(std::min(length, arrived + kPieceBytes));
      return Read(connection, asio::buffer(arriving) + arrived);
    }
    std::string message = std::exchange(arriving, {});
    if (connection->admitted) {
      events_.push_back({connection->line, false, std::move(message)});
    } else if (std::string refusal = Greet(*connection, message); !refusal.empty()) {
      return Close(*connection, std::move(refusal));
    }
    ReadLength(connection);
  }

  // Takes a line's first message. Returns why the line may not stay, if it may not.
  std::string Greet(Connection& connection, std::string_view message) {
    std::string refusal(message);
    if (connection.token) {
      refusal = !absl::ConsumePrefix(&message, kGreeting) ? "it speaks another protocol"
                : !SameSecret(message, *connection.token) ? "the token is wrong"
                                                          : "";
      Send(connection.line, refusal);  // Asio tries a write at once, so closing does not lose it.
    }
    if (refusal.empty() && limits_.drops_quietest) DropQuietestIfFull();
    connection.admitted = refusal.empty();
    connection.heard = Clock::now();
    Error unless_tcp;
    connection.socket.set_option(asio::ip::tcp::no_delay(true), unless_tcp);
    return refusal;
  }

  void Write(const Shared& connection) {
    if (!connection->sending.empty() || connection->queued.empty()) return;
    connection->sending = std::exchange(connection->queued, {});
    // An error is left for the reader to find, after the peer's last words.
    asio::async_write(connection->socket, asio::buffer(connection->sending),
                      [this, connection](const Error& /*error*/, size_t) {
                        connection->sending.clear();
                        if (lines_.contains(connection->line)) Write(connection);
                      });
  }

  const Limits limits_;
  asio::io_context io_;
  asio::executor_work_guard<asio::io_context::executor_type> work_{io_.get_executor()};
  // Opens the system's event queue now, where the failure to is caught.
  Protocol::socket unopened_{io_};
  std::vector<std::shared_ptr<Listener>> listeners_;
  std::map<Line, Shared> lines_;
  Line last_line_ = 0;
  std::deque<Event> events_;
  bool ran_task_ = false;
  std::string dial_error_;
  Clock::time_point next_sweep_ = Clock::now();
};

}  // namespace

absl::StatusOr<std::unique_ptr<Switchboard>> Switchboard::Create(const Limits& limits) try {
  return std::make_unique<AsioSwitchboard>(limits);
} catch (const boost::system::system_error& error) {
  return absl::InternalError(absl::StrCat("cannot wait on sockets: ", error.code().message()));
}

}  // namespace troupe
