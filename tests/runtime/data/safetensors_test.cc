#include "runtime/data/safetensors.h"

#include "tests/runtime/data/test_files.h"

namespace troupe {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using SafetensorsTest = FolderTest;

std::string File(std::string_view header, std::string_view data) {
  return absl::StrCat(BytesOf<uint64_t>({header.size()}), header, data);
}

std::string Entry(std::string_view name, std::string_view dtype, std::string_view shape,
                  std::string_view offsets) {
  return absl::StrCat("\"", name, R"(":{"data_offsets":)", offsets, R"(,"dtype":")", dtype,
                      R"(","shape":)", shape, "}");
}

std::string OneTensor(std::string_view dtype, std::string_view shape, std::string_view offsets) {
  return File("{" + Entry("w", dtype, shape, offsets) + "}", "abcd");
}

TEST_F(SafetensorsTest, WritesShardsInAnyOrder) {
  const auto writer = SafetensorsWriter::Create(
      folder() / "out", {{.name = "flag", .dtype = DType::kBool, .shape = {}},
                         {.name = "none", .dtype = DType::kF32, .shape = {0, 3}},
                         {.name = "w", .dtype = DType::kI64, .shape = {2, 3}}});
  ASSERT_THAT(writer, Succeeds());
  const std::vector<int64_t> left = {0, 1, 3, 4};
  const std::vector<int64_t> right = {2, 5};
  const bool flag = true;
  EXPECT_THAT((*writer)->Write("flag", {}, &flag), Succeeds());
  EXPECT_THAT((*writer)->Write("w", {.start = {0, 2}, .shape = {2, 1}}, right.data()), Succeeds());
  EXPECT_TRUE(absl::IsFailedPrecondition((*writer)->Commit()));
  EXPECT_TRUE(absl::IsOutOfRange((*writer)->Write("w", Region::Whole({1, 4}), left.data())));
  EXPECT_TRUE(absl::IsNotFound((*writer)->Write("other", {}, &flag)));
  EXPECT_THAT((*writer)->Write("w", Region::Whole({2, 2}), left.data()), Succeeds());
  ASSERT_THAT((*writer)->Commit(), Succeeds());

  std::string header = absl::StrCat("{", Entry("flag", "BOOL", "[]", "[48,49]"), ",",
                                    Entry("none", "F32", "[0,3]", "[48,48]"), ",",
                                    Entry("w", "I64", "[2,3]", "[0,48]"), "}");
  header.resize(RoundUp(std::ssize(header), 8), ' ');
  EXPECT_EQ(Get("out"), File(header, BytesOf(Count<int64_t>(6)) + "\1"));
  EXPECT_THAT(SafetensorsReader::Open(folder() / "out"), Succeeds());
}

TEST_F(SafetensorsTest, AnAbandonedWriterLeavesTheEarlierFile) {
  EXPECT_THAT(SafetensorsWriter::Create(Put("out", "earlier"), {{.name = "w"}}), Succeeds());
  EXPECT_EQ(Get("out"), "earlier");
  EXPECT_THAT(List(), ElementsAre("out"));
}

TEST_F(SafetensorsTest, RefusesNamesThatTheFormatCannotHold) {
  const std::filesystem::path path = folder() / "out";
  EXPECT_THAT(SafetensorsWriter::Create(path, {{.name = "w"}, {.name = "w"}}), IsRefused("twice"));
  EXPECT_THAT(SafetensorsWriter::Create(path, {{.name = "__metadata__"}}), IsRefused("reserves"));
  EXPECT_THAT(SafetensorsWriter::Create(path, {{.name = "\xFF"}}), IsRefused("UTF-8"));
}

TEST_F(SafetensorsTest, ReadsAndConvertsRegions) {
  const std::string header =
      absl::StrCat(R"({"__metadata__":{"format":"pt"},)", Entry("w", "F64", "[2,3]", "[2,50]"), ",",
                   Entry("half", "F16", "[]", "[0,2]"), "}");
  const auto opened = SafetensorsReader::Open(
      Put("in", File(header, BytesOf<uint16_t>({0x3800}) + BytesOf(Count<double>(6)))));
  ASSERT_THAT(opened, Succeeds());
  const SafetensorsReader& reader = **opened;
  EXPECT_THAT(reader.names(), ElementsAre("half", "w"));
  EXPECT_THAT(reader.FindShape("w"), testing::Pointee(ElementsAre(2, 3)));
  EXPECT_EQ(reader.FindShape("other"), nullptr);
  std::vector<float> out(4);
  EXPECT_THAT(reader.Read("w", {.start = {0, 1}, .shape = {2, 2}}, DType::kF32, out.data()),
              Succeeds());
  EXPECT_THAT(out, ElementsAre(1, 2, 4, 5));
  EXPECT_THAT(reader.Read("half", {}, DType::kF32, out.data()), Succeeds());
  EXPECT_EQ(out.front(), 0.5);
  EXPECT_THAT(reader.Read("half", {}, DType::kI32, out.data()), IsRefused("value 0.5"));
  EXPECT_THAT(reader.Read("other", {}, DType::kF32, out.data()), IsRefused("no tensor 'other'"));
  EXPECT_TRUE(absl::IsOutOfRange(reader.Read("w", {}, DType::kF32, out.data())));
}

TEST_F(SafetensorsTest, SaysWhatIsWrongWithAFile) {
  const std::string first = "{" + Entry("a", "U8", "[3]", "[0,3]") + ",";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"not a safetensors file", "some text, long enough"},
      {"zip archive", "PK\x03\x04 archive"},
      {"not a JSON object", File("{", "")},
      {"not a JSON object", File(std::string(100000, '[') + std::string(100000, ']'), "")},
      {"lacks a valid", File(R"({"w":3})", "")},
      {"lacks a valid", OneTensor("U8", "[-4]", "[0,4]")},
      {"lacks a valid", OneTensor("U8", "[4.0]", "[0,4]")},
      {"lacks a valid", OneTensor("U8", "[4]", "[4,0]")},
      {"lacks a valid", OneTensor("U8", "[4]", "[0,18446744073709551615]")},
      {"impossible shape", OneTensor("F32", "[4611686018427387905]", "[0,4]")},
      {"needs 8 bytes", OneTensor("F32", "[2]", "[0,4]")},
      {"2 stray bytes", OneTensor("U8", "[2]", "[0,2]")},
      {"follows a gap", OneTensor("U8", "[2]", "[2,4]")},
      {"overlaps", File(first + Entry("b", "U8", "[2]", "[2,4]") + "}", "abcd")},
  };
  for (const auto& [reason, file] : cases) {
    EXPECT_THAT(SafetensorsReader::Open(Put("in", file)),
                AllOf(IsRefused("/in: "), IsRefused(reason)));
  }
}

TEST_F(SafetensorsTest, RefusesEveryTruncation) {
  const std::string file = OneTensor("F32", "[1]", "[0,4]");
  for (size_t size = 0; size < file.size(); ++size) {
    EXPECT_THAT(SafetensorsReader::Open(Put("in", file.substr(0, size))),
                IsRefused(size <= 8 ? "/in: " : "truncated"));
  }
}

TEST_F(SafetensorsTest, RefusesAnUnknownDtypeOnlyWhenItIsRead) {
  const auto reader = SafetensorsReader::Open(Put("in", OneTensor("C64", "[1]", "[0,4]")));
  ASSERT_THAT(reader, Succeeds());
  float value = 0;
  EXPECT_THAT((*reader)->Read("w", Region::Whole({1}), DType::kF32, &value),
              IsRefused("unsupported dtype 'C64'"));
}

}  // namespace
}  // namespace troupe
