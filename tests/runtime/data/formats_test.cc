#include <sys/stat.h>

#include <string>
#include <utility>
#include <vector>

#include "tests/runtime/data/dataset_fixture.h"

namespace troupe {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using Cases = std::vector<std::pair<std::string, std::string>>;

class FormatsTest : public DatasetTest {
 protected:
  absl::Status OpenRows(const std::string& bytes) {
    Put("data", bytes);
    return Open("input { name: 'x' shape: [2, 6] file: 'data' }");
  }

  absl::Status OpenTokens(const std::string& format, const std::string& bytes,
                          const std::string& name = "data") {
    Put(name, bytes);
    return Open(absl::StrCat("input { name: 'x' shape: [1, 3] file: '", name,
                             "' tokens { format: ", format, " next: true } }"));
  }
};

template <typename Element>
std::string Twelve() {
  return BytesOf(Count<Element>(12));
}

TEST_F(FormatsTest, ReadsRowsHoweverTheyWereSaved) {
  const std::string plain = Npy("<i4", "(2, 6)", Twelve<int32_t>());
  const std::string bytes = Twelve<uint8_t>();
  const std::string header = "{'descr': '|u1', 'fortran_order': False, 'shape': (2, 6)}";
  const Cases cases = {
      {"i1", Npy("|i1", "(2, 6)", bytes)},
      {"i2", Npy("<i2", "(2, 6)", Twelve<int16_t>())},
      {"i4", plain},
      {"i8", Npy("<i8", "(2, 6)", Twelve<int64_t>())},
      {"u2", Npy("=u2", "(2, 6)", Twelve<uint16_t>())},
      {"u4", Npy("<u4", "(2, 6)", Twelve<uint32_t>())},
      {"u8", Npy("<u8", "(2, 6)", Twelve<uint64_t>())},
      {"f4", Npy("<f4", "(2, 3, 2)", Twelve<float>())},
      {"big-endian f8", Npy(">f8", "(2, 6)", SwapBytes(Twelve<double>(), 8))},
      {"big-endian i4", Npy(">i4", "(2, 6)", SwapBytes(Twelve<int32_t>(), 4))},
      {"version 2", NpyWithHeader(header, bytes, 2)},
      {"version 3", NpyWithHeader(header, bytes, 3)},
      {"other writers",
       NpyWithHeader(R"({"shape":(2L,6L,),"fortran_order":False,"descr":"u1"})", bytes)},
      {"Fortran", NpyWithHeader("{'descr': '|u1', 'fortran_order': True, 'shape': (2, 2, 3)}",
                                BytesOf<uint8_t>({0, 6, 3, 9, 1, 7, 4, 10, 2, 8, 5, 11}))},
      {"IDX u8", Idx(0x08, {2, 2, 3}, bytes)},
      {"IDX i8", Idx(0x09, {2, 6}, bytes)},
      {"IDX i16", Idx(0x0B, {2, 6}, SwapBytes(Twelve<int16_t>(), 2))},
      {"IDX i32", Idx(0x0C, {2, 6}, SwapBytes(Twelve<int32_t>(), 4))},
      {"IDX f32", Idx(0x0D, {2, 6}, SwapBytes(Twelve<float>(), 4))},
      {"IDX f64", Idx(0x0E, {2, 6}, SwapBytes(Twelve<double>(), 8))},
      {"gzip", Gzip(Idx(0x08, {2, 6}, bytes))},
      {"gzip members", Gzip(plain.substr(0, 30)) + Gzip("") + Gzip(plain.substr(30))},
      {"padded gzip", Gzip(plain) + std::string(9, '\0')},
  };
  for (const auto& [name, file] : cases) {
    SCOPED_TRACE(name);
    ASSERT_THAT(OpenRows(file), Succeeds());
    EXPECT_EQ(Read(0, 0), Count<int32_t>(12));
    EXPECT_THAT(Read(0, 0, {.start = {0, 1}, .shape = {2, 3}}), ElementsAre(1, 2, 3, 7, 8, 9));
  }
}

TEST_F(FormatsTest, DecompressesMegabytes) {
  ASSERT_THAT(OpenRows(Gzip(Npy("<i4", "(100000, 6)", BytesOf(Count<int32_t>(600000))))),
              Succeeds());
  EXPECT_EQ(Read(0, 0), Count<int32_t>(12));
  EXPECT_EQ(Read(0, 49999), Count<int32_t>(12, 599988));
}

TEST_F(FormatsTest, SaysWhatIsWrongWithAFileOfRows) {
  const std::string bytes = Twelve<uint8_t>();
  const std::string plain = Npy("|u1", "(2, 6)", bytes);
  std::string bad_checksum = Gzip(plain);
  ++bad_checksum[bad_checksum.size() - 5];
  const Cases cases = {
      {"is empty", ""},
      {"is empty once", Gzip("")},
      {"needs 12 bytes of data, but there are 11", plain.substr(0, plain.size() - 1)},
      {"has 4 stray bytes", plain + "junk"},
      {"4 stray bytes after its gzip", Gzip(plain) + "junk"},
      {"damaged gzip", bad_checksum},
      {"[3, 4], so rows of 4 values, but the input's shape [2, 6]", Npy("|u1", "(3, 4)", bytes)},
      {"too few rows", Npy("<i2", "(1, 6)", bytes)},
      {"no rows", Npy("|u1", "()", "a")},
      {"impossible shape", Npy("|u1", "(4294967296, 4294967296)", "")},
      {"impossible shape", Npy("|u1", "(0, 4294967296, 4294967296)", "")},
      {"impossible shape", Npy("|u1", "(-2, -6)", bytes)},
      {"impossible shape", Idx(0x08, {UINT32_MAX, UINT32_MAX, UINT32_MAX}, bytes)},
      {"damaged .npy header", Npy("|u1", "(99999999999999999999, 6)", bytes)},
      {"damaged .npy header", NpyWithHeader("{'descr': '|u1'}", bytes)},
      {"version 4", NpyWithHeader("{}", bytes, 4)},
      {"Python objects", Npy("|O", "(2,)", bytes)},
      {"NumPy type '<c8'", Npy("<c8", "(2,)", bytes)},
      {"named fields", NpyWithHeader("{'descr': [('a', '<i4')]}", bytes)},
      {"unzip an .npz", "PK\x03\x04 archive"},
      {"pickle", "\x80\x04 pickle"},
      {"set the input's `tokens`", "1,2,3\n"},
  };
  for (const auto& [reason, file] : cases) {
    EXPECT_THAT(OpenRows(file),
                AllOf(IsRefused("input 'x': "), IsRefused("/data: "), IsRefused(reason)));
  }
}

TEST_F(FormatsTest, RefusesEveryTruncation) {
  const std::string npy = Npy("|u1", "(2, 6)", Twelve<uint8_t>());
  for (const std::string& file : {npy, Gzip(npy), Idx(0x08, {2, 6}, Twelve<uint8_t>())}) {
    for (size_t size = 0; size < file.size(); ++size) {
      EXPECT_THAT(OpenRows(file.substr(0, size)), IsRefused(size < 6 ? "/data: " : "truncated"));
    }
  }
}

TEST_F(FormatsTest, RefusesWhatIsNotAFile) {
  ASSERT_EQ(mkfifo((folder() / "pipe").c_str(), 0600), 0);
  EXPECT_THAT(Open("input { shape: 1 file: 'pipe' }"), IsRefused("is a pipe"));
  EXPECT_THAT(Open("input { shape: 1 file: 'gone' }"), IsRefused("gone: does not exist"));
  EXPECT_THAT(Open("input { shape: 1 file: '.' }"), IsRefused("is a directory"));
  EXPECT_THAT(Open("input { shape: 1 file: '*.npy' }"), IsRefused("*.npy: matches no file"));
  EXPECT_THAT(Open("input { shape: 1 }"), IsRefused("names no file"));
}

TEST_F(FormatsTest, ReadsTokenFiles) {
  const std::string ids = BytesOf<uint16_t>({1, 2, 65535, 4});
  for (const auto& [format, file] : Cases{{"UINT16", ids},
                                          {"LLMC", LlmcShard(20240520, 1, 4, ids)},
                                          {"LLMC", Gzip(LlmcShard(20240520, 1, 4, ids))}}) {
    ASSERT_THAT(OpenTokens(format, file), Succeeds());
    EXPECT_THAT(Read(0, 0), ElementsAre(2, 65535, 4));
    EXPECT_EQ(dataset().vocabulary(0), std::nullopt);
  }
  ASSERT_THAT(OpenTokens("LLMC", LlmcShard(20240801, 7, 4, BytesOf<uint32_t>({1, 2, 128000, 4}))),
              Succeeds());
  EXPECT_THAT(Read(0, 0), ElementsAre(2, 128000, 4));
}

TEST_F(FormatsTest, DecompressesHeaderlessTokensOnlyByName) {
  ASSERT_THAT(OpenTokens("BYTES", Gzip("abcd")), Succeeds());
  EXPECT_THAT(Read(0, 0), ElementsAre(0x8B, 8, 0));
  ASSERT_THAT(OpenTokens("BYTES", Gzip("abcd"), "data.gz"), Succeeds());
  EXPECT_THAT(Read(0, 0), ElementsAre('b', 'c', 'd'));
}

TEST_F(FormatsTest, SaysWhatIsWrongWithATokenFile) {
  const std::string ids = Twelve<uint16_t>();
  EXPECT_THAT(OpenTokens("UINT16", ids + "a"), IsRefused("odd number of bytes"));
  EXPECT_THAT(OpenTokens("UINT16", LlmcShard(20240520, 1, 12, ids)), IsRefused("format LLMC"));
  EXPECT_THAT(OpenTokens("UINT16", Npy("<u2", "(12,)", ids)), IsRefused("is a .npy file"));
  EXPECT_THAT(OpenTokens("LLMC", ids), IsRefused("format UINT16"));
  EXPECT_THAT(OpenTokens("LLMC", BytesOf<int32_t>({20240520})), IsRefused("truncated"));
  EXPECT_THAT(OpenTokens("LLMC", LlmcShard(20240520, 1, -1, ids)), IsRefused("truncated"));
  EXPECT_THAT(OpenTokens("LLMC", LlmcShard(20240520, 2, 12, ids)), IsRefused("version 2"));
  EXPECT_THAT(OpenTokens("BYTES", "abc"), IsRefused("gets 3 of 3, and needs at least 4"));
  EXPECT_THAT(Open("input { shape: 4 file: 'data' tokens {} }"), IsRefused("[batch, time]"));
}

TEST_F(FormatsTest, NumbersCharactersInCodePointOrder) {
  std::string text = "\uFEFF";
  for (int repeat = 0; repeat < 300; ++repeat) text += "a😀é\n€";
  ASSERT_THAT(OpenTokens("CHARACTERS", text), Succeeds());
  EXPECT_EQ(dataset().vocabulary(0), 5);
  EXPECT_THAT(dataset().numbering().characters, ElementsAre("\n", "a", "é", "€", "😀"));
  ASSERT_EQ(dataset().batches(), 499);
  const Values ids = {1, 4, 2, 0, 3};
  for (int step = 0; step < 499; ++step) {
    const int first = (3 * step) + 1;
    ASSERT_THAT(Read(0, step),
                ElementsAre(ids[first % 5], ids[(first + 1) % 5], ids[(first + 2) % 5]));
  }
}

TEST_F(FormatsTest, SpellsTheCharactersAtTheEndsOfEachLength) {
  const std::string text = "\x7F\u0080\u07FF\u0800\uFFFF\U00010000\U0010FFFF";
  ASSERT_THAT(OpenTokens("CHARACTERS", text), Succeeds());
  EXPECT_THAT(dataset().numbering().characters, ElementsAre("\x7F", "\u0080", "\u07FF", "\u0800",
                                                            "\uFFFF", "\U00010000", "\U0010FFFF"));
  ASSERT_THAT(OpenTokens("BYTES", text), Succeeds());
  EXPECT_TRUE(dataset().numbering().characters.empty());
}

TEST_F(FormatsTest, ReadsLongWindowsOfText) {
  Put("text", std::string(599, 'a') + "éé");
  ASSERT_THAT(Open("input { shape: [1, 600] file: 'text' tokens {} }"), Succeeds());
  Values expected(600, 0);
  expected.back() = 1;
  EXPECT_EQ(Read(0, 0), expected);
}

TEST_F(FormatsTest, LocatesInvalidUtf8) {
  // Latin-1, a lone continuation, a cut sequence, an overlong one, a surrogate, beyond U+10FFFF.
  for (const std::string bad :
       {"\xE9t ", "\x80", "\xE2\x82", "\xC0\xAF", "\xED\xA0\x80", "\xF4\x90\x80\x80"}) {
    EXPECT_THAT(OpenTokens("CHARACTERS", "\uFEFFwxyz" + bad),
                AllOf(IsRefused("byte offset 7"), IsRefused("BYTES")));
  }
}

}  // namespace
}  // namespace troupe
