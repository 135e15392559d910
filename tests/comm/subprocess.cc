#include "tests/comm/subprocess.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <memory>

namespace troupe {
namespace {

using File = std::unique_ptr<std::FILE, decltype([](std::FILE* file) { std::fclose(file); })>;

std::vector<std::string> EnvironmentPrefix() {
  const char* given = std::getenv("TEST_TMPDIR");
  const std::string scratch = given != nullptr ? given : "/tmp";
  return {
      "env",
      "--unset=XML_OUTPUT_FILE",
      "--unset=GTEST_OUTPUT",
      "--unset=TEST_PREMATURE_EXIT_FILE",
      "--unset=GTEST_TOTAL_SHARDS",
      "--unset=GTEST_SHARD_INDEX",
      // MPI_Init fails without a home, which Bazel does not give a test.
      "HOME=" + scratch,
      "OMPI_ALLOW_RUN_AS_ROOT=1",
      "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
      // Shared memory alone starts sooner than a search for networks.
      "OMPI_MCA_pml=ob1",
      "OMPI_MCA_btl=^tcp",
      // Segments are named by process id, which repeats between sandboxes that share /dev/shm.
      "OMPI_MCA_btl_sm_backing_directory=" + scratch,
      // Open MPI would overwrite the code of AddressSanitizer's mmap, and die of SIGILL.
      "OMPI_MCA_memory=^patcher",
  };
}

std::string Contents(const File& file) {
  std::fseek(file.get(), 0, SEEK_END);
  std::string text(std::ftell(file.get()), '\0');
  std::rewind(file.get());
  text.resize(std::fread(text.data(), 1, text.size(), file.get()));
  return text;
}

}  // namespace

ProcessResult RunProcess(const std::vector<std::string>& command, std::chrono::seconds limit) {
  std::vector<std::string> words = EnvironmentPrefix();
  words.insert(words.end(), {"timeout", "--kill-after=10", std::to_string(limit.count())});
  words.insert(words.end(), command.begin(), command.end());
  std::vector<char*> arguments;
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);

  const File output(std::tmpfile());
  const File errors(std::tmpfile());
  if (!output || !errors) return {127, "", "cannot make a temporary file"};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&actions, fileno(output.get()), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, fileno(errors.get()), STDERR_FILENO);
  pid_t child = 0;
  const int error =
      posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return {127, "", "cannot start env"};

  int status = 0;
  while (waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) return {127, "", "cannot wait for the process"};
  }
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), Contents(output),
          Contents(errors)};
}

std::vector<std::string> UnderMpirun(int ranks, const std::vector<std::string>& command) {
  // The GPU kit runs on other hosts, and names theirs.
  const char* chosen = std::getenv("TROUPE_MPIRUN");
  std::vector<std::string> words = {
      "env",
      "ASAN_OPTIONS=detect_leaks=0",  // Open MPI does not free all that it allocates.
      chosen != nullptr ? chosen : TROUPE_MPIRUN,
      "--oversubscribe",
      // Tests that run side by side would otherwise all be bound to the first cores.
      "--bind-to",
      "none",
      "--mca",
      "mpi_yield_when_idle",
      "1",
      "-n",
      std::to_string(ranks),
  };
  words.insert(words.end(), command.begin(), command.end());
  return words;
}

}  // namespace troupe
