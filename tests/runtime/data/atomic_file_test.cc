#include "runtime/data/atomic_file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>

#include "tests/runtime/data/test_files.h"

namespace troupe {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using AtomicFileTest = FolderTest;

absl::Status WriteWhole(const fs::path& path, std::string_view bytes) {
  TROUPE_ASSIGN_OR_RETURN(const auto file, AtomicFile::Create(path));
  TROUPE_RETURN_IF_ERROR(file->Append(bytes));
  return file->Commit();
}

TEST_F(AtomicFileTest, ReplacesTheEarlierFileOnlyAtCommit) {
  constexpr fs::perms kPrivate = fs::perms::owner_read | fs::perms::owner_write;
  const fs::path path = Put("out", "earlier");
  fs::permissions(path, kPrivate);
  const auto file = AtomicFile::Create(path);
  ASSERT_THAT(file, Succeeds());
  EXPECT_THAT((*file)->Reserve(100), Succeeds());
  EXPECT_THAT((*file)->WriteAt(2, "cd"), Succeeds());
  EXPECT_THAT((*file)->WriteAt(0, "ab"), Succeeds());
  EXPECT_THAT((*file)->Append("e"), Succeeds());
  EXPECT_EQ(Get("out"), "earlier");
  EXPECT_THAT((*file)->Commit(), Succeeds());
  EXPECT_EQ(Get("out"), "abcde");
  EXPECT_EQ(fs::status(path).permissions(), kPrivate);
  EXPECT_THAT(List(), ElementsAre("out"));
}

TEST_F(AtomicFileTest, RunningOutOfSpaceLeavesTheEarlierFile) {
  const fs::path path = Put("out", "earlier");
  auto file = AtomicFile::Create(path);
  ASSERT_THAT(file, Succeeds());
  // A limit on the size of files stands in for a full disk.
  rlimit usual{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &usual), 0);
  const rlimit tight = {.rlim_cur = 4, .rlim_max = usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &tight), 0);
  const absl::Status status = (*file)->Append("too long");
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &usual), 0);
  EXPECT_EQ(std::signal(SIGXFSZ, handler), SIG_IGN);

  EXPECT_TRUE(absl::IsResourceExhausted(status));
  EXPECT_THAT(status.message(), testing::HasSubstr("/out: cannot be written"));
  EXPECT_EQ((*file)->Commit(), status);
  file->reset();
  EXPECT_EQ(Get("out"), "earlier");
  EXPECT_THAT(List(), ElementsAre("out"));
}

TEST_F(AtomicFileTest, WritesThroughALink) {
  fs::create_symlink("target", folder() / "link");
  for (const char* bytes : {"while the link dangles", "once its target exists"}) {
    EXPECT_THAT(WriteWhole(folder() / "link", bytes), Succeeds());
    EXPECT_TRUE(fs::is_symlink(folder() / "link"));
    EXPECT_EQ(Get("target"), bytes);
  }
}

TEST_F(AtomicFileTest, WritesIntoAPipe) {
  const fs::path path = folder() / "pipe";
  ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);
  const int reader = open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  EXPECT_THAT(WriteWhole(path, "abc"), Succeeds());
  std::string received(3, '\0');
  EXPECT_EQ(read(reader, received.data(), received.size()), 3);
  EXPECT_EQ(received, "abc");
  EXPECT_TRUE(fs::is_fifo(path));
  EXPECT_THAT(AtomicFile::Create(path).value()->Reserve(1), IsRefused("a file is needed"));
  close(reader);
}

TEST_F(AtomicFileTest, RefusesPathsThatCannotBeWritten) {
  fs::create_symlink("loop", folder() / "loop");
  EXPECT_THAT(AtomicFile::Create(folder() / "loop"), IsRefused("symbolic links"));
  EXPECT_THAT(AtomicFile::Create(folder() / "gone/out"), IsRefused("gone/out: cannot be written"));
  EXPECT_THAT(AtomicFile::Create(folder() / std::string(300, 'a')), IsRefused("too long"));
  EXPECT_THAT(AtomicFile::Create(folder()), IsRefused("Is a directory"));
  EXPECT_THAT(AtomicFile::Create(""), IsRefused("cannot be written"));
}

}  // namespace
}  // namespace troupe
