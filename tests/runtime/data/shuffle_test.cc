#include "runtime/data/shuffle.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "tests/runtime/data/test_files.h"

namespace troupe {
namespace {

using testing::ElementsAre;

std::vector<int64_t> Order(uint64_t seed, int64_t epoch, int rows) {
  std::vector<int64_t> order = Count<int64_t>(rows);
  for (int64_t& row : order) row = ShuffledRow(seed, epoch, rows, row);
  return order;
}

// A run that resumes under a later version must see the same data, so these never change.
TEST(ShuffleTest, MatchesItsGoldenValues) {
  EXPECT_THAT(Order(7, 0, 10), ElementsAre(7, 9, 6, 1, 0, 4, 5, 3, 8, 2));
  EXPECT_THAT(Order(7, 1, 10), ElementsAre(0, 7, 5, 8, 4, 2, 9, 1, 6, 3));
  EXPECT_EQ(ShuffledRow(7, 3, 1'000'000'000'000, 123456789), 259475263068);
  EXPECT_EQ(WindowPhase(7, 0, 1024), 758);
  EXPECT_EQ(WindowPhase(7, 1, 1024), 180);
}

TEST(ShuffleTest, PermutesAnyNumberOfRows) {
  for (const int rows : {1, 2, 3, 24, 255, 256, 257, 1024, 1025, 5000}) {
    std::vector<int64_t> order = Order(1, 2, rows);
    std::ranges::sort(order);
    EXPECT_EQ(order, Count<int64_t>(rows));
  }
}

TEST(ShuffleTest, EveryOrderOfFourRowsIsAsLikely) {
  constexpr int kOrders = 24;
  constexpr int kExpected = 100;
  std::map<std::vector<int64_t>, int> seen;
  for (int epoch = 0; epoch < kOrders * kExpected; ++epoch) ++seen[Order(0, epoch, 4)];
  ASSERT_EQ(seen.size(), kOrders);
  double chi_square = 0;
  for (const auto& [order, count] : seen) chi_square += std::pow(count - kExpected, 2) / kExpected;
  EXPECT_LT(chi_square, 49.7);  // The 99.9th percentile at 23 degrees of freedom.
}

}  // namespace
}  // namespace troupe
