// What the prefix cache saves, and what it gives up first.
#include <sys/resource.h>

#include <csignal>
#include <fstream>

#include "engine/cache/stops.h"
#include "engine/cache_support.h"
#include "engine/wrappers.h"

namespace lockstep::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;
using enum CacheTier;
namespace fs = std::filesystem;

TEST(Stops, LieBeforeAnchorsAndAtIntervalsThatEndWithTurns) {
  Request request = greedy(9000, 1);
  EXPECT_THAT(cache::anchors_of(request), ElementsAre(8960));
  request.cache = {.turns = {641, 1000, 2500, 2600, 2800, 8961}, .anchors = {640, 30, 8990}};
  const std::vector<int> anchors = cache::anchors_of(request);
  EXPECT_THAT(anchors, ElementsAre(576, 8960));
  EXPECT_THAT(cache::plan_stops(request, anchors, 0),
              ElementsAre(576, 2560, 4608, 6656, 8704, 8960));
  EXPECT_THAT(cache::plan_stops(request, anchors, 8000), ElementsAre(8960));
}

class CacheTest : public CacheFixture {
 protected:
  void SetUp() override {
    CacheFixture::SetUp();
    model.set_keys({{"context_length", 1 << 16}});
  }

  // Its device holds so many checkpoints, and pages of as many bytes.
  EngineOptions with_cells(int cells, int context = 1024) {
    return {.lanes = 4,
            .context = context,
            .cache = {.on = true, .device_bytes = 2 * cells * sizes().cache.checkpoint_bytes}};
  }
  EngineOptions with_disk() {
    EngineOptions options = with_cells(16);
    options.cache.folder = folder.path();
    options.cache.disk_bytes = 1 << 30;
    return options;
  }

  std::vector<Token> fresh(int count) { return random_tokens(random, count); }
  // Another token follows the first `kept`.
  std::vector<Token> parted(const std::vector<Token>& tokens, size_t kept, int more) {
    std::vector<Token> result = edited(tokens, kept, fresh(more));
    if (kept < tokens.size()) result[kept] = (tokens[kept] + 1) % kPocketTokens;
    return result;
  }
  static CacheReport report(Engine& engine, const std::vector<Token>& prompt) {
    return complete(engine, asking(prompt))->cache;
  }
};

TEST_P(CacheTest, AHitLeavesATokenAndNeedsTheOneAfterItsLastPage) {
  Engine engine(device(), model, with_cells(16));
  const std::vector<Token> prompt = fresh(129);
  EXPECT_THAT(report(engine, prompt), FieldsAre(0, 0, 0, kDevice));
  EXPECT_THAT(report(engine, prompt), FieldsAre(128, 129, 0, kDevice));
  EXPECT_THAT(report(engine, parted(prompt, 129, 5)), FieldsAre(128, 129, 0, kDevice));
  EXPECT_THAT(report(engine, parted(prompt, 128, 5)), FieldsAre(0, 128, 0, kDevice));
  // There, two prompts have now been seen to part.
  EXPECT_THAT(report(engine, edited(prompt, 128, {})), FieldsAre(64, 128, 0, kDevice));
  EXPECT_THAT(report(engine, parted(prompt, 7, 100)), FieldsAre(0, 7, 0, kDevice));
  EXPECT_EQ(engine.stats().total_prompt_tokens, 129 + 1 + 6 + 133 + 64 + 107);
}

TEST_P(CacheTest, ScoringReadsAllAndScopesShareNothing) {
  Engine engine(device(), model, with_cells(16));
  Request request = asking(fresh(100));
  request.score_prompt = true;
  complete(engine, request);
  const auto again = complete(engine, request);
  EXPECT_THAT(again->cache, FieldsAre(0, 100, 0, kDevice));
  EXPECT_EQ(again->scored.size(), 99);
  request.score_prompt = false;
  EXPECT_EQ(complete(engine, request)->cache.reused, 64);
  request.cache.scope = "another key";
  EXPECT_THAT(complete(engine, request)->cache, FieldsAre(0, 0, 0, kDevice));
  EXPECT_EQ(complete(engine, request)->cache.reused, 64);
}

TEST_P(CacheTest, RequestsThatArriveTogetherReadTheirPrefixOnceAndShareItsPages) {
  std::set<int32_t> first_pages;
  WatchedDevice watched(device(), [&](const Step& step) {
    for (const Lane& lane : step.lanes) first_pages.insert(lane.pages.front());
  });
  Engine engine(watched, model, with_cells(16));
  const std::vector<Token> prompt = fresh(500);
  const Heard heard = complete_all(
      engine, std::vector{asking(prompt), asking(parted(prompt, 300, 9)), asking(prompt),
                          asking(fresh(20)), asking(parted(prompt, 290, 1))});
  EXPECT_EQ(engine.stats().total_prompt_tokens, 500 + (309 - 256) + (500 - 448) + 20 + (291 - 256));
  EXPECT_EQ(first_pages.size(), 2);
  for (const auto& each : heard) EXPECT_EQ(each->finish, Finish::kLength);
}

TEST_P(CacheTest, AShortRequestDoesNotWaitForALongOneThatItsLeaderWaitsFor) {
  EngineOptions options = with_cells(16);
  options.step_rows = 128;
  Engine engine(device(), model, options);
  const std::vector<Token> longest = fresh(1000);
  const auto first = submit(engine, asking(fresh(900)));
  submit(engine, asking(longest));
  const auto brief = submit(engine, asking(parted(longest, 100, 5), 1));
  for (int i = 0; i < 3; ++i) engine.step();
  EXPECT_EQ(brief->finish, Finish::kLength);
  EXPECT_EQ(brief->cache.reused, 64);
}

// Each is longer than what one step brings back, and than what the device keeps idle.
TEST_P(CacheTest, TwoConversationsTradePlacesBetweenThePoolAndAFullHost) {
  const MemoryPlan unit = sizes();
  for (const bool budgeted : {false, true}) {
    EngineOptions options{.context = 1024, .kv_memory = 16 * unit.kv_bytes, .cache = {.on = true}};
    options.cache.host_bytes = (budgeted ? 32 : 15) * unit.kv_bytes;
    if (budgeted) {
      options.cache.device_bytes = 0;
      options.cache.host_bytes += 2 * unit.cache.checkpoint_bytes;
    }
    Engine engine(device(), model, options);
    const std::array prompts{fresh(1000), fresh(1000)};
    for (int turn = 0; turn < 6; ++turn) {
      const auto heard = submit(engine, asking(prompts[turn % 2]));
      for (int steps = 0; steps < 100 && !heard->finish; ++steps) engine.step();
      ASSERT_EQ(heard->finish, Finish::kLength);
      EXPECT_EQ(heard->cache.reused, turn < 2 ? 0 : 960) << "in turn " << turn;
    }
  }
}

TEST_P(CacheTest, AnIdleEngineMovesCheckpointsToTheHostAheadOfNeed) {
  EngineOptions options = with_cells(8);
  options.cache.host_bytes = 1 << 30;
  Engine engine(device(), model, options);
  for (int i = 0; i < 8; ++i) report(engine, fresh(70));
  do_chores(engine);
  const size_t on_host = engine.stats().cache.bytes[1];
  EXPECT_EQ(on_host, 2 * sizes().cache.checkpoint_bytes);
  report(engine, fresh(70));
  EXPECT_EQ(engine.stats().cache.bytes[1], on_host);
}

TEST_P(CacheTest, ACancelledPromptKeepsWhatWasRead) {
  EngineOptions options = with_cells(16);
  options.step_rows = 128;
  Engine engine(device(), model, options);
  const std::vector<Token> prompt = fresh(900);
  const auto first = std::make_shared<Recording>();
  const Engine::RequestId id = engine.submit(asking(prompt), first);
  const auto follower = submit(engine, asking(prompt));
  for (int i = 0; i < 3; ++i) engine.step();
  engine.cancel(id);
  drain(engine);
  EXPECT_EQ(follower->cache.reused, 3 * 128);
}

TEST_P(CacheTest, NothingIsKeptOfAStepThatFailed) {
  int steps = 0;
  WatchedDevice broken(device(), [&] {
    if (++steps == 2) fail("the card fell off the bus");
  });
  EngineOptions options = with_disk();
  options.step_rows = 128;
  Engine engine(broken, model, options);
  submit(engine, asking(fresh(900)));
  EXPECT_THROW(drain(engine), Error);
  engine.cancel_all();
  EXPECT_THAT(engine.stats().cache.bytes, ElementsAre(0, 0, 0));
}

TEST_P(CacheTest, AReplyIsReadAgainAsAPromptWhileNothingWaits) {
  int reply_rows = 0;
  WatchedDevice watched(device(), [&](const Step& step) { reply_rows += step.lanes[0].replying; });
  Engine engine(watched, model, with_cells(16));
  const std::vector<Token> prompt = fresh(100);
  const auto first = complete(engine, asking(prompt, 400));
  const std::vector<Token> history = edited(prompt, 100, tokens_of(first->reply));
  reply_rows = 0;
  engine.step();
  EXPECT_TRUE(engine.idle());
  EXPECT_EQ(engine.stats().cache.reread_tokens, 128);
  EXPECT_EQ(reply_rows, 0);

  const auto side = submit(engine, asking(fresh(10), 1));
  engine.step();
  EXPECT_EQ(side->finish, Finish::kLength);
  do_chores(engine);
  EXPECT_EQ(engine.stats().cache.reread_tokens, 448 - 64);
  EXPECT_THAT(report(engine, parted(history, 500, 30)), FieldsAre(448, 500, 0, kDevice));
}

TEST_P(CacheTest, AReplyIsNotReadAgainOnceItHasBeenAnswered) {
  Engine engine(device(), model, with_cells(16));
  const std::vector<Token> prompt = fresh(100);
  complete(engine, asking(prompt, 100));
  complete(engine, asking(parted(prompt, 98, 10)));
  EXPECT_FALSE(engine.has_chores());
}

// A wrong drafter's state would change no token, but it would change the guesses. The first prompt
// is one chunk, which goes round the drafter's rings.
TEST_P(CacheTest, DraftersGuessTheSameAfterAHit) {
  using enum DrafterKind;
  const std::vector<Token> prompt = fresh(460);
  const std::array requests{asking(parted(prompt, 128, 9), 9), asking(parted(prompt, 195, 4), 9),
                            asking(parted(prompt, 450, 4), 9)};
  for (const DraftOptions& draft : {DraftOptions{kMtp, nullptr, 4, 4}, {kModel, &drafter, 6, 4}}) {
    std::array<std::vector<Token>, 2> rows;
    for (const bool warm : {false, true}) {
      WatchedDevice watched(device(), [&](const Step& step) {
        if (step.lanes[0].replying) rows[warm] = edited(rows[warm], rows[warm].size(), step.tokens);
      });
      Engine engine(watched, model,
                    {.context = 512, .step_rows = 512, .draft = draft, .cache = {.on = warm}});
      Request first = asking(prompt, 1);
      first.cache.anchors = {65, 129};
      complete(engine, first);
      for (const Request& request : requests) {
        complete(engine, asking(fresh(150), 1));  // spoils the slot
        EXPECT_EQ(complete(engine, request)->cache.reused > 0, warm);
      }
    }
    EXPECT_EQ(rows[true], rows[false]);
  }
}

TEST_P(CacheTest, AChunkRunsPastTheCheckpointsThatHaveACell) {
  for (const Family family : {Family::kDense, Family::kStreams}) {
    if (family != Family::kDense) model = tiny_model(family);
    Engine plain(device(), model, {.context = 512});
    Request first = asking(fresh(300), 0), beside = asking(fresh(70), 0);
    first.cache.anchors = {65, 129};
    for (const auto& [cells, steps] : {std::pair{4, 1}, {2, 2}, {0, 4}}) {
      SCOPED_TRACE(fmt::format("{} cells", cells));
      EngineOptions options = with_cells(cells, 512);
      options.step_rows = 512;
      options.cache.host_bytes = 1 << 28;
      Engine engine(device(), model, options);
      complete_all(engine, std::array{first, beside});
      EXPECT_EQ(engine.stats().total_steps, steps);
      for (const auto& [request, kept] :
           {std::pair{&first, 64}, {&first, 128}, {&first, 256}, {&beside, 64}}) {
        const Request edit = asking(parted(request->prompt, kept + 1, 2), 5);
        const auto warm = complete(engine, edit);
        EXPECT_EQ(warm->cache.reused, kept);
        EXPECT_TRUE(warm->reply == complete(plain, edit)->reply);
      }
    }
  }
}

TEST_P(CacheTest, AnEditReadsAtMostAnIntervalBeforeIt) {
  Engine engine(device(), model, {.context = 8192, .cache = {.on = true}});
  const std::vector<Token> prompt = fresh(7000);
  report(engine, prompt);
  for (const int edit : {6300, 4096}) {
    const CacheReport got = report(engine, parted(prompt, edit, 10));
    EXPECT_EQ(got.matched, edit);
    EXPECT_LE(edit - got.reused, 2048);
  }
}

// Each question drops the reasoning since the last, and titles and sub-agents come in between.
TEST_P(CacheTest, SideRequestsDoNotPushOutAConversation) {
  const MemoryPlan unit = sizes();
  EngineOptions options = with_cells(8, 4096);
  options.cache.device_bytes = 16 * unit.cache.checkpoint_bytes;
  options.cache.host_bytes = 64 * unit.kv_bytes;
  options.kv_memory = 72 * unit.kv_bytes;
  Engine engine(device(), model, options);
  std::vector<Token> prompt = fresh(1000);
  const std::vector<Token> other_system = fresh(200);
  size_t question = prompt.size();
  for (int turn = 0; turn < 30; ++turn) {
    const size_t kept = turn % 5 == 4 ? question - 2 : prompt.size();
    prompt = parted(prompt, kept, turn % 5 == 4 ? 250 : 90);
    if (turn % 5 == 4 || turn == 0) question = prompt.size();
    Request request = asking(prompt);
    request.cache.anchors = {900, static_cast<int>(question) - 2,
                             static_cast<int>(prompt.size()) - 2};
    const CacheReport got = complete(engine, request)->cache;
    if (turn > 0) {
      EXPECT_EQ(got.matched, kept);
      EXPECT_LE(got.matched - got.reused, 128) << "in turn " << turn;
    }
    report(engine, fresh(150));
    report(engine, parted(other_system, 200, 300));
  }
  EXPECT_GT(engine.stats().cache.hits[static_cast<int>(kDevice)], 0);
}

TEST_P(CacheTest, AForgottenConversationGivesWayInTime) {
  Engine engine(device(), model, with_cells(1));
  const std::vector<Token> old = fresh(300), active = fresh(130);
  report(engine, old);
  EXPECT_EQ(report(engine, old).reused, 256);
  int misses = 0;
  while (misses < 20 && report(engine, active).reused == 0) ++misses;
  EXPECT_THAT(misses, ::testing::AllOf(::testing::Gt(1), ::testing::Lt(10)));
  EXPECT_THAT(report(engine, old), FieldsAre(0, 300, 256, kDevice));
}

TEST_P(CacheTest, EntriesOutliveARestartForTheirIdentityAndOwnerAlone) {
  const std::vector<Token> prompt = fresh(200);
  EngineOptions options = with_disk();
  for (const auto& [identity, reused] : {std::pair{"a", 0}, {"b", 0}, {"a", 192}}) {
    options.cache.identity = identity;
    Engine engine(device(), model, options);
    EXPECT_THAT(report(engine, prompt),
                FieldsAre(reused, reused > 0 ? 193 : 0, 0, reused > 0 ? kDisk : kDevice));
    engine.flush_cache();
  }
  ASSERT_EQ(folder.files().size(), 2 * 4);
  for (const fs::path& file : folder.files()) {
    EXPECT_EQ(fs::status(file).permissions(), fs::perms::owner_read | fs::perms::owner_write);
    EXPECT_EQ(fs::status(file.parent_path()).permissions(), fs::perms::owner_all);
  }

  // Another identity's entries go first, and no other file ever.
  const fs::path notes = folder.files().front().parent_path() / "notes.page";
  std::ofstream(notes) << "mine";
  options.cache.disk_bytes = folder.bytes() * 5 / 8;
  EXPECT_EQ(report(*std::make_unique<Engine>(device(), model, options), prompt).reused, 192);
  EXPECT_LE(folder.bytes(), options.cache.disk_bytes);
  EXPECT_TRUE(fs::exists(notes));
}

void flip_byte(const fs::path& path, size_t place) {
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  const int byte = file.seekg(place).get();
  file.seekp(place).put(static_cast<char>(byte ^ 1));
}

TEST_P(CacheTest, ADamagedEntryIsAMissAndIsWrittenAgain) {
  Request request = asking(fresh(140));
  request.cache.anchors = {65};
  const auto answer = [&](const std::function<void()>& after_start = [] {}) {
    Engine engine(device(), model, with_disk());
    after_start();
    auto heard = complete(engine, request);
    engine.flush_cache();
    return heard;
  };
  const auto cold = answer();
  const std::vector<fs::path> files = folder.files();
  ASSERT_EQ(files.size(), 4);
  const std::vector<std::function<void(const fs::path&)>> damages = {
      [](const fs::path& file) { fs::remove(file); },
      [](const fs::path& file) { fs::resize_file(file, fs::file_size(file) / 2); },
      [](const fs::path& file) { flip_byte(file, fs::file_size(file) / 2); },
      [&](const fs::path& file) { flip_byte(file, random() % 352); },
      [&](const fs::path& file) {
        fs::copy_file(file == files[0] || file == files[1] ? files[2] : files[0], file,
                      fs::copy_options::overwrite_existing);
      }};
  for (const auto& damage : damages) {
    int misses = 0;
    for (const fs::path& file : files) {
      const bool late = random() % 2 == 0;
      if (!late) damage(file);
      const auto heard = answer([&] { late ? damage(file) : void(); });
      EXPECT_TRUE(heard->reply == cold->reply);
      misses += heard->cache.reused < 128 ? 1 : 0;
      EXPECT_EQ(answer()->cache.reused, 128);
      for (const fs::path& each : folder.files()) fs::remove(each);
      answer();
    }
    EXPECT_EQ(misses, 3);  // the first checkpoint is not needed
  }
}

TEST_P(CacheTest, ACheckpointIsReadFromTheDiskOnce) {
  const std::vector<Token> prompt = fresh(200);
  {
    Engine engine(device(), model, with_disk());
    report(engine, prompt);
    engine.flush_cache();
  }
  Engine engine(device(), model, with_disk());
  const auto first = complete(engine, asking(prompt)), second = complete(engine, asking(prompt));
  EXPECT_THAT(first->cache, FieldsAre(192, 193, 0, kDisk));
  EXPECT_THAT(second->cache, FieldsAre(192, 200, 0, kDevice));
  EXPECT_TRUE(first->reply == second->reply);
}

TEST_P(CacheTest, OneMissMendsAllThePagesOfAPrompt) {
  const std::vector<Token> prompt = fresh(400);
  const auto reused_after_start = [&] {
    Engine engine(device(), model, with_disk());
    const int reused = report(engine, prompt).reused;
    engine.flush_cache();
    return reused;
  };
  reused_after_start();
  for (const fs::path& file : folder.files()) {
    if (file.extension() == ".page") flip_byte(file, fs::file_size(file) / 2);
  }
  EXPECT_EQ(reused_after_start(), 0);
  EXPECT_EQ(reused_after_start(), 384);
}

TEST_P(CacheTest, AConversationIsWrittenAgainIfItsFolderIsDeleted) {
  const std::vector<Token> prompt = fresh(200), next = parted(prompt, 200, 100);
  {
    Engine engine(device(), model, with_disk());
    report(engine, prompt);
    engine.flush_cache();
  }
  {
    Engine engine(device(), model, with_disk());
    report(engine, prompt);
    fs::remove_all(folder.path());
    report(engine, next);
    engine.flush_cache();
  }
  Engine engine(device(), model, with_disk());
  EXPECT_EQ(report(engine, next).reused, 256);
  EXPECT_EQ(fs::status(folder.files().front().parent_path()).permissions(), fs::perms::owner_all);
}

TEST_P(CacheTest, ADiskThatRefusesWritesCostsNoRequest) {
  const std::vector<Token> prompt = fresh(200);
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit tight{1000, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  {
    Engine engine(device(), model, with_disk());
    setrlimit(RLIMIT_FSIZE, &tight);
    report(engine, prompt);
    engine.flush_cache();
    EXPECT_EQ(report(engine, prompt).reused, 192);
  }
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);
  EXPECT_THAT(folder.files(), ::testing::IsEmpty());
}

TEST_P(CacheTest, AFolderThatCannotBeMadeIsNamed) {
  EngineOptions options = with_disk();
  options.cache.folder += "/file";
  std::ofstream(options.cache.folder) << "text";
  EXPECT_THAT([&] { Engine(device(), model, options); }, fails_with(options.cache.folder));
}

LOCKSTEP_ON_EVERY_TARGET(CacheTest);

}  // namespace
}  // namespace lockstep::testing
