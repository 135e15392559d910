#include <set>
#include <string>

#include "runtime/data/shuffle.h"
#include "tests/runtime/data/dataset_fixture.h"

namespace troupe {
namespace {

using testing::AllOf;
using testing::ElementsAre;

std::string Numbers(int count, int first = 0) {
  return Npy("<i4", absl::StrCat("(", count, ",)"), BytesOf(Count<int32_t>(count, first)));
}

// Ids and labels in windows of four bytes, two windows a step.
std::string LanguageJob(const std::string& files, const std::string& rest = "") {
  return absl::StrCat("input { shape: [2, 4] file: ", files, " tokens { format: BYTES } }",
                      "input { shape: [2, 4] file: ", files,
                      " tokens { format: BYTES next: true } }", rest);
}

TEST_F(DatasetTest, AJobMayHaveNoInputs) {
  ASSERT_THAT(Open("train { shuffle: true }"), Succeeds());
  EXPECT_EQ(dataset().held_out_rows(), 0);
  EXPECT_THAT(Open("evaluation {}"), IsRefused("no inputs"));
}

TEST_F(DatasetTest, CyclesThroughWholeBatchesOfSortedFiles) {
  Put("part2", Numbers(3, 2));
  Put("part1", Numbers(0));
  Put("part0", Numbers(2));
  Put("part[0]", Numbers(2, 5));
  ASSERT_THAT(Open("input { shape: 3 file: ['part?', 'part[0]'] }"), Succeeds());
  EXPECT_EQ(dataset().batches(), 2);
  EXPECT_THAT(Read(0, 0), ElementsAre(0, 1, 2));
  EXPECT_THAT(Read(0, 1), ElementsAre(3, 4, 5));
  EXPECT_THAT(Read(0, 2), ElementsAre(0, 1, 2));
}

TEST_F(DatasetTest, ReadsAnyRegionOfAShuffledStep) {
  const std::string path = Put("x", Npy("<i4", "(9, 6)", BytesOf(Count<int32_t>(54))));
  ASSERT_THAT(Open("input { shape: [4, 2, 3] file: '" + path + "' } train { shuffle: true }"),
              Succeeds());
  const Values whole = Read(0, 3);
  EXPECT_THAT(Read(0, 3, {.start = {3, 0, 0}, .shape = {1, 2, 3}}), Count<int32_t>(6, whole[18]));
  EXPECT_THAT(Read(0, 3, {.start = {1, 0, 2}, .shape = {2, 2, 1}}),
              ElementsAre(whole[8], whole[11], whole[14], whole[17]));
  EXPECT_THAT(Read(0, 3, {.start = {4, 0, 0}, .shape = {0, 2, 3}}), ElementsAre());
  EXPECT_TRUE(absl::IsOutOfRange(dataset().ReadTraining(0, 0, Region::Whole({5, 2, 3}), nullptr)));
}

TEST_F(DatasetTest, NamesTheFileRowAndValueThatDoNotFit) {
  Put("good", Npy("<f4", "(1, 2)", BytesOf<float>({1, 2})));
  Put("bad", Npy("<f4", "(2, 2)", BytesOf<float>({3, 4, 5, 6.5})));
  ASSERT_THAT(Open("input { name: 'y' shape: [3, 2] file: ['good', 'bad'] }"), Succeeds());
  Values out(6);
  EXPECT_THAT(dataset().ReadTraining(0, 0, Region::Whole({3, 2}), out.data()),
              AllOf(IsRefused("input 'y'"), IsRefused("bad: row 1 has the value 6.5")));
}

TEST_F(DatasetTest, ShufflesAllInputsAlikeAndEachEpochAfresh) {
  Put("a", Numbers(7));
  Put("b", Numbers(7, 100));
  ASSERT_THAT(Open("seed: 5 input { shape: 3 file: 'a' } input { shape: 3 file: 'b' } train { "
                   "shuffle: true }"),
              Succeeds());
  for (int step = 0; step < 6; ++step) {
    for (int row = 0; row < 3; ++row) {
      const int64_t expected = ShuffledRow(5, step / 2, 7, (step % 2 * 3) + row);
      EXPECT_EQ(Read(0, step)[row], expected);
      EXPECT_EQ(Read(1, step)[row], expected + 100);
    }
  }
}

TEST_F(DatasetTest, RefusesInputsThatDoNotPairUp) {
  Put("six", Numbers(6));
  Put("seven", Numbers(7));
  EXPECT_THAT(
      Open("input { name: 'a' shape: 3 file: 'six' } input { name: 'b' shape: 2 file: 'six' }"),
      AllOf(IsRefused("six) has 2 batches, but input 'b'"), IsRefused("has 3;")));
  const std::string uneven =
      "input { shape: 3 file: 'six' evaluation_file: 'six' }"
      "input { shape: 3 file: 'seven' evaluation_file: 'seven' }";
  EXPECT_THAT(Open(uneven), Succeeds());
  EXPECT_THAT(Open(uneven + "train { shuffle: true }"), IsRefused("shuffled together"));
  EXPECT_THAT(Open(uneven + "evaluation {}"), IsRefused("6 held-out rows"));
}

TEST_F(DatasetTest, WindowsCrossTheEndsOfFiles) {
  Put("a", BytesOf(Count<uint8_t>(6)));
  Put("b", BytesOf(Count<uint8_t>(18, 6)));
  ASSERT_THAT(Open(LanguageJob("['a', 'b']")), Succeeds());
  EXPECT_EQ(dataset().batches(), 2);  // A sixth window would lack its last label.
  EXPECT_EQ(Read(0, 0), Count<int32_t>(8));
  EXPECT_EQ(Read(1, 0), Count<int32_t>(8, 1));
  EXPECT_EQ(Read(1, 1), Count<int32_t>(8, 9));
}

TEST_F(DatasetTest, ShuffledWindowsStartAnywhereInTheTrainingTokens) {
  Put("a", BytesOf(Count<uint8_t>(36)));
  ASSERT_THAT(
      Open(LanguageJob("'a'", "train { shuffle: true } evaluation { held_out_fraction: 0.5 }")),
      Succeeds());
  std::set<int32_t> starts;
  for (int step = 0; step < 100; ++step) {
    for (int row = 0; row < 2; ++row) {
      const Region window = {.start = {row, 0}, .shape = {1, 4}};
      const int32_t start = Read(0, step, window).front();
      ASSERT_EQ(Read(0, step, window), Count<int32_t>(4, start));
      ASSERT_EQ(Read(1, step, window), Count<int32_t>(4, start + 1));
      starts.insert(start);
    }
  }
  EXPECT_THAT(starts, testing::ElementsAreArray(Count<int32_t>(14)));
  ASSERT_EQ(dataset().held_out_rows(), 4);
  EXPECT_EQ(ReadHeldOut(0, Region::Whole({4, 4})), Count<int32_t>(16, 18));
  EXPECT_EQ(ReadHeldOut(1, Region::Whole({4, 4})), Count<int32_t>(16, 19));
}

TEST_F(DatasetTest, WindowsStayPutBesideAnInputOfRows) {
  Put("a", BytesOf(Count<uint8_t>(20)));
  Put("classes", Numbers(4));
  ASSERT_THAT(
      Open(LanguageJob("'a'", "input { shape: 2 file: 'classes' } train { shuffle: true }")),
      Succeeds());
  for (int step = 0; step < 20; ++step) EXPECT_EQ(Read(0, step).front(), 4 * Read(2, step).front());
}

TEST_F(DatasetTest, HoldsOutTheLastRows) {
  Put("a", Numbers(100));
  ASSERT_THAT(Open("input { shape: 1 file: 'a' } evaluation { held_out_fraction: 0.07 }"),
              Succeeds());
  EXPECT_EQ(dataset().batches(), 93);
  EXPECT_EQ(dataset().held_out_rows(), 7);
  EXPECT_THAT(ReadHeldOut(0, {.start = {5}, .shape = {2}}), ElementsAre(98, 99));
}

TEST_F(DatasetTest, AllTextsShareOneVocabulary) {
  Put("left", "bdb");
  Put("right", "cdc");
  Put("test", "aea");
  ASSERT_THAT(Open("input { shape: [1, 2] file: 'left' evaluation_file: 'test' tokens {} }"
                   "input { shape: [1, 2] file: 'right' evaluation_file: './test' tokens {} }"
                   "evaluation {}"),
              Succeeds());
  EXPECT_EQ(dataset().vocabulary(1), 5);
  EXPECT_THAT(Read(0, 0), ElementsAre(1, 3));
  EXPECT_THAT(Read(1, 0), ElementsAre(2, 3));
  EXPECT_THAT(ReadHeldOut(1, Region::Whole({1, 2})), ElementsAre(0, 4));
}

TEST_F(DatasetTest, EvaluationNeedsExactlyOneKindOfHeldOutData) {
  Put("a", Numbers(10));
  const std::string plain = "input { shape: 2 file: 'a' }";
  const std::string with_file = "input { shape: 2 file: 'a' evaluation_file: 'gone' }";
  EXPECT_THAT(Open(with_file), Succeeds());
  EXPECT_THAT(Open(with_file + "evaluation {}"), IsRefused("gone: does not exist"));
  EXPECT_THAT(Open(with_file + "evaluation { held_out_fraction: 0.5 }"), IsRefused("keep one"));
  EXPECT_THAT(Open(plain + "evaluation {}"), IsRefused("no held-out data"));
  EXPECT_THAT(Open(plain + "evaluation { held_out_fraction: 0.01 }"),
              IsRefused("too few rows for evaluation"));
  EXPECT_THAT(Open(plain + "evaluation { held_out_fraction: 0.9 }"),
              IsRefused("too few rows for a batch"));
  for (const char* fraction : {"-0.1", "1", "nan"}) {
    EXPECT_THAT(Open(plain + "evaluation { held_out_fraction: " + fraction + " }"),
                IsRefused("below 1"));
  }
}

}  // namespace
}  // namespace troupe
