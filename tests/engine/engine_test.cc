// How requests are checked, queued, cut into steps and ended.
#include <cstdlib>
#include <cstring>
#include <limits>

#include "engine/pager.h"
#include "engine/scheduler.h"
#include "engine/support.h"
#include "support/targets.h"

namespace {
thread_local size_t allocations = 0;
}  // namespace

// Not inlined, or the compiler warns of free() meeting a pointer from `new`.
[[gnu::noinline]] void* operator new(size_t bytes) {
  ++allocations;
  void* memory = std::malloc(bytes);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept {
  std::free(memory);
}

namespace lockstep::testing {
namespace {

using ::testing::_;
using ::testing::ElementsAre;
using ::testing::FieldsAre;

TEST(RequestCheck, NamesTheFieldThatIsWrong) {
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  const auto sampling = [](Sampling given) { return Request{{1}, std::move(given)}; };
  const std::vector<std::pair<Request, std::string>> wrong{
      {{}, "the prompt has no tokens"},
      {{.prompt = {1, -1}}, "the prompt holds the token -1"},
      {{.prompt = {100}}, "the prompt holds the token 100"},
      {{.prompt = {1}, .max_tokens = -1}, "max_tokens is -1"},
      {{.prompt = {1}, .stop_tokens = {100}}, "stop_tokens holds the token 100"},
      {sampling({.temperature = -1}), "temperature is -1"},
      {sampling({.temperature = kNan}), "temperature is nan"},
      {sampling({.temperature = std::numeric_limits<float>::infinity()}), "temperature is inf"},
      {sampling({.top_k = -1}), "top_k is -1"},
      {sampling({.top_p = 1.5F}), "top_p is 1.5"},
      {sampling({.top_p = kNan}), "top_p is nan"},
      {sampling({.min_p = kNan}), "min_p is nan"},
      {sampling({.repetition_penalty = 0}), "repetition_penalty is 0"},
      {sampling({.presence_penalty = kNan}), "presence_penalty is nan"},
      {sampling({.frequency_penalty = 3}), "frequency_penalty is 3"},
      {sampling({.logit_bias = {{100, 1}}}), "logit_bias holds the token 100"},
      {sampling({.logit_bias = {{5, kNan}}}), "logit_bias is nan"},
      {sampling({.logit_bias = {{5, 1}, {6, 1}, {5, 2}}}), "logit_bias holds the token 5 twice"},
      {sampling({.top_logprobs = 21}), "top_logprobs is 21"},
  };
  for (const auto& each : wrong) {
    EXPECT_THAT([&] { check_request(each.first, {8, 100}); }, fails_with(each.second));
  }
}

TEST(RequestCheck, APromptMayFillTheContextOnlyWithoutAReply) {
  const RequestLimits limits{.context = 8, .vocabulary = kPocketTokens};
  EXPECT_NO_THROW(check_request(greedy(7, 100), limits));
  EXPECT_NO_THROW(check_request(greedy(8, 0), limits));
  EXPECT_THROW(check_request(greedy(8, 1), limits), PromptTooLong);
  EXPECT_THAT([&] { check_request(greedy(9, 0), limits); },
              ::testing::Throws<PromptTooLong>(
                  ::testing::AllOf(::testing::Property(&PromptTooLong::prompt_tokens, 9),
                                   ::testing::Property(&PromptTooLong::context, 8))));
}

auto lane(int slot, int position, int rows) {
  using ::testing::Field;
  return AllOf(Field(&Lane::slot, slot), Field(&Lane::position, position), Field(&Lane::rows, rows),
               Field(&Lane::pages, ::testing::SizeIs(divide_up(position + rows, kPageTokens))));
}

// Gives each a slot, and pages for more than any of these tests read.
std::vector<Sequence> admitted(std::initializer_list<Request> requests) {
  std::vector<Sequence> running;
  running.reserve(requests.size());
  for (const Request& request : requests) {
    Sequence& sequence = running.emplace_back();
    sequence.request = request;
    sequence.slot = static_cast<int>(running.size()) - 1;
    sequence.pages.resize(8);
  }
  return running;
}

TEST(Scheduler, PutsRepliesFirstThenShortPromptsAndFillsTheStepWithChunksOnTheGrid) {
  auto running =
      admitted({greedy(500, 1), greedy(64, 9), greedy(100, 1), greedy(10, 1), greedy(5, 1)});
  running[1].position = 64;
  running[1].reply = {7};
  running[4].stalled = true;
  Scheduler scheduler({.rows = 256, .outputs = 68, .slots = 5});
  const Step& step = scheduler.schedule(running);
  EXPECT_THAT(step.lanes,
              ElementsAre(lane(1, 64, 1), lane(3, 0, 10), lane(2, 0, 100), lane(0, 0, 128)));
  EXPECT_EQ(step.tokens[0], 7);
  EXPECT_THAT(step.outputs,
              ElementsAre(FieldsAre(0, 1, 65, Output::kDraw), FieldsAre(10, 3, 10, Output::kDraw),
                          FieldsAre(110, 2, 100, Output::kDraw)));
}

TEST(Scheduler, ShortPromptsCannotStarveALongOne) {
  const auto running = admitted({greedy(500, 1), greedy(100, 1)});
  Scheduler scheduler({.rows = 128, .outputs = 65, .slots = 2});
  for (int turn = 0; turn < 2; ++turn) {
    EXPECT_THAT(scheduler.schedule(running).lanes, ElementsAre(lane(1, 0, 100)));
    EXPECT_THAT(scheduler.schedule(running).lanes, ElementsAre(lane(0, 0, 128)));
  }
}

// On a simulated card, whose attention is a third slower than its projections.
TEST(Scheduler, KeepsStepsShortBesideAReplyHoweverDeepThePromptGets) {
  ModelConfig config{.width = 5120,
                     .feed_forward_width = 17408,
                     .attention = {24, 4, 256, true},
                     .gated_delta = {16, 48}};
  for (int i = 0; i < 64; ++i)
    config.layers.push_back(i % 4 == 3 ? Mixer::kAttention : Mixer::kGatedDelta);
  const auto seconds_of = [](const Lane& lane) {
    return 0.007 + lane.rows * (85e-6 + 0.9e-9 * (lane.position + 0.5 * lane.rows));
  };
  auto running = admitted({greedy(1, 9), greedy(260'000, 1)});
  Sequence& reader = running[1];
  reader.pages.resize(4096);
  Scheduler scheduler({.rows = 4096, .outputs = 65, .slots = 2});
  Pacer pacer(config, 0.2);
  running[0].stalled = true;
  EXPECT_EQ(scheduler.schedule(running, pacer).rows(), 4096);

  running[0].stalled = false;
  running[0].position = 1;
  running[0].reply = {7};
  double total = 0;
  int steps = 0;
  for (; reader.reading_prompt(); ++steps) {
    const Step& step = scheduler.schedule(running, pacer);
    const double seconds = seconds_of(step.lanes.at(1));
    ASSERT_LT(seconds, 0.21);
    // Even after a hitch that no allowance explains, the prompt goes on.
    pacer.note_step(step, steps == 20 ? 60 : seconds);
    reader.position += step.lanes[1].rows;
    total += seconds;
  }
  EXPECT_GT(total / steps, 0.18);
}

TEST(Scheduler, ScoresNoMoreRowsThanThereAreOutputs) {
  auto running = admitted({greedy(500, 0), greedy(1, 1), greedy(400, 1)});
  running[0].position = 128;
  running[0].request.score_prompt = true;
  Scheduler scheduler({.rows = 256, .outputs = 65, .slots = 3});
  const Step& step = scheduler.schedule(running);
  EXPECT_THAT(step.lanes, ElementsAre(lane(1, 0, 1), lane(0, 128, 64)));
  ASSERT_EQ(step.outputs.size(), 65);
  EXPECT_THAT(step.outputs[64], FieldsAre(64, 0, 192, running[0].request.prompt[192]));
}

// A page is one number, which says whose it is and where in the sequence it belongs.
struct NumberedCache : KvCache {
  void save_page(int32_t page, std::span<std::byte> to) const override {
    std::memcpy(to.data(), &numbers.at(page), to.size());
  }
  void restore_page(int32_t page, std::span<const std::byte> from) override {
    std::memcpy(&numbers.at(page), from.data(), from.size());
  }

  // Checks the pages that the sequence has written, and writes its next rows.
  void advance(Sequence& sequence, int rows) {
    const int written = divide_up(sequence.position, kPageTokens);
    sequence.position += rows;
    for (int i = 0; i < divide_up(sequence.position, kPageTokens); ++i) {
      uint64_t& number = numbers.at(sequence.pages.at(i));
      if (i >= written) number = sequence.id << 8 | i;
      ASSERT_EQ(number, sequence.id << 8 | i);
    }
  }

  std::vector<uint64_t> numbers;
};

// Sequences take a page in nearly every step here, so this reaches states that a model is too slow
// to.
void run_sequences_through(Pager& pager, NumberedCache& cache, int context_pages, Random& random) {
  const auto draw_sequence = [&](uint64_t id) {
    const int most = 1 + static_cast<int>(random() % context_pages);
    Sequence sequence{.id = id, .most_pages = most};
    sequence.request.prompt.resize((1 + random() % most) * kPageTokens);
    return sequence;
  };
  std::vector<Sequence> running;
  for (Sequence next = draw_sequence(1); next.id < 60 || !running.empty();) {
    pager.provide(running);
    while (next.id < 60 && running.size() < 8 && pager.has_room(next, running)) {
      pager.fill(next);
      running.push_back(std::exchange(next, draw_sequence(next.id + 1)));
    }
    if (random() % 2 == 0) pager.lend(running, kPageTokens);
    ASSERT_FALSE(running.empty() || running[0].stalled);
    for (Sequence& sequence : running) {
      if (!sequence.stalled && random() % 4 > 0) {
        ASSERT_NO_FATAL_FAILURE(cache.advance(sequence, kPageTokens));
      }
      if (sequence.position == sequence.most_pages * kPageTokens || random() % 50 == 0) {
        pager.release(sequence);
      }
    }
    std::erase_if(running, [](const Sequence& each) { return each.pages_held() == 0; });
  }
}

TEST(Pager, NeverStallsTheOldestNorLosesAPage) {
  Random random(5);
  uint64_t swaps = 0;
  for (int trial = 0; trial < 500; ++trial) {
    const int context_pages = 1 + static_cast<int>(random() % 12);
    const int pages = context_pages + static_cast<int>(random() % 12);
    const int swap_pages = static_cast<int>(random() % 12);
    NumberedCache cache;
    cache.numbers.resize(pages);
    Pager pager({.capacity = {.pages = pages},
                 .kv_bytes = pages * sizeof(uint64_t),
                 .swap_pages = swap_pages,
                 .swap_bytes = swap_pages * sizeof(uint64_t)},
                cache);
    ASSERT_NO_FATAL_FAILURE(run_sequences_through(pager, cache, context_pages, random)) << trial;
    ASSERT_EQ(pager.pages_used() + pager.pages_swapped(), 0);
    swaps += pager.total_swapped_out();
  }
  EXPECT_GT(swaps, 1000);
}

TEST(Pager, LendsOnlyFreePagesAndTakesThemBackBeforeAnyoneWaits) {
  NumberedCache cache;
  Pager pager({.capacity = {.pages = 3}, .kv_bytes = 3 * sizeof(uint64_t)}, cache);
  std::vector<Sequence> running;
  for (const int most_pages : {1, 2}) {
    Sequence sequence{.request = greedy(60, 1), .most_pages = most_pages};
    ASSERT_TRUE(pager.has_room(sequence, running));
    pager.fill(sequence);
    running.push_back(std::move(sequence));
  }
  pager.lend(running, 4);
  EXPECT_EQ(pager.pages_used(), 2);
  pager.lend(running, 5);
  EXPECT_THAT((std::array{running[0].pages_held(), running[1].pages_held()}), ElementsAre(2, 1));
  running[1].position = kPageTokens;
  pager.provide(running);
  EXPECT_THAT((std::array{running[0].pages_held(), running[1].pages_held()}), ElementsAre(1, 2));
}

class EngineTest : public DeviceTest {
 protected:
  Engine start(const EngineOptions& options) { return {device(), *pocket_gguf(), options}; }
};

TEST_P(EngineTest, EndsARequestForEachReason) {
  Engine engine = start({.context = 20});
  const auto counted = complete(engine, greedy(10, 5));
  EXPECT_EQ(counted->finish, Finish::kLength);
  EXPECT_EQ(counted->reply.size(), 5);
  EXPECT_EQ(counted->rounds, 4);

  const auto full = complete(engine, greedy(10, std::numeric_limits<int>::max()));
  EXPECT_EQ(full->finish, Finish::kContext);
  EXPECT_EQ(full->reply.size(), 10);

  Request stopping = greedy(10, 5);
  stopping.stop_tokens = {counted->reply[0].token};
  const auto stopped = complete(engine, stopping);
  EXPECT_EQ(stopped->finish, Finish::kStopToken);
  EXPECT_THAT(stopped->reply, ElementsAre(counted->reply[0]));

  const auto impatient = submit(engine, greedy(10, 5));
  impatient->patience = 2;
  drain(engine);
  EXPECT_EQ(impatient->finish, Finish::kCancelled);
  EXPECT_EQ(impatient->reply.size(), 2);

  const auto silent = complete(engine, greedy(20, 0));
  EXPECT_EQ(silent->finish, Finish::kLength);
  EXPECT_TRUE(silent->reply.empty() && silent->scored.empty());
  EXPECT_THROW(submit(engine, greedy(20, 1)), PromptTooLong);
  EXPECT_TRUE(engine.idle());
}

TEST_P(EngineTest, AdmitsInOrderAndCancelsWaitingAndRunningRequests) {
  Engine engine = start({.context = 64});
  std::array<std::shared_ptr<Recording>, 4> heard;
  std::array<Engine::RequestId, 4> ids{};
  for (size_t i = 0; i < heard.size(); ++i) {
    heard[i] = std::make_shared<Recording>();
    ids[i] = engine.submit(greedy(3, 4), heard[i]);
  }
  engine.step();
  engine.cancel(ids[1]);
  engine.cancel(ids[0]);
  engine.cancel(ids[0]);
  EXPECT_EQ(heard[0]->finish, Finish::kCancelled);
  EXPECT_EQ(heard[1]->finish, Finish::kCancelled);
  engine.step();
  EXPECT_TRUE(heard[1]->progress.empty() && heard[3]->progress.empty());
  EXPECT_EQ(heard[2]->reply, heard[0]->reply);
  drain(engine);
  EXPECT_EQ(heard[3]->finish, Finish::kLength);
}

TEST_P(EngineTest, APromptAdvancesInEveryStepBesideAReply) {
  Engine engine = start({.lanes = 2, .context = 256, .step_rows = 64});
  const auto replying = submit(engine, greedy(1, 100));
  engine.step();
  const auto reading = submit(engine, greedy(200, 1));
  for (int i = 0; i < 3; ++i) engine.step();
  EXPECT_THAT(reading->progress, ElementsAre(64, 128, 200));
  EXPECT_EQ(replying->reply.size(), 4);
}

TEST_P(EngineTest, ASwappedSequenceKeepsNewcomersOutUntilItIsCancelled) {
  Engine engine = start(
      {.lanes = 3, .context = 192, .kv_memory = 3 * kPocketPageBytes, .swap_memory = SIZE_MAX});
  submit(engine, greedy(62, 9));
  const auto swapped = std::make_shared<Recording>();
  const Engine::RequestId id = engine.submit(greedy(64, 9), swapped);
  for (int i = 0; i < 4; ++i) engine.step();
  submit(engine, greedy(1, 1));
  engine.step();
  EXPECT_THAT(engine.stats(), FieldsAre(1, 2, 1, 3, 1, 5, 126, 8, 1, 0, 0, _, _));
  engine.cancel(id);
  EXPECT_EQ(swapped->finish, Finish::kCancelled);
  engine.step();
  EXPECT_THAT(engine.stats(), FieldsAre(0, 1, 0, 2, 0, 6, 127, 10, 1, 0, 0, _, _));
}

TEST_P(EngineTest, ScoringAReplyGivesTheLogProbabilitiesThatItWasDrawnWith) {
  Engine engine = start({.context = 128});
  Request request = greedy(60, 8);
  request.sampling = {.seed = 5, .top_logprobs = 2};
  const auto drawn = complete(engine, request);
  for (const Draw& draw : drawn->reply) request.prompt.push_back(draw.token);
  request.score_prompt = true;
  const std::vector<Draw> scored = complete(engine, request)->scored;
  ASSERT_EQ(scored.size(), 67);
  if (!GetParam().cuda || GetParam().portable) {
    EXPECT_EQ(std::vector(scored.begin() + 59, scored.end()), drawn->reply);
    return;
  }
  // The tuned routes have a second arithmetic for prompts, which the first draw comes from too.
  EXPECT_EQ(scored[59], drawn->reply[0]);
  for (int i = 1; i < 8; ++i) EXPECT_NEAR(scored[59 + i].logprob, drawn->reply[i].logprob, 0.01);
}

TEST_P(EngineTest, AVanishingTemperatureOrTopPIsGreedy) {
  Engine engine = start({.context = 64});
  Request request = greedy(5, 6);
  const std::vector<Draw> likeliest = complete(engine, request)->reply;
  for (const Sampling& sampling : {Sampling{.temperature = 1e-44F}, Sampling{.top_p = 0}}) {
    request.sampling = sampling;
    EXPECT_EQ(complete(engine, request)->reply, likeliest);
  }
}

TEST_P(EngineTest, AStepAllocatesNothing) {
  Engine engine = start({.lanes = 2, .context = 256, .step_rows = 128});
  // The first time through, a back end may record a program for each size of step.
  for (const bool recorded : {false, true}) {
    Request sampled = greedy(60, 12);
    sampled.sampling = {.top_p = 0.9F, .presence_penalty = 1, .top_logprobs = 5};
    for (const auto& heard : {submit(engine, sampled), submit(engine, greedy(190, 4))}) {
      heard->progress.reserve(8);
      heard->reply.reserve(12);
    }
    engine.step();  // admits them
    const size_t before = allocations;
    drain(engine);
    EXPECT_TRUE(!recorded || allocations == before);
  }
}

TEST_P(EngineTest, AStepWithDraftsAllocatesNothing) {
  if (GetParam().cuda) GTEST_SKIP() << "each new size of round is recorded";
  Engine engine = start({.context = 128, .draft = {DrafterKind::kMtp}});
  const auto heard = submit(engine, greedy(60, 30));
  heard->reply.reserve(30);
  engine.step();
  const size_t before = allocations;
  drain(engine);
  EXPECT_EQ(allocations, before);
  EXPECT_GT(engine.stats().total_drafted_tokens, 0);
}

TEST_P(EngineTest, WeightsThatAreNotNumbersAreAnError) {
  const std::vector nans(512 * 256, std::numeric_limits<float>::quiet_NaN());
  for (const char* name : {"blk.1.attn_norm.weight", "blk.1.ffn_down.weight"}) {
    EditedCheckpoint corrupt(pocket_gguf());
    TensorInfo& info = corrupt.infos.at(name);
    info.type = DType::kF32;
    corrupt.replaced[name] = {info, std::as_bytes(std::span(nans)).first(info.size_bytes())};
    const auto answer = [&]() -> std::string {
      try {
        Engine engine(device(), corrupt, {.context = 64});
        return complete(engine, greedy(3, 1))->cause;
      } catch (const Error& refusal) {  // vectors are checked as they load
        return refusal.what();
      }
    };
    EXPECT_THAT(answer(), ::testing::HasSubstr("corrupt")) << name;
  }
}

TEST_P(EngineTest, ListsTheRouteOfEveryOp) {
  const Engine engine = start({.context = 64});
  std::map<std::string, int> counts;
  for (const OpRoute& each : engine.model().routes()) {
    EXPECT_FALSE(each.route.empty());
    counts[each.op] += each.count;
  }
  EXPECT_EQ(counts.size(), 10);
  EXPECT_EQ(counts["gated delta"], 3);
  EXPECT_EQ(counts["attention"], 1);
  EXPECT_EQ(counts["down"], 4);
}

LOCKSTEP_ON_EVERY_TARGET(EngineTest);

}  // namespace
}  // namespace lockstep::testing
