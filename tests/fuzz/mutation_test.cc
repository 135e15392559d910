// Gives every fuzz target the same mutations of its seeds each time. --gtest_random_seed=N gives
// others.

#include <gtest/gtest.h>

#include <array>

#include "absl/strings/escaping.h"
#include "tests/fuzz/targets.h"

namespace troupe {
namespace {

using std::string_view_literals::operator""sv;

std::string MutateBytes(std::string_view input, std::mt19937& random) {
  constexpr std::array kPieces = {"0"sv,
                                  "-1"sv,
                                  "4294967296"sv,
                                  "9223372036854775807"sv,
                                  "1e999"sv,
                                  "\0\0\0\0"sv,
                                  "\xFF\xFF\xFF\xFF"sv,
                                  "\xFF\xFF\xFF\x7F"sv,
                                  "\x80"sv,
                                  "\xF4\x90\x80\x80"sv,
                                  "\""sv,
                                  "\\"sv,
                                  ","sv,
                                  "("sv,
                                  "[["sv,
                                  "{"sv,
                                  "}"sv,
                                  "..."sv,
                                  "->"sv,
                                  "/*"sv,
                                  "\r"sv};
  std::string bytes(input);
  do {
    // Headers are at the start.
    const size_t at =
        random() % (1 + (random() % 4 == 0 ? std::min<size_t>(bytes.size(), 16) : bytes.size()));
    const std::string_view piece = kPieces[random() % kPieces.size()];
    const size_t length = 1 + random() % 8;
    const size_t way = random() % 16;
    if (way < 4) {
      bytes.replace(at, 1, 1, static_cast<char>(random()));
    } else if (way < 7) {
      bytes.replace(at, 1, 1, static_cast<char>(bytes[at] + (random() % 2 == 0 ? 1 : -1)));
    } else if (way < 11) {
      bytes.replace(at, way < 9 ? piece.size() : 0, piece);
    } else if (way < 13) {
      bytes.insert(at, bytes.substr(random() % (bytes.size() + 1), length));
    } else {
      bytes.erase(at, way < 15 ? length : std::string::npos);
    }
  } while (random() % 2 == 0);
  return bytes;
}

void Drive(const FuzzTarget& target, int runs) {
  SCOPED_TRACE(target.name);
  for (const std::string& seed : target.seeds) {
    ASSERT_EQ(target.run(seed), absl::OkStatus()) << absl::CEscape(seed);
  }
  std::mt19937 random(GTEST_FLAG_GET(random_seed));
  int accepted = 0;
  std::string input;
  for (int run = 0; run < runs; ++run) {
    input = (target.mutate != nullptr ? target.mutate : MutateBytes)(
        input.empty() ? target.seeds[random() % target.seeds.size()] : input, random);
    // With no spare byte after it, so that AddressSanitizer sees any read past its end.
    const std::vector<char> exact(input.begin(), input.end());
    const absl::Status status = target.run({exact.data(), exact.size()});
    ASSERT_FALSE(IsFinding(status)) << status << "\n" << absl::CEscape(input);
    accepted += status.ok() ? 1 : 0;
    // Most accepted inputs are changed further.
    if (!status.ok() || random() % 8 == 0) input.clear();
  }
  // Otherwise the mutations test little.
  EXPECT_GT(accepted, runs / 200);
  EXPECT_LT(accepted, runs);
}

TEST(Mutations, OfDataFilesAndNotations) {
  for (const FuzzTarget& target : ParserTargets()) Drive(target, 5000);
}

TEST(Mutations, OfJobs) {
  for (const FuzzTarget& target : JobTargets()) Drive(target, 3000);
}

}  // namespace
}  // namespace troupe
