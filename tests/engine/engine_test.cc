// How requests are checked, queued, cut into steps and ended.
#include <cstdlib>
#include <limits>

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

using ::testing::ElementsAre;
using ::testing::FieldsAre;

Request greedy(int prompt_size, int max_tokens) {
  Random random(prompt_size);
  return {random_tokens(random, prompt_size), {.temperature = 0}, max_tokens};
}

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
  return FieldsAre(slot, position, ::testing::_, rows,
                   ::testing::SizeIs(divide_up(position + rows, kPageTokens)));
}

TEST(Scheduler, PutsRepliesFirstAndFillsTheStepWithChunksOnTheGrid) {
  std::vector<Sequence> running{{.request = greedy(500, 1), .slot = 0},
                                {.request = greedy(64, 9), .slot = 1, .position = 64, .last = 7},
                                {.request = greedy(100, 1), .slot = 2},
                                {.request = greedy(10, 1), .slot = 3}};
  Pool pages(32);
  Scheduler scheduler({.rows = 192, .outputs = 67, .slots = 4});
  const Step& step = scheduler.schedule(running, pages);
  EXPECT_THAT(step.lanes, ElementsAre(lane(1, 64, 1), lane(0, 0, 128), lane(3, 0, 10)));
  EXPECT_EQ(step.tokens[0], 7);
  EXPECT_THAT(step.outputs, ElementsAre(FieldsAre(0, 1, 65, Output::kDraw),
                                        FieldsAre(138, 3, 10, Output::kDraw)));
}

TEST(Scheduler, ScoresNoMoreRowsThanThereAreOutputs) {
  std::vector<Sequence> running{{.request = greedy(500, 0), .slot = 0, .position = 128},
                                {.request = greedy(1, 1), .slot = 1},
                                {.request = greedy(1, 1), .slot = 2}};
  running[0].request.score_prompt = true;
  Pool pages(32);
  Scheduler scheduler({.rows = 256, .outputs = 65, .slots = 3});
  const Step& step = scheduler.schedule(running, pages);
  EXPECT_THAT(step.lanes, ElementsAre(lane(0, 128, 64), lane(1, 0, 1)));
  ASSERT_EQ(step.outputs.size(), 65);
  EXPECT_THAT(step.outputs[63], FieldsAre(63, 0, 192, running[0].request.prompt[192]));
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

TEST_P(EngineTest, ScoringAReplyGivesTheLogProbabilitiesThatItWasDrawnWith) {
  Engine engine = start({.context = 128});
  Request request = greedy(60, 8);
  request.sampling = {.seed = 5, .top_logprobs = 2};
  const auto drawn = complete(engine, request);
  for (const Draw& draw : drawn->reply) request.prompt.push_back(draw.token);
  request.score_prompt = true;
  const std::vector<Draw> scored = complete(engine, request)->scored;
  ASSERT_EQ(scored.size(), 67);
  EXPECT_EQ(std::vector(scored.begin() + 59, scored.end()), drawn->reply);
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

TEST_P(EngineTest, WeightsThatAreNotNumbersAreAnError) {
  const std::vector nans(512 * 256, std::numeric_limits<float>::quiet_NaN());
  for (const char* name : {"blk.1.attn_norm.weight", "blk.1.ffn_down.weight"}) {
    EditedCheckpoint corrupt(pocket_gguf());
    TensorInfo& info = corrupt.infos.at(name);
    info.type = DType::kF32;
    corrupt.replaced[name] = {info, std::as_bytes(std::span(nans)).first(info.size_bytes())};
    const auto answer = [&] {
      Engine engine(device(), corrupt, {.context = 64});
      complete(engine, greedy(3, 1));
    };
    EXPECT_THAT(answer, fails_with("corrupt")) << name;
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
