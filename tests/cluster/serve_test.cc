// A pool and its clients, and the queue and the protocol by themselves.

#include <gmock/gmock.h>

#include <numeric>
#include <optional>
#include <sstream>

#include "absl/strings/match.h"
#include "launcher/serve/protocol.h"
#include "tests/cluster/background.h"
#include "tests/comm/wire.h"

namespace troupe {
namespace {

namespace filesystem = std::filesystem;
using Record = proto::JobRecord;
using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;

class ServeTest : public ClusterTest {
 protected:
  Words Serve() const { return {"launcher/troupe", "serve", "--pool=" + folder_ / "pool/"}; }

  void StartPool(int ranks, const Words& flags = {}) {
    pool_.emplace(ranks, Serve() + flags);
    ASSERT_TRUE(Eventually([&] { return absl::StrContains(pool_->OutputSoFar(), "listens at"); }));
  }

  ProcessResult Client(const Words& words) const {
    return RunProcess(Words{"launcher/troupe"} + words + Words{"--pool=" + folder_ / "pool"});
  }
  ProcessResult Submit(const Words& flags) const {
    return Client(Words{"submit"} + JobWords() + flags);
  }
  std::string FileOf(int id, const char* name) const {
    return folder_ / absl::StrCat("pool/jobs/", id, "/", name);
  }

  static void Expect(const ProcessResult& result, int status, const std::string& words) {
    EXPECT_EQ(result.exit_status, status) << result.errors;
    EXPECT_THAT(result.output + result.errors, ContainsRegex(words));
  }

  std::optional<Background> pool_;
};

TEST_F(ServeTest, JobsQueueAndNoneSpoilsThePoolForTheNext) {
  StartPool(2);
  Expect(RunProcess(Serve()), 2, "another pool is using");
  EXPECT_EQ(Submit({"--detach", "--steps=100000000"}).output, "1\n");
  EXPECT_EQ(Submit({"--detach"}).output, "2\n");
  ASSERT_TRUE(Eventually([&] { return HasSteps(FileOf(1, kMetricsFile)); }));
  Expect(Client({"jobs"}), 0, "1  running [^\n]* job.txtpb [^\n]*\n +2  queued ");
  Expect(Client({"cancel", "2"}), 0, "job 2 is cancelled");
  Expect(Client({"cancel", "1"}), 0, "job 1 stops");
  Expect(Client({"jobs", "1", "--follow"}), 1, "loss.*job 1 cancelled: stopped after step");
  Expect(Client({"cancel", "1"}), 2, "job 1 has already ended");
  Expect(Client({"cancel", "99"}), 2, "there is no job 99");

  Expect(Submit({"--layout=data=3"}), 2, "job 3 refused: .*must multiply");
  Expect(Submit({"--save=" + folder_ / "missing/end"}), 2, "job 4 refused: .*missing/end");
  TestJob diverging = job_;
  std::ranges::fill(diverging.weights.begin()->second.values, NAN);
  const ScratchFolder elsewhere;
  diverging.WriteTo(elsewhere.path());
  Expect(Submit({"--load=" + elsewhere / "start.safetensors", "--steps=50"}), 1, "job 5 failed: ");

  // No flag of an earlier job lingers, and a relative path is the client's.
  Expect(RunProcess(Words{"env", "-C", folder_.path(), filesystem::absolute("launcher/troupe"),
                          "submit", "job.txtpb", "--pool=pool", "--load=start.safetensors",
                          "--save=end", "--metrics=metrics"}),
         0, "on 2 ranks.*step 4/4");
  EXPECT_EQ(DifferenceFromOneRank(), "");

  // A signal closes the pool, and puts its job back.
  Submit({"--detach", "--steps=100000000"});
  ASSERT_TRUE(Eventually([&] { return HasSteps(FileOf(7, kMetricsFile)); }));
  pool_->Signal(1, SIGUSR1);
  EXPECT_EQ(pool_->Result().exit_status, 0) << pool_->Result().errors;
  EXPECT_THAT(pool_->OutputSoFar(), HasSubstr("job 7 queued: stopped after step"));
  Expect(Client({"jobs"}), 1, "is 'troupe serve' running");
}

TEST_F(ServeTest, AJobResumesAfterADeadRankHasEndedThePool) {
  constexpr int kSteps = 1000;
  const Words steps = {absl::StrCat("--steps=", kSteps)};
  StartPool(2, {"--checkpoint_every=10"});
  Submit(steps + Words{"--detach", "--save=" + folder_ / "resumed"});
  ASSERT_TRUE(
      Eventually([&] { return std::ranges::count(ReadText(FileOf(1, kMetricsFile)), '\n') > 40; }));
  // The job cannot get further, but the pool still answers.
  pool_->Signal(1, SIGSTOP);
  Submit(steps + Words{"--detach", "--save=" + folder_ / "unbroken"});
  Expect(Client({"jobs", "1"}), 0, "1  running");
  pool_->Signal(1, SIGKILL);
  EXPECT_NE(pool_->Result().exit_status, 0);
  EXPECT_THAT(pool_->Result().errors, HasSubstr("lost rank 1"));

  StartPool(2);
  Expect(Client({"jobs", "1", "--follow", "--metrics=" + folder_ / "metrics"}), 0,
         "retry 1 of 3.*resum[^\n]* step [1-9]");
  Expect(Client({"jobs", "2", "--follow"}), 0, "step 1000/1000");
  EXPECT_EQ(Difference({.weights = ReadTensors(folder_ / "resumed")},
                       {.weights = ReadTensors(folder_ / "unbroken")}, 0),
            "");
  std::vector<double> every_step(kSteps);
  std::iota(every_step.begin(), every_step.end(), 1);
  EXPECT_EQ(Column(ReadText(folder_ / "metrics"), "step"), every_step);

  pool_->Signal(0, SIGKILL);
  EXPECT_THAT(pool_->Result().errors, HasSubstr("lost rank 0")) << "an idle pool is watched too";
}

TEST_F(ServeTest, TcpNeedsATokenAndStaysOnLoopback) {
  const auto token_file = [&](const char* name, const char* token, int mode) {
    std::ofstream(folder_ / name) << token << "\n";
    filesystem::permissions(folder_ / name, static_cast<filesystem::perms>(mode));
    return "--token_file=" + folder_ / name;
  };
  const std::string right = token_file("right", "0123456789abcdef", 0600);
  const Words tcp = Serve() + Words{"--listen=0"};
  Expect(RunProcess(tcp), 2, "--listen needs --token_file");
  Expect(RunProcess(tcp + Words{token_file("open", "0123456789abcdef", 0644)}), 2, "chmod 600");
  Expect(RunProcess(tcp + Words{token_file("short", "0123", 0600)}), 2, "16 to 512 characters");

  StartPool(1, {"--listen=0", right, "--ranks=2"});
  const std::string output = pool_->OutputSoFar();
  const size_t place = output.find(" and 127.0.0.1:");
  ASSERT_NE(place, std::string::npos) << output;
  const Words submit = Words{"launcher/troupe", "submit"} + JobWords() +
                       Words{"--connect", output.substr(place + 5, output.find('\n') - place - 5)};
  Expect(RunProcess(submit), 2, "--connect needs --token_file");
  Expect(RunProcess(submit + Words{token_file("wrong", "0123456789abcdeF", 0600)}), 1,
         "token is wrong");
  Expect(RunProcess(submit + Words{right}), 0, "on 2 ranks.*step 4/4.*job 1 is queued");
  EXPECT_EQ(filesystem::status(folder_ / "pool").permissions(), filesystem::perms::owner_all);

  // A client of another make cannot set the pool's own flags, or crash it with a bad job.
  PoolClient client = PoolClient::Connect({.path = folder_ / "pool/socket"}, "").value();
  proto::Request request;
  request.mutable_submit()->set_job("op { \x01\xFF");
  EXPECT_TRUE(client.Ask(request).ok());
  request.mutable_submit()->add_flag("--pool=elsewhere");
  EXPECT_TRUE(client.Ask(request).ok());
  Expect(Client({"jobs", "2", "--follow"}), 2, "job 2 refused");
  Expect(Client({"jobs", "3", "--follow"}), 2, "has no flag --pool");
}

TEST_F(ServeTest, GoesOnAfterADataFileShrinks) {
  StartPool(2);
  EXPECT_EQ(Submit({"--detach", "--steps=100000000"}).output, "1\n");
  ASSERT_TRUE(Eventually([&] { return HasSteps(FileOf(1, kMetricsFile)); }));
  filesystem::resize_file(folder_ / "ids.npy", 0);
  Expect(Client({"jobs", "1", "--follow"}), 1, "ids.npy: changed during the run");
  job_.WriteTo(folder_.path());
  Expect(Submit({}), 0, "step 4/4");
}

TEST_F(ServeTest, CommandsGetInHoweverManyFollow) {
  StartPool(1);
  EXPECT_EQ(Submit({"--detach", "--steps=100000000"}).output, "1\n");
  proto::Request request;
  request.mutable_follow()->set_id(1);
  // One switchboard holds the lines of all followers but the first, which is the first to be
  // dropped.
  const Address socket = {.path = folder_ / "pool/socket"};
  PoolClient first = PoolClient::Connect(socket, "").value();
  const auto others = Switchboard::Create({}).value();
  for (size_t follower = 0; follower < kPoolLimits.lines + 10; ++follower) {
    ASSERT_TRUE(others->Dial({&socket, 1}, "").ok()) << follower;
  }
  Expect(Client({"cancel", "1"}), 0, "job 1 (stops|is cancelled)");
  EXPECT_TRUE(first.Ask(request).ok());
}

class JobQueueTest : public testing::Test {
 protected:
  // As after the death of the pool.
  void Reopen() {
    queue_.reset();
    queue_ = JobQueue::Open(folder_ / "pool", /*retries=*/2, news_).value();
  }
  Record::State State(int64_t id) const { return queue_->Find(id).value().state(); }

  const ScratchFolder folder_;
  std::ostringstream news_;
  std::unique_ptr<JobQueue> queue_;
};

TEST_F(JobQueueTest, RetriesAreBoundedAndACleanStopCostsNone) {
  Reopen();
  for (int id = 1; id <= 3; ++id) EXPECT_EQ(queue_->Add({}).value().id(), id);
  for (int death = 0; death < 3; ++death) {
    EXPECT_EQ(queue_->StartNext().id(), 1);
    queue_->Finish(1, absl::CancelledError("stopped"));
    EXPECT_EQ(queue_->StartNext().id(), 1);
    Reopen();
  }
  EXPECT_EQ(State(1), Record::FAILED);
  EXPECT_THAT(news_.str(), HasSubstr("job 1 failed: the pool died under it 3 times"));

  EXPECT_EQ(queue_->StartNext().id(), 2);
  EXPECT_TRUE(queue_->Cancel(2).ok());
  EXPECT_TRUE(queue_->running().stop);
  Reopen();
  EXPECT_EQ(State(2), Record::CANCELLED);
  EXPECT_EQ(queue_->StartNext().id(), 3);
}

TEST_F(JobQueueTest, ADamagedJobDoesNotHoldUpTheOthers) {
  Reopen();
  for (int id = 1; id <= 4; ++id) EXPECT_TRUE(queue_->Add({}).ok());
  std::ofstream(queue_->FolderOf(1) / "submission.binpb") << "\xFF\xFF";
  std::ofstream(queue_->FolderOf(4) / "record.binpb") << "\xFF\xFF";
  Reopen();
  EXPECT_EQ(queue_->StartNext().id(), 2);
  EXPECT_THAT(news_.str(), AllOf(ContainsRegex("skipping [^\n]*jobs/4"),
                                 ContainsRegex("job 1 failed: [^\n]*submission.binpb is damaged")));
  EXPECT_EQ(queue_->Add({}).value().id(), 5);
}

TEST_F(JobQueueTest, NumbersOnlyRise) {
  Reopen();
  for (int id = 1; id <= 3; ++id) EXPECT_TRUE(queue_->Add({}).ok());
  filesystem::remove_all(folder_ / "pool/jobs");
  Reopen();
  EXPECT_EQ(queue_->Add({}).value().id(), 4);
}

TEST_F(JobQueueTest, WaitsWhileTheDiskIsFull) {
  Reopen();
  for (int id = 1; id <= 2; ++id) EXPECT_TRUE(queue_->Add({}).ok());
  const filesystem::path record = queue_->FolderOf(1) / "record.binpb";
  filesystem::remove(record);
  filesystem::create_symlink("/dev/full", record);
  EXPECT_EQ(queue_->StartNext().id(), 0);
  EXPECT_THAT(queue_->Find(1)->detail(), HasSubstr("waiting for room on the disk"));
  filesystem::remove(record);
  ASSERT_TRUE(Eventually([&] { return queue_->StartNext().id() == 1; }));

  // The same when it is the job's checkpoint that does not fit.
  queue_->Finish(1, absl::UnavailableError(record.native() + ": No space left on device"));
  EXPECT_EQ(State(1), Record::QUEUED);
  EXPECT_EQ(State(2), Record::QUEUED);
}

TEST_F(JobQueueTest, RefusesAFolderThatOthersCanWrite) {
  filesystem::permissions(folder_.path(), filesystem::perms::all);
  EXPECT_THAT(JobQueue::Open(folder_.path(), 0, news_).status().message(),
              HasSubstr("no one else can write"));
}

TEST_F(JobQueueTest, MutatedRequestsDoNoHarm) {
  Reopen();
  std::vector<proto::Request> requests(4);
  requests[0].set_list(true);
  requests[1].set_cancel(2);
  requests[2].mutable_follow()->set_id(1);
  requests[2].mutable_follow()->set_log_offset(3);
  requests[2].mutable_follow()->set_metrics_offset(INT64_MAX);
  requests[3].mutable_submit()->set_name("gpt");
  requests[3].mutable_submit()->add_flag("--steps=3");
  ASSERT_TRUE(queue_->Add({}).ok());
  std::ofstream(queue_->FolderOf(queue_->StartNext().id()) / kLogFile) << "step 1\nstep 2\n";
  std::ofstream(queue_->FolderOf(1) / kMetricsFile) << "{}\n";
  queue_->running().stepping = true;

  std::mt19937 random(7);
  // Submissions are rare, because each one waits for the disk.
  const auto draw = [&] {
    return requests[random() % 100 == 0 ? 3 : random() % 3].SerializeAsString();
  };
  std::map<std::string, int> outcomes;
  for (int round = 0; round < 20000; ++round) {
    const std::optional<proto::Reply> reply = Answer(*queue_, Mutated(draw(), random));
    ++outcomes[!reply ? "dropped" : reply->refused() ? "refused" : "answered"];
    ASSERT_TRUE(!reply || reply->error().empty() || reply->refused()) << reply->error();
  }
  for (const char* kind : {"dropped", "refused", "answered"})
    EXPECT_GT(outcomes[kind], 100) << kind;

  // The same through a socket, with the greeting and the lengths open to damage too.
  const std::string greeting = Greeting("0123456789abcdef");
  std::unique_ptr<Switchboard> board = Switchboard::Create(kPoolLimits).value();
  const Address address = board->Listen({std::string(kLoopback)}, "0123456789abcdef").value();
  const std::atomic<bool> closing = false;
  std::optional<PoolServer> server(std::in_place, std::move(board), *queue_, closing);
  for (int round = 0; round < 1000; ++round) {
    const size_t jobs = queue_->List().size();
    const std::string bytes =
        round % 2 == 0 ? Mutated(greeting, random) + Framed(requests[3].SerializeAsString())
                       : greeting + Mutated(Framed(draw()) + Framed(draw()), random);
    const RawConnection caller(address.port, bytes);
    caller.StopSending();
    ASSERT_TRUE(caller.IsDropped()) << round;
    // One more answer shows that the server has dealt with all that it read.
    ASSERT_TRUE(PoolClient::Connect(address, "0123456789abcdef").value().Ask(requests[0]).ok());
    ASSERT_TRUE(bytes.starts_with(greeting) || queue_->List().size() == jobs) << round;
  }
  server.reset();
  const size_t jobs = queue_->List().size();
  Reopen();
  EXPECT_EQ(queue_->List().size(), jobs);
}

}  // namespace
}  // namespace troupe
