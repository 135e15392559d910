#include "job/layout/reshard.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <vector>

#include "job/layout/layout.h"

namespace troupe {
namespace {

using Kind = ReshardStep::Kind;
using testing::ElementsAre;

std::vector<Kind> KindsOf(const Placement& on, const std::string& from, const Placement& onto,
                          const std::string& to) {
  std::vector<Kind> kinds;
  for (const ReshardStep& step :
       PlanReshard({8, 8}, {&on, *ParseSbp(from)}, {&onto, *ParseSbp(to)})) {
    kinds.push_back(step.kind);
  }
  return kinds;
}

TEST(Sbp, IsReadAsPeopleTypeIt) {
  EXPECT_EQ(ToString(*ParseSbp(" s(0),b ")), "S(0), B");
  EXPECT_EQ(ToString(*ParseSbp("split(1), broadcast, partial")), "S(1), B, P");
  for (const char* wrong : {"S", "S()", "S(x)", "B,", "X", "S(0) B", "S(99999999999)"}) {
    EXPECT_FALSE(ParseSbp(wrong).ok()) << wrong;
  }
}

TEST(Shards, GiveTheFirstRanksTheOddRows) {
  const Placement line("line", {3, 1, 0, 2}, {4});
  const auto rows = [&](int64_t size, int64_t unit, int rank) {
    const Region shard = ShardOf({size}, {&line, {Sbp::Split(0, unit)}}, rank);
    return std::pair(shard.start[0], shard.shape[0]);
  };
  using Rows = std::pair<int64_t, int64_t>;
  EXPECT_EQ(rows(10, 1, 3), Rows(0, 3));
  EXPECT_EQ(rows(10, 1, 0), Rows(6, 2));
  EXPECT_EQ(rows(2, 1, 2), Rows(2, 0));
  EXPECT_EQ(rows(15, 3, 1), Rows(6, 3));
}

TEST(Reshard, UsesTheCollectiveThatFits) {
  const Placement line("line", {0, 1, 2, 3}, {4});
  EXPECT_THAT(KindsOf(line, "S(0)", line, "S(0)"), ElementsAre());
  EXPECT_THAT(KindsOf(line, "P", line, "B"), ElementsAre(Kind::kAllReduce));
  EXPECT_THAT(KindsOf(line, "P", line, "S(1)"), ElementsAre(Kind::kReduceScatter));
  EXPECT_THAT(KindsOf(line, "S(0)", line, "B"), ElementsAre(Kind::kAllGather));
  EXPECT_THAT(KindsOf(line, "S(0)", line, "S(1)"), ElementsAre(Kind::kAllToAll));
  EXPECT_THAT(KindsOf(line, "B", line, "S(0)"), ElementsAre(Kind::kLocal));
  EXPECT_THAT(KindsOf(line, "B", line, "P"), ElementsAre(Kind::kLocal));
}

TEST(Reshard, ShrinksBeforeItSendsOnAMesh) {
  const Placement grid("grid", {0, 1, 2, 3}, {2, 2});
  EXPECT_THAT(KindsOf(grid, "P, P", grid, "B, B"), ElementsAre(Kind::kAllReduce));
  EXPECT_THAT(KindsOf(grid, "P, B", grid, "B, S(0)"), ElementsAre(Kind::kLocal, Kind::kAllReduce));
  EXPECT_THAT(KindsOf(grid, "S(0), P", grid, "B, B"),
              ElementsAre(Kind::kAllReduce, Kind::kAllGather));
  // The second axis cuts the first one's parts, so no collective along the first can undo it.
  EXPECT_THAT(KindsOf(grid, "S(0), S(0)", grid, "B, S(0)"), ElementsAre(Kind::kSend));
}

TEST(Reshard, SendsTermsUnsummedBetweenLikeMeshes) {
  const Placement first("first", {0, 1}, {2});
  const Placement second("second", {2, 3}, {2});
  EXPECT_THAT(KindsOf(first, "P", second, "B"), ElementsAre(Kind::kReduceScatter, Kind::kSend));
  const std::vector<ReshardStep> steps =
      PlanReshard({8}, {&first, {Sbp::Partial()}}, {&second, {Sbp::Partial()}});
  ASSERT_EQ(steps.size(), 1);
  const Movement movement = MovementOf({8}, steps[0], 1);
  ASSERT_EQ(movement.sent.size(), 1);
  EXPECT_EQ(movement.sent[0].peer, 3);
  EXPECT_EQ(movement.sent[0].region, Region::Whole({8}));
}

}  // namespace
}  // namespace troupe
