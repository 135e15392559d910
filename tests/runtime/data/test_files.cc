#include "tests/runtime/data/test_files.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <iterator>

#define ZLIB_CONST
#include <zlib.h>

namespace troupe {

FolderTest::FolderTest() {
  // The name is also a glob pattern, which nothing may treat as one.
  std::string name = testing::TempDir() + "/data [*] XXXXXX";
  EXPECT_NE(mkdtemp(name.data()), nullptr);
  folder_ = name;
}

FolderTest::~FolderTest() { std::filesystem::remove_all(folder_); }

std::filesystem::path FolderTest::Put(const std::string& name, std::string_view bytes) const {
  std::filesystem::create_directories((folder_ / name).parent_path());
  std::ofstream(folder_ / name, std::ios::binary) << bytes;
  return folder_ / name;
}

std::string FolderTest::Get(const std::string& name) const {
  std::ifstream file(folder_ / name, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

std::vector<std::string> FolderTest::List() const {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder_)) {
    names.push_back(entry.path().filename());
  }
  std::ranges::sort(names);
  return names;
}

std::string SwapBytes(std::string bytes, int element_size) {
  for (auto element = bytes.begin(); element != bytes.end(); element += element_size) {
    std::reverse(element, element + element_size);
  }
  return bytes;
}

std::string Gzip(std::string_view bytes) {
  z_stream stream{};
  EXPECT_EQ(deflateInit2(&stream, 1, Z_DEFLATED, 16 + MAX_WBITS, 8, Z_DEFAULT_STRATEGY), Z_OK);
  std::string packed(deflateBound(&stream, bytes.size()), '\0');
  stream.next_in = reinterpret_cast<const Bytef*>(bytes.data());
  stream.avail_in = bytes.size();
  stream.next_out = reinterpret_cast<Bytef*>(packed.data());
  stream.avail_out = packed.size();
  EXPECT_EQ(deflate(&stream, Z_FINISH), Z_STREAM_END);
  packed.resize(stream.total_out);
  deflateEnd(&stream);
  return packed;
}

std::string NpyWithHeader(std::string_view header, std::string_view data, char version) {
  const std::string length = BytesOf<uint64_t>({header.size()}).substr(0, version == 1 ? 2 : 4);
  return absl::StrCat("\x93NUMPY", std::string{version, 0}, length, header, data);
}

std::string Npy(std::string_view type, std::string_view shape, std::string_view data) {
  return NpyWithHeader(
      absl::StrCat("{'descr': '", type, "', 'fortran_order': False, 'shape': ", shape, ", }  \n"),
      data);
}

std::string Idx(char type, const std::vector<uint32_t>& shape, std::string_view data) {
  return absl::StrCat(std::string{0, 0, type, static_cast<char>(shape.size())},
                      SwapBytes(BytesOf(shape), 4), data);
}

std::string LlmcShard(int32_t magic, int32_t version, int32_t tokens, std::string_view data) {
  std::vector<int32_t> header = {magic, version, tokens};
  header.resize(256);
  return absl::StrCat(BytesOf(header), data);
}

}  // namespace troupe
