// Makes the files that the data tests read.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace troupe {

// Gives each test an empty folder.
class FolderTest : public testing::Test {
 public:
  FolderTest();
  ~FolderTest() override;

 protected:
  const std::filesystem::path& folder() const { return folder_; }
  std::filesystem::path Put(const std::string& name, std::string_view bytes) const;
  std::string Get(const std::string& name) const;
  std::vector<std::string> List() const;

 private:
  std::filesystem::path folder_;
};

template <typename Element>
std::string BytesOf(const std::vector<Element>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Element)};
}

// `count` numbers from `first`.
template <typename Element>
std::vector<Element> Count(int count, int first = 0) {
  std::vector<Element> values(count);
  for (Element& value : values) value = static_cast<Element>(first++);
  return values;
}

std::string SwapBytes(std::string bytes, int element_size);
std::string Gzip(std::string_view bytes);
std::string NpyWithHeader(std::string_view header, std::string_view data, char version = 1);
std::string Npy(std::string_view type, std::string_view shape, std::string_view data);
std::string Idx(char type, const std::vector<uint32_t>& shape, std::string_view data);
std::string LlmcShard(int32_t magic, int32_t version, int32_t tokens, std::string_view data);

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename Value>
absl::Status StatusOf(const absl::StatusOr<Value>& result) {
  return result.status();
}

MATCHER(Succeeds, "") {
  *result_listener << StatusOf(arg).message();
  return arg.ok();
}

MATCHER_P(IsRefused, reason, "") {
  const absl::Status status = StatusOf(arg);
  *result_listener << status.message();
  return absl::IsInvalidArgument(status) &&
         testing::Value(status.message(), testing::HasSubstr(reason));
}

}  // namespace troupe
