// Many requests at once: each gets the bits that it gets alone, whatever becomes of the others.
// These tests also run under the sanitizers.
#include <cmath>
#include <future>
#include <latch>
#include <thread>

#include "engine/runner.h"
#include "engine/scrambled_guide.h"
#include "engine/support.h"
#include "engine/tiny_models.h"
#include "engine/wrappers.h"
#include "models/layout.h"
#include "support/targets.h"

namespace lockstep::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Throws;

constexpr int kContext = 4 * kPageTokens;

Request random_request(Random& random, int prompt_size, int max_tokens) {
  Request request = greedy(prompt_size, max_tokens);
  request.sampling.seed = random();
  request.sampling.top_logprobs = 3;
  request.score_prompt = random() % 3 == 0;
  if (random() % 3 > 0) {
    request.sampling.temperature = 0.9F;
    request.sampling.top_k = random() % 2 == 0 ? 0 : 40;
    request.sampling.top_p = 0.95F;
    request.sampling.repetition_penalty = 1.1F;
    request.sampling.frequency_penalty = 0.5F;
  }
  return request;
}

// A request, and what it is answered alone.
struct Case {
  Request request;
  std::shared_ptr<const Recording> alone;
};

// Most prompts end just short of a page's end, so that short replies compete for pages.
// A `predictable` reply has few tokens to choose from, and may end at one of them.
std::vector<Case> make_cases(Device& device, const Checkpoint& model, bool predictable = false) {
  Random random(3);
  Engine engine(device, model, {.context = kContext, .step_rows = 64});
  std::vector<Case> cases(9);
  for (size_t i = 0; i < cases.size(); ++i) {
    const int prompt_size = std::array{63, 64, 1, 125, 17, 190, 60, 65, 58}[i];
    const int max_tokens = i < 2 ? 70 : 8 + static_cast<int>(random() % 16);
    cases[i].request = random_request(random, prompt_size, max_tokens);
    if (predictable) {
      Request& request = cases[i].request;
      for (Token& token : request.prompt) token %= 2;
      request.sampling.logit_bias = {{0, 100}, {1, 100}};
      if (i % 3 == 2) {
        request.sampling.frequency_penalty = 2;
        request.sampling.logit_bias.push_back({2, 94});
        request.stop_tokens = {2};
      }
    }
    if (i % 4 == 1) cases[i].request.new_guide = scrambled_guides();
    cases[i].alone = complete(engine, cases[i].request);
  }
  return cases;
}

bool starts_with(std::span<const Draw> whole, std::span<const Draw> part) {
  return part.size() <= whole.size() && std::ranges::equal(whole.first(part.size()), part);
}

void expect_as_alone(const Recording& got, const Recording& alone, bool may_be_cancelled = false) {
  EXPECT_TRUE(starts_with(alone.scored, got.scored));
  EXPECT_TRUE(starts_with(alone.reply, got.reply));
  if (may_be_cancelled && got.finish == Finish::kCancelled) return;
  EXPECT_EQ(got.finish, alone.finish);
  EXPECT_NE(got.finish, Finish::kFailed) << got.cause;
  EXPECT_EQ(got.scored.size(), alone.scored.size());
  EXPECT_EQ(got.reply.size(), alone.reply.size());
}

void expect_nothing_held(const EngineStats& stats) {
  EXPECT_THAT((std::array{stats.queued, stats.running, stats.pages_used, stats.pages_swapped}),
              ::testing::Each(0));
}

struct Traffic {
  int cancelled = 0;
  int stalled_steps = 0;
};

// Submits each case once, at a random time, and cancels some.
Traffic run_traffic(Engine& engine, std::vector<Case> cases, Random& random) {
  struct Arrival {
    Engine::RequestId id = 0;
    std::shared_ptr<Recording> heard = std::make_shared<Recording>();
    bool cancelled = false;
  };
  std::ranges::shuffle(cases, random);
  std::vector<Arrival> arrivals(cases.size());
  Traffic traffic;
  for (size_t arrived = 0; arrived < cases.size() || !engine.idle(); engine.step()) {
    for (; arrived < cases.size() && random() % 2 == 0; ++arrived) {
      arrivals[arrived].id = engine.submit(cases[arrived].request, arrivals[arrived].heard);
    }
    if (arrived > 0 && random() % 32 == 0) {
      Arrival& victim = arrivals[random() % arrived];
      if (!victim.heard->finish) victim.cancelled = true;
      engine.cancel(victim.id);
    }
    traffic.stalled_steps += engine.stats().stalled > 0 ? 1 : 0;
  }
  for (size_t i = 0; i < cases.size(); ++i) {
    SCOPED_TRACE(fmt::format("the prompt of {} tokens", cases[i].request.prompt.size()));
    expect_as_alone(*arrivals[i].heard, *cases[i].alone, arrivals[i].cancelled);
    EXPECT_EQ(arrivals[i].heard->finish == Finish::kCancelled, arrivals[i].cancelled);
    traffic.cancelled += arrivals[i].cancelled ? 1 : 0;
  }
  return traffic;
}

class TrafficTest : public DeviceTest {
 protected:
  EngineOptions crowded(int lanes, int pages, int swap_pages, const DraftOptions& draft = {}) {
    const MemoryPlan one_page = plan_memory(device(), model_, {.context = 1, .draft = draft});
    const size_t page_bytes = one_page.kv_bytes;
    return {.lanes = lanes,
            .context = kContext,
            .kv_memory = pages * page_bytes,
            .swap_memory = swap_pages * page_bytes,
            .draft = draft};
  }

  void expect_as_alone_with(std::initializer_list<DraftOptions> drafts);

  // CUDA's tuned routes need the larger shapes.
  EditedCheckpoint model_ = GetParam().cuda ? EditedCheckpoint(pocket_gguf()) : tiny_model();
};

TEST_P(TrafficTest, RepliesAreTheSameWhateverTheStepsThreadsPoolAndTraffic) {
  const std::vector<Case> cases = make_cases(device(), model_);
  Random random(4);
  int cancelled = 0;
  for (auto [lanes, pages, swap_pages] : {std::array{8, 32, 0}, {4, 4, 12}, {6, 5, 2}, {5, 4, 0}}) {
    SCOPED_TRACE(fmt::format("{} lanes, {} pages and {} to swap", lanes, pages, swap_pages));
    EngineOptions options = crowded(lanes, pages, swap_pages);
    options.step_rows = kPageTokens * (1 + static_cast<int>(random() % 5));
    options.pause_seconds = options.step_rows == 4 * kPageTokens ? 1e-3 : 0;
    const auto other = open_device({.threads = 1 + lanes % 3});
    Engine engine(*other, model_, options);
    const Traffic traffic = run_traffic(engine, cases, random);
    expect_nothing_held(engine.stats());
    EXPECT_EQ(traffic.stalled_steps > 0, pages * kPageTokens < lanes * kContext);
    EXPECT_EQ(engine.stats().total_pages_swapped_out > 0, swap_pages > 0);
    cancelled += traffic.cancelled;
  }
  EXPECT_GT(cancelled, 0);
  EXPECT_LT(cancelled, 16);
}

void TrafficTest::expect_as_alone_with(std::initializer_list<DraftOptions> drafts) {
  const std::vector<Case> cases = make_cases(device(), model_, true);
  EXPECT_TRUE(std::ranges::any_of(
      cases, [](const Case& each) { return each.alone->finish == Finish::kStopToken; }));
  Random random(4);
  for (const DraftOptions& draft : drafts) {
    SCOPED_TRACE(fmt::format("drafter {}, width {}", static_cast<int>(draft.kind), draft.width));
    Engine engine(device(), model_, crowded(5, 4, 10, draft));
    run_traffic(engine, cases, random);
    // More than the pool holds, at any pace.
    const std::array pair{submit(engine, cases[0].request), submit(engine, cases[1].request)};
    drain(engine);
    for (const size_t i : {0, 1}) expect_as_alone(*pair[i], *cases[i].alone);

    const EngineStats stats = engine.stats();
    expect_nothing_held(stats);
    EXPECT_GT(stats.total_pages_swapped_out, 0);
    // What the engine chooses depends on the time that steps take.
    EXPECT_TRUE(draft.width == 0 || stats.total_accepted_tokens > 10);
  }
}

TEST_P(TrafficTest, RepliesAreTheSameWithEveryDrafterWhateverThePoolAndTraffic) {
  using enum DrafterKind;
  const EditedCheckpoint drafter =
      GetParam().cuda ? EditedCheckpoint(pocket_dflash2()) : tiny_drafter();
  expect_as_alone_with({{kLookup, nullptr, 6},
                        {kMtp, nullptr, 3, 4},
                        {kMtp},
                        {kModel, &drafter, 4, 4},
                        {kModel, &drafter}});
}

TEST_P(TrafficTest, RepliesAreTheSameWithExperts) {
  model_ = tiny_model(Family::kExperts);
  expect_as_alone_with({{DrafterKind::kLookup, nullptr, 6}, {DrafterKind::kMtp, nullptr, 3, 4}});
}

TEST_P(TrafficTest, RepliesAreTheSameWithStreams) {
  model_ = tiny_model(Family::kStreams);
  const EditedCheckpoint drafter = tiny_drafter();
  expect_as_alone_with({{DrafterKind::kLookup, nullptr, 6}, {DrafterKind::kModel, &drafter, 4, 4}});
}

// Another thread may read it once `ended` is ready.
struct Awaited : Recording {
  void on_finish(Finish reason, int passes) override {
    Recording::on_finish(reason, passes);
    end.set_value();
  }

  std::promise<void> end;
  std::future<void> ended = end.get_future();
};

struct Batch {
  Batch(Runner& runner, const std::vector<Request>& requests) : heard(requests.size()) {
    std::vector<Submission> submissions(requests.size());
    for (size_t i = 0; i < requests.size(); ++i) {
      submissions[i].request = requests[i];
      submissions[i].listener = heard[i] = std::make_shared<Awaited>();
    }
    ticket = runner.submit(std::move(submissions));
  }

  const Recording& await(size_t index = 0) const {
    heard[index]->ended.wait();
    return *heard[index];
  }

  std::vector<std::shared_ptr<Awaited>> heard;
  Runner::Ticket ticket = 0;
};

TEST_P(TrafficTest, RepliesAreTheSameThroughARunnerFromSeveralThreads) {
  const std::vector<Case> cases = make_cases(device(), model_);
  Engine engine(device(), model_, crowded(3, 4, 8, {DrafterKind::kMtp, nullptr, 2}));
  {
    // Just enough places: a client's next request must find the one that its last gave up.
    Runner runner(engine, {.queue = 2});
    const Batch pair(runner, {cases[0].request, cases[1].request});  // more than the pool holds
    const auto client = [&](uint64_t seed) {
      Random random(seed);
      for (int turn = 0; turn < 4; ++turn) {
        const Case& chosen = cases[2 + random() % (cases.size() - 2)];
        const Batch batch(runner, {chosen.request});
        const bool leaves = random() % 3 == 0;
        if (leaves) {
          batch.heard[0]->ended.wait_for(std::chrono::milliseconds(random() % 20));
          runner.cancel(batch.ticket);
        }
        expect_as_alone(batch.await(), *chosen.alone, leaves);
        EXPECT_LE(runner.stats().running, 3);
      }
    };
    const std::array clients{std::jthread(client, 1), std::jthread(client, 2),
                             std::jthread(client, 3)};
    for (const size_t i : {0, 1}) expect_as_alone(pair.await(i), *cases[i].alone);
  }
  expect_nothing_held(engine.stats());
  EXPECT_GT(engine.stats().total_pages_swapped_out, 0);
}

// Holds the engine's thread in its first step.
struct Gate {
  void pass() {
    if (!entered.try_wait()) entered.count_down();
    opened.wait();
  }

  std::latch entered{1};
  std::latch opened{1};
};

TEST_P(TrafficTest, TheQueueIsBoundedAndACancellationTakesEffectBeforeTheNextStep) {
  Gate gate;
  WatchedDevice watched(device(), [&] { gate.pass(); });
  Engine engine(watched, model_, {.lanes = 2, .context = kContext});
  Runner runner(engine, {.queue = 2});
  const Request request = greedy(3, 5);
  const Batch first(runner, {request, request, request});
  gate.entered.wait();

  EXPECT_THAT([&] { Batch(runner, {request, request}); }, Throws<Overloaded>());
  EXPECT_THAT([&] { Batch(runner, {request, greedy(kContext, 1)}); }, Throws<PromptTooLong>());
  EXPECT_THAT([&] { Batch(runner, std::vector(5, request)); }, fails_with("hold 4 together"));
  const Batch last(runner, {request});
  EXPECT_THAT([&] { Batch(runner, {request}); }, Throws<Overloaded>());
  EXPECT_EQ(runner.stats().queued, 4);

  runner.cancel(first.ticket);
  gate.opened.count_down();
  for (const size_t i : {0, 1, 2}) {
    EXPECT_EQ(first.await(i).finish, Finish::kCancelled);
    EXPECT_EQ(first.await(i).reply.size(), i < 2 ? 1 : 0);
  }
  EXPECT_EQ(last.await().finish, Finish::kLength);
}

TEST_P(TrafficTest, ARequestWhoseEndHasBeenHeardIsNoLongerCounted) {
  struct Counting : Awaited {
    void on_finish(Finish reason, int passes) override {
      stats = runner->stats();
      Awaited::on_finish(reason, passes);
    }
    Runner* runner = nullptr;
    EngineStats stats;
  };
  Engine engine(device(), model_, {.context = kContext});
  Runner runner(engine, {});
  for (const int tokens : {1, 3}) {
    const auto heard = std::make_shared<Counting>();
    heard->runner = &runner;
    runner.submit({{greedy(3, tokens), heard}});
    heard->ended.wait();
    EXPECT_EQ(heard->stats.queued + heard->stats.running, 0);
  }
}

TEST_P(TrafficTest, DestroyingARunnerCancelsWhatIsOpen) {
  Engine engine(device(), model_, {.context = 1 << 16});
  auto runner = std::make_unique<Runner>(engine, Runner::Options{.queue = 1});
  const Batch endless(*runner, std::vector(2, greedy(3, 1 << 16)));
  runner.reset();
  for (const auto& heard : endless.heard) EXPECT_EQ(heard->finish, Finish::kCancelled);
  expect_nothing_held(engine.stats());
}

TEST_P(TrafficTest, ADeviceFaultFailsEveryOpenRequestAndClosesTheRunner) {
  Gate gate;
  WatchedDevice broken(device(), [&] {
    gate.pass();
    fail("the card fell off the bus");
  });
  Engine engine(broken, model_, {.context = kContext});
  std::promise<std::string> fault;
  Runner runner(
      engine, {.queue = 2, .on_fault = [&](const std::string& cause) { fault.set_value(cause); }});
  const Batch taken(runner, {greedy(3, 5), greedy(4, 5)});
  gate.entered.wait();
  const Batch in_the_mail(runner, {greedy(5, 5)});
  gate.opened.count_down();

  EXPECT_EQ(fault.get_future().get(), "the card fell off the bus");
  for (const auto& heard : {taken.heard[0], taken.heard[1], in_the_mail.heard[0]}) {
    EXPECT_EQ(heard->finish, Finish::kFailed);
    EXPECT_EQ(heard->cause, "the card fell off the bus");
  }
  expect_nothing_held(runner.stats());
  EXPECT_THAT([&] { Batch(runner, {greedy(3, 5)}); }, Throws<Overloaded>());
}

struct Throwing : Recording {
  bool on_token(const Draw& draw) override {
    if (reply.size() == 2) fail("no room for text");
    return Recording::on_token(draw);
  }
  void on_finish(Finish reason, int passes) override {
    Recording::on_finish(reason, passes);
    fail("no room for the end");
  }
};

// The token table becomes noise, with NaN in one row. The head keeps the table as it was.
void spoil_embedding(EditedCheckpoint& model, Token token) {
  const Tensor table = model.read(Layout::kTable);
  model.replace(Layout::kHead, table);
  Random random(6);
  std::vector<float> values = normal_values(random, table.rows * table.columns, 0.1F);
  std::fill_n(values.begin() + token * table.columns, table.columns, std::nanf(""));
  model.replace(Layout::kTable, float_tensor(table.rows, std::move(values)));
}

TEST_P(TrafficTest, OneRequestsFailureTouchesNoOtherThenOrLater) {
  constexpr Token kCursed = kPocketTokens + 1;
  spoil_embedding(model_, kCursed);
  Engine engine(device(), model_, {.lanes = 3, .context = 128});
  Request sound = greedy(60, 8);
  sound.sampling = {.repetition_penalty = 1.1F, .logit_bias = {{kCursed, -100}}, .top_logprobs = 2};
  const auto alone = complete(engine, sound);

  Request cursed = sound;
  cursed.prompt.assign(120, kCursed);
  const auto spoiled = submit(engine, cursed);
  const auto beside = submit(engine, sound);
  const auto throwing = std::make_shared<Throwing>();
  engine.submit(sound, throwing);
  drain(engine);
  EXPECT_EQ(spoiled->finish, Finish::kFailed);
  EXPECT_THAT(spoiled->cause, HasSubstr("not a finite number"));
  EXPECT_TRUE(spoiled->reply.empty());
  EXPECT_EQ(throwing->finish, Finish::kFailed);
  EXPECT_EQ(throwing->cause, "no room for text");
  expect_as_alone(*beside, *alone);

  // Between them, these take every slot and page.
  const std::array later{submit(engine, sound), submit(engine, sound), submit(engine, sound)};
  drain(engine);
  for (const auto& heard : later) expect_as_alone(*heard, *alone);
  expect_nothing_held(engine.stats());
}

TEST_P(TrafficTest, ARejectedBranchWhoseOutputIsNotFiniteIsNoFailure) {
  // A head whose final norm is zero ranks the tokens by their ids, so this one is a branch.
  constexpr Token kCursed = 1;
  const Tensor norm = model_.read(Layout::kFinalNorm);
  model_.replace(in_block(read_config(model_).layers.size(), "nextn.shared_head_norm.weight"),
                 float_tensor(1, std::vector<float>(norm.columns)));
  spoil_embedding(model_, kCursed);
  const Request request{{5, 6, 7, 8}, {.temperature = 0}, 12};
  Engine plain(device(), model_, {.context = 128});

  int cursed_rows = 0;
  WatchedDevice watched(
      device(), [&](const Step& step) { cursed_rows += std::ranges::count(step.tokens, kCursed); });
  Engine engine(watched, model_, {.context = 128, .draft = {DrafterKind::kMtp, nullptr, 2, 4}});
  expect_as_alone(*complete(engine, request), *complete(plain, request));
  EXPECT_GT(cursed_rows, 5);
}

LOCKSTEP_ON_EVERY_TARGET(TrafficTest);

}  // namespace
}  // namespace lockstep::testing
