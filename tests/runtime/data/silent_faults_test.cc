// Data that would train without an error, but not as its owner meant.

#include <sys/resource.h>

#include <filesystem>
#include <random>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "base/utf8.h"
#include "runtime/data/atomic_file.h"
#include "runtime/data/elements.h"
#include "runtime/data/input_file.h"
#include "tests/runtime/data/dataset_fixture.h"

namespace troupe {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

class SilentFaultTest : public DatasetTest {
 protected:
  void PutInts(const std::string& name, std::string_view shape, int count) const {
    Put(name, Npy("<i4", shape, BytesOf(Count<int32_t>(count))));
  }
  absl::Status OpenTokens(std::string_view format) {
    return Open(
        absl::StrCat("input { shape: [1, 4] file: 'ids' tokens { format: ", format, " } }"));
  }
  absl::Status ReadStep(int64_t step, const Shape& shape) const {
    Values values(ElementCount(shape));
    return dataset().ReadTraining(0, step, Region::Whole(shape), values.data());
  }
};

TEST_F(SilentFaultTest, WarnsOfRowsThatMayNotPairUpOrAreLeftOver) {
  PutInts("x", "(13,)", 13);
  PutInts("y", "(12,)", 12);
  const std::string x = "input { name: 'x' shape: 4 file: 'x' }";
  ASSERT_THAT(Open(x + "input { name: 'y' shape: 4 file: 'y' }"), Succeeds());
  EXPECT_THAT(dataset().Notices(3),
              ElementsAre(AllOf(HasSubstr("has 13 rows"), HasSubstr("has 12")),
                          HasSubstr("the last 1 of the 13 rows is never")));
  ASSERT_THAT(Open(x + "train { shuffle: true }"), Succeeds());
  EXPECT_THAT(dataset().Notices(3), ElementsAre(HasSubstr("each epoch leaves out 1 of the 13")));
  EXPECT_THAT(dataset().Notices(2), IsEmpty());
}

TEST_F(SilentFaultTest, WarnsOfRowsThatWouldBeScrambledButNotOfFlattening) {
  PutInts("x", "(1, 4, 3)", 12);
  for (const char* shape : {"[1, 12]", "[1, 4, 3]", "[1, 1, 4, 3]", "[1, 2, 2, 3]"}) {
    ASSERT_THAT(Open(absl::StrCat("input { file: 'x' shape: ", shape, " }")), Succeeds());
    EXPECT_THAT(dataset().Notices(1), IsEmpty()) << shape;
  }
  ASSERT_THAT(Open("input { file: 'x' shape: [1, 3, 4] }"), Succeeds());
  EXPECT_THAT(dataset().Notices(1), ElementsAre(HasSubstr("[4, 3], which are read as [3, 4]")));
}

TEST_F(SilentFaultTest, ReadsRawIdsOfThirtyTwoBitsAndRefusesTheWrongWidth) {
  Put("ids", BytesOf(Count<uint32_t>(100, 128000)));
  ASSERT_THAT(OpenTokens("UINT32"), Succeeds());
  EXPECT_THAT(Read(0, 1), ElementsAre(128004, 128005, 128006, 128007));
  EXPECT_THAT(OpenTokens("UINT16"), IsRefused("32-bit ids; use format UINT32"));
  Put("ids", BytesOf(Count<int64_t>(100)));
  EXPECT_THAT(OpenTokens("UINT16"), IsRefused("64-bit ids"));
  EXPECT_THAT(OpenTokens("UINT32"), IsRefused("64-bit ids"));
  std::mt19937 random(1);
  for (const int vocabulary : {1, 4, 8, 9, 65, 50257}) {
    std::vector<uint16_t> ids(4000);
    for (uint16_t& id : ids) id = random() % vocabulary;
    Put("ids", BytesOf(ids));
    EXPECT_THAT(OpenTokens("UINT16"), Succeeds()) << vocabulary;
  }
}

TEST(Elements, DoNotBecomeInfinite) {
  const std::vector<double> values = {INFINITY, 3e38, 1e300};
  std::vector<std::byte> out(12);
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    const std::optional<Misfit> misfit = ConvertElements(
        {ElementType::kF64}, std::as_bytes(std::span(values)).data(), 1, 3, dtype, out.data());
    EXPECT_EQ(misfit.value_or(Misfit()).value, "1e+300");
  }
}

TEST_F(SilentFaultTest, CharactersKeepTheNumbersOfTheWeights) {
  Put("ids", "a!cba");
  ASSERT_THAT(OpenTokens("CHARACTERS"), Succeeds());
  const Numbering stored = Numbering::From(Numbering{{"a", "b", "c", "é"}}.ToMetadata()).value();
  EXPECT_THAT(dataset().Adopt(stored, "w"), ElementsAre(HasSubstr("numbered from 4: '!'")));
  EXPECT_THAT(Read(0, 0), ElementsAre(0, 4, 2, 1));
  EXPECT_EQ(dataset().vocabulary(0), 5);
  EXPECT_THAT(Numbering::From({{"troupe.characters", "aba"}}), IsRefused("twice"));
}

TEST_F(SilentFaultTest, AFileThatShrinksIsNamed) {
  const std::string rows = BytesOf(Count<int32_t>(40000));
  const std::string by_columns = "{'descr': '<i4', 'fortran_order': True, 'shape': (10000, 4)}";
  for (const auto& [bytes, tokens] :
       {std::pair<std::string, const char*>(Npy("<i4", "(10000, 4)", rows), ""),
        {NpyWithHeader(by_columns, rows), ""},
        {std::string(40001, 'a'), "tokens {}"},
        {rows, "tokens { format: BYTES }"}}) {
    const std::filesystem::path path = Put("ids", bytes);
    ASSERT_THAT(Open(absl::StrCat("input { shape: [1, 4] file: 'ids' ", tokens, " }")), Succeeds());
    std::filesystem::resize_file(path, 200);
    EXPECT_THAT(ReadStep(9000, {1, 4}).message(), HasSubstr("ids: changed during the run"));
  }
}

TEST_F(SilentFaultTest, ReadsMoreFilesThanItHasDescriptors) {
  rlimit limit{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &limit), 0);
  const absl::Cleanup restore = [limit] { setrlimit(RLIMIT_NOFILE, &limit); };
  limit.rlim_cur = 64;
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
  for (int file = 100; file < 300; ++file) {
    Put(absl::StrCat("part", file), Npy("<i4", "(1,)", BytesOf(Count<int32_t>(1, file))));
  }
  ASSERT_THAT(Open("input { shape: 200 file: 'part*' }"), Succeeds());
  EXPECT_EQ(Read(0, 0), Count<int32_t>(200, 100));
  std::filesystem::rename(folder() / "part298", folder() / "part299");
  EXPECT_THAT(ReadStep(0, {200}).message(), HasSubstr("part298: changed during the run"));
}

TEST(Fingerprint, SeesAnyByteOfASmallFileAndTheEndsOfALargeOne) {
  std::string bytes(300000, 'a');
  const auto of = [&](int64_t budget) {
    return InputFile::Viewing(bytes).Fingerprint(0, std::ssize(bytes), budget).value();
  };
  for (const auto& [position, budget] : {std::pair(123456, 300000), {0, 1000}, {299999, 1000}}) {
    const uint64_t before = of(budget);
    ++bytes[position];
    EXPECT_NE(of(budget), before) << position;
  }
}

TEST_F(SilentFaultTest, AWriterRemovesWhatAKilledOneLeftButNotALiveOnesFile) {
  Put(".out.4194305-0.tmp", "abandoned");
  Put(".out.mine.tmp", "the user's");
  const auto first = AtomicFile::Create(folder() / "out");
  const auto second = AtomicFile::Create(folder() / "out");
  EXPECT_THAT((*first)->Commit(), Succeeds());
  EXPECT_THAT((*second)->Commit(), Succeeds());
  EXPECT_THAT(List(), testing::UnorderedElementsAre("out", ".out.mine.tmp"));
}

TEST(Printable, SpellsOutWhatWouldSteerATerminal) {
  EXPECT_EQ(Printable("é\x1B[2J\n\xFF\u009B"), R"(é\x1b[2J\x0a\xff\xc2\x9b)");
  EXPECT_EQ(PrintableLines("a\r\nb"), "a\\x0d\nb");
}

}  // namespace
}  // namespace troupe
