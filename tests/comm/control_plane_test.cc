// The switchboard and the control plane, over real sockets on loopback.
#include "comm/control/control_plane.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <list>
#include <mutex>
#include <thread>

#include "comm/control/switchboard.h"
#include "comm/host_collectives.h"
#include "comm/thread_transport.h"
#include "tests/comm/wire.h"

namespace troupe {
namespace {

using std::chrono::milliseconds;
using testing::AllOf;
using testing::HasSubstr;

constexpr milliseconds kPatience(20000);

// Sends every message back.
class Echo {
 public:
  explicit Echo(const Switchboard::Limits& limits, const Address& at = {std::string(kLoopback)})
      : board_(Switchboard::Create(limits).value()),
        address_(board_->Listen(at, "secret").value()),
        thread_([this](const std::stop_token& stop) {
          while (!stop.stop_requested()) {
            const auto event = board_->Next(milliseconds(10));
            if (event && !event->closed) board_->Send(event->line, event->text);
          }
        }) {}

  const Address& address() const { return address_; }

  absl::StatusOr<std::string> Ask(const std::string& message, const char* token = "secret") const {
    const auto client = Switchboard::Create({}).value();
    TROUPE_ASSIGN_OR_RETURN(const Switchboard::Line line, client->Dial({&address_, 1}, token));
    client->Send(line, message);
    const Switchboard::Event event = client->Next(kPatience).value();
    if (event.closed) return absl::UnavailableError(event.text);
    return event.text;
  }

 private:
  std::unique_ptr<Switchboard> board_;
  Address address_;
  std::jthread thread_;
};

TEST(AddressTest, ReadsPortsAndHosts) {
  EXPECT_EQ(ToString(ParseAddress("7000").value()), "127.0.0.1:7000");
  for (const char* text : {"alder:1", "0.0.0.0:65535", "[::1]:80"}) {
    EXPECT_EQ(ToString(ParseAddress(text).value()), text);
  }
  for (const char* text : {"", "alder", "alder:", ":80", "65536", "-1", "::1:80", "[::1:80"}) {
    EXPECT_FALSE(ParseAddress(text).ok()) << text;
  }
}

TEST(SwitchboardTest, CarriesMessagesForThoseWhoHoldTheToken) {
  const Echo echo({.message_bytes = 300000});
  std::string large(300000, 'a');
  large[65536] = large.back() = '\0';
  EXPECT_EQ(echo.Ask(large).value(), large);
  EXPECT_EQ(echo.Ask("").value(), "");
  EXPECT_FALSE(echo.Ask(large + "a").ok());
  for (const char* token : {"", "secre", "secreT", "secret2"}) {
    EXPECT_EQ(echo.Ask("hello", token).status().message(), "the token is wrong");
  }
}

TEST(SwitchboardTest, AUnixSocketIsItsOwnersAloneAndMayHaveALongPath) {
  namespace filesystem = std::filesystem;
  const filesystem::path folder = testing::TempDir() + std::string(150, 'f');
  filesystem::create_directories(folder);
  {
    const Echo echo({}, {.path = folder / "socket"});
    EXPECT_EQ(filesystem::status(folder / "socket").permissions(),
              filesystem::perms::owner_read | filesystem::perms::owner_write);
    EXPECT_EQ(echo.Ask("hello").value(), "hello");
  }
  EXPECT_TRUE(filesystem::remove(folder)) << "the socket has gone";
}

TEST(SwitchboardTest, DropsCallersThatAreMalformedOversizedOrIdle) {
  const Echo echo({.greeting = milliseconds(1000), .idle = milliseconds(1000)});
  const std::string greeting = Greeting("secret");
  std::list<RawConnection> callers;
  for (const std::string& bytes :
       {std::string(), std::string("GET / HTTP/1.1\r\n\r\n"), Framed("troupe 2\nsecret"),
        greeting.substr(0, 9), greeting, greeting + "\xFF\xFF\xFF\xFF",
        greeting + Framed("half").erase(6)}) {
    callers.emplace_back(echo.address().port, bytes);
  }
  for (const RawConnection& caller : callers) EXPECT_TRUE(caller.IsDropped());
  EXPECT_EQ(echo.Ask("hello").value(), "hello");
}

TEST(SwitchboardTest, SilentCallersCannotCrowdOutOthers) {
  const Echo echo({.greeting = 10 * kPatience, .lines = 4});
  std::list<RawConnection> callers;
  for (int count = 0; count < 20; ++count) callers.emplace_back(echo.address().port);
  EXPECT_EQ(echo.Ask("hello").value(), "hello");
  EXPECT_TRUE(callers.front().IsDropped());
}

TEST(SwitchboardTest, DropsAPeerThatDoesNotRead) {
  const auto board = Switchboard::Create({.message_bytes = 1000}).value();
  const RawConnection caller(board->Listen({std::string(kLoopback)}, "").value().port,
                             Greeting("") + Framed("hello"));
  const Switchboard::Line line = board->Next(kPatience).value().line;
  for (int count = 0; count < 5; ++count) board->Send(line, std::string(1000, 'a'));
  EXPECT_EQ(board->Next(kPatience).value().text, "it does not read");
}

// Three ranks as threads, each with a control plane of its own.
class ControlPlaneTest : public testing::Test {
 protected:
  void RunRanks(const ControlPlane::Settings& settings,
                const std::function<void(Transport&, ControlPlane*)>& main) {
    const auto transports = NewThreadTransports(3);
    std::vector<std::jthread> threads;
    for (const auto& transport : transports) {
      threads.emplace_back([&, &host = *transport] {
        Activity activity;
        const auto attached = activity.Attach(host.rank(), [] { return "waits for register 7"; });
        const auto print = [this](std::string_view lines) {
          const std::scoped_lock lock(mutex_);
          printed_ += lines;
        };
        const auto plane = ControlPlane::Start(
            host, activity,
            {settings.stall_timeout, settings.interface, print, [this] { ++ended_; }});
        if (!plane.ok()) return print(plane.status().message());
        WatchedTransport watched(host, activity, [&](const auto& why) { (*plane)->Fail(why); });
        main(watched, plane->get());
      });
    }
  }

  std::mutex mutex_;
  std::string printed_;
  std::atomic<int> ended_ = 0;
};

TEST_F(ControlPlaneTest, RanksFinishAtTheirOwnPace) {
  RunRanks({.stall_timeout = 10}, [](Transport& host, ControlPlane* plane) {
    EXPECT_NE(plane, nullptr);
    EXPECT_THAT(AllGatherStrings(host, "a").value(), testing::ElementsAre("a", "a", "a"));
    std::this_thread::sleep_for(milliseconds(100) * host.rank());
  });
  EXPECT_EQ(printed_, "");
  EXPECT_EQ(ended_, 0);
}

TEST_F(ControlPlaneTest, AnAbortEndsEveryRankWithOneReport) {
  RunRanks({.stall_timeout = 10}, [](Transport& host, ControlPlane* /*plane*/) {
    if (host.rank() == 1) host.Abort(absl::DataLossError("disk full"));
  });
  EXPECT_THAT(printed_, testing::MatchesRegex("troupe: rank 1 on [^ ]+ failed: disk full\n"
                                              "  ranks 0-2 on [^ ]+:\n    waits for register 7\n"));
  EXPECT_EQ(ended_, 3);
}

TEST_F(ControlPlaneTest, CanBeTurnedOffAndRefusesAnUnknownInterface) {
  RunRanks({}, [](Transport& /*host*/, ControlPlane* plane) { EXPECT_EQ(plane, nullptr); });
  RunRanks({10, "no-such-0"}, [](Transport& /*host*/, ControlPlane* /*plane*/) { ADD_FAILURE(); });
  EXPECT_THAT(printed_, AllOf(HasSubstr("'no-such-0'"), HasSubstr("--control_interface")));
}

}  // namespace
}  // namespace troupe
