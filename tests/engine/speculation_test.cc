// Drafts change nothing that a listener hears, but the number of rounds.
#include <cmath>
#include <cstdlib>
#include <map>

#include "backends/cpu/device.h"
#include "backends/cuda/device.h"
#include "engine/support.h"
#include "engine/wrappers.h"
#include "support/cards.h"
#include "support/targets.h"
#include "text/tokenizer.h"

namespace lockstep::testing {
namespace {

// What the steps of an engine held.
struct StepLog {
  explicit StepLog(Device& inner) : device(inner, [this](const Step& step) { note(step); }) {}

  void note(const Step& step) {
    for (const Lane& lane : step.lanes) {
      if (lane.replying) widest = std::max(widest, lane.rows);
      if (leaves_trunk(lane.accepted)) ++branches_accepted;
    }
  }

  WatchedDevice device;
  int widest = 0;
  int branches_accepted = 0;
};

class SpeculationTest : public DeviceTest {
 protected:
  Engine start(Device& on, int lanes, const DraftOptions& draft, int context = 128) {
    return {on,
            *target_,
            {.lanes = lanes, .context = context, .tokens = kPocketTokens, .draft = draft}};
  }

  Request request_for(std::string_view text, int max_tokens) {
    return {tokenizer_.encode(text, Controls::kAsTokens), {.temperature = 0}, max_tokens};
  }

  // Its reply goes on with the pattern, so that every drafter is often right.
  Request repetitive(int max_tokens) {
    return request_for("x = 1\ny = 2\nx = 1\ny = 2\nx = 1\ny = 2\nx = 1\n", max_tokens);
  }

  // Greedy and sampled, with and without penalties.
  std::vector<Request> varied_requests() {
    std::vector<Request> requests{
        repetitive(20), request_for("def add(self, other):\n", 12),
        request_for("import os\nimport sys\nimport os\nimport", 12),
        request_for("class Node:\n    def __init__(self, left, right):\n        self.", 12)};
    requests.reserve(8);
    for (size_t i = 0; i < 4; ++i) {
      requests.push_back(requests[i]);
      requests.back().sampling = {.temperature = 1, .top_k = i % 2 == 0 ? 0 : 20, .seed = i};
    }
    for (const size_t i : {2, 3, 5, 7}) {
      requests[i].sampling.repetition_penalty = 1.05F;
      requests[i].sampling.presence_penalty = 0.3F;
      requests[i].sampling.frequency_penalty = 0.2F;
    }
    for (Request& request : requests) request.sampling.top_logprobs = 2;
    return requests;
  }

  // Widths from 1 to 16 and trees, each with its own number of lanes, then the engine's choice.
  void check_every_shape(DraftOptions draft) {
    const std::vector<Request> requests = varied_requests();
    Engine plain_engine = start(device(), 1, {});
    const Heard plain = complete_all(plain_engine, requests);

    StepLog log(device());
    const auto check = [&](int width, int branches, int lanes) {
      SCOPED_TRACE(fmt::format("width {}, {} branches, {} lanes", width, branches, lanes));
      draft.width = width;
      draft.branches = branches;
      draft.lookup = (width + lanes) % 3 != 0;
      log.widest = 0;
      Engine engine = start(log.device, lanes, draft);
      const Heard heard = complete_all(engine, std::span(requests).first(lanes));
      for (int i = 0; i < lanes; ++i) expect_same(*heard[i], *plain[i]);
      EXPECT_EQ(engine.stats().total_accepted_tokens > 0, width != 1);
      EXPECT_TRUE(width == 0 || (log.widest >= width && log.widest <= width + branches));
    };
    constexpr std::array kLanes{2, 8, 7, 6, 5, 4, 3, 8, 2, 1, 1, 2, 1, 1, 1, 5};
    const bool slow = GetParam().portable && !GetParam().cuda;
    for (int width = 1; width <= kMaxTreeRows; ++width) {
      if (!slow || width == 9) check(width, 0, kLanes[width - 1]);
    }
    EXPECT_EQ(log.branches_accepted, 0);
    if (!slow) check(4, 12, 8);
    check(2, 3, 6);
    // The text has one guess for each place.
    EXPECT_EQ(log.branches_accepted > 0, draft.kind != DrafterKind::kLookup);
    check(0, 0, 1);
    if (!slow) check(0, 0, 8);
  }

  const std::unique_ptr<Checkpoint> target_ = pocket_gguf();
  const std::unique_ptr<Checkpoint> dflash2_ = pocket_dflash2();
  const Tokenizer tokenizer_{*target_};
};

TEST_P(SpeculationTest, LookupChangesNoBit) { check_every_shape({DrafterKind::kLookup}); }

TEST_P(SpeculationTest, MtpChangesNoBit) { check_every_shape({DrafterKind::kMtp}); }

TEST_P(SpeculationTest, DflashChangesNoBit) {
  const auto drafter = Checkpoint::open(pocket() / "dflash1");
  check_every_shape({DrafterKind::kModel, drafter.get()});
}

TEST_P(SpeculationTest, Dflash2ChangesNoBit) {
  check_every_shape({DrafterKind::kModel, dflash2_.get()});
}

TEST_P(SpeculationTest, AReplyEndsInsideABlockAsItWouldWithoutDrafts) {
  const Request whole = repetitive(100);
  const int context = static_cast<int>(whole.prompt.size()) + 20;
  Engine plain = start(device(), 1, {}, context);
  const auto reference = complete(plain, whole);
  ASSERT_EQ(reference->finish, Finish::kContext);

  for (const DrafterKind kind : {DrafterKind::kLookup, DrafterKind::kMtp, DrafterKind::kModel}) {
    Engine engine = start(device(), 1, {kind, dflash2_.get(), 8}, context);
    const auto check = [&](const Request& request, size_t patience) {
      std::array heard{std::make_shared<Recording>(), std::make_shared<Recording>()};
      for (const int i : {0, 1}) {
        heard[i]->patience = patience;
        (i == 0 ? engine : plain).submit(request, heard[i]);
        drain(i == 0 ? engine : plain);
      }
      expect_same(*heard[0], *heard[1]);
      EXPECT_EQ(heard[0]->accepted > 0, heard[0]->reply.size() > 2);
    };
    check(whole, SIZE_MAX);
    check(whole, 4);
    for (const int max_tokens : {1, 2, 3}) check(repetitive(max_tokens), SIZE_MAX);
    Request stopped = whole;
    stopped.stop_tokens = {reference->reply[2].token};
    check(stopped, SIZE_MAX);
  }
}

TEST_P(SpeculationTest, ForcedDrawsFixTheAcceptedLength) {
  for (const int width : {6, 0}) {
    for (const int forced : {0, 3}) {
      SCOPED_TRACE(fmt::format("width {}, {} forced", width, forced));
      Engine engine =
          start(device(), 2, {DrafterKind::kModel, dflash2_.get(), width, 0, true, forced});
      for (const auto& heard : complete_all(engine, std::array{repetitive(21), greedy(5, 21)})) {
        EXPECT_EQ(heard->reply.size(), 21);
        EXPECT_LE(heard->accepted, forced * heard->rounds);
        EXPECT_TRUE(width == 0 || heard->rounds == 20 / (forced + 1)) << heard->rounds;
      }
      EXPECT_GT(engine.stats().total_drafted_tokens, 0);
      EXPECT_EQ(engine.stats().total_accepted_tokens > 0, forced > 0);
    }
  }
}

TEST_P(SpeculationTest, PhasesAreTimedOnlyWhereTheyRun) {
  for (const DrafterKind kind : {DrafterKind::kOff, DrafterKind::kLookup, DrafterKind::kAuto}) {
    Engine engine = start(device(), 1, {.kind = kind, .width = 4});
    submit(engine, repetitive(20));
    engine.step();
    const PhaseSeconds seconds = engine.stats().last_step;
    EXPECT_EQ(seconds.verify > 0, kind != DrafterKind::kOff);
    EXPECT_EQ(seconds.commit > 0, kind == DrafterKind::kAuto);
    EXPECT_EQ(seconds.draft > 0, kind == DrafterKind::kAuto);
    EXPECT_EQ(engine.drafter() != nullptr, engine.drafter_kind() == DrafterKind::kMtp);
  }
}

// The chance of each reply at top_k 2, from the log-probabilities of prompts read without drafts.
void add_chances(Engine& plain, const Request& request, const std::vector<Token>& reply,
                 double chance, std::map<std::vector<Token>, double>& chances) {
  if (std::ssize(reply) == request.max_tokens) {
    chances[reply] = chance;
    return;
  }
  Request next{request.prompt, {.temperature = 0, .top_logprobs = 2}, 1};
  next.prompt.insert(next.prompt.end(), reply.begin(), reply.end());
  const auto top = complete(plain, next)->reply.at(0).top;
  for (const int i : {0, 1}) {
    const double odds = std::exp((top[1 - i].value - top[i].value) / request.sampling.temperature);
    std::vector<Token> longer = reply;
    longer.push_back(top[i].token);
    add_chances(plain, request, longer, chance / (1 + odds), chances);
  }
}

TEST_P(SpeculationTest, LargeSamplesFollowTheTargetsDistribution) {
  constexpr int kSamples = 400;
  Request request = request_for("def", 4);
  request.sampling = {.temperature = 4, .top_k = 2};
  Engine plain = start(device(), 1, {});
  std::map<std::vector<Token>, double> chances;
  add_chances(plain, request, {}, 1, chances);

  Engine engine = start(device(), 8, {DrafterKind::kMtp, nullptr, 3, 1});
  std::vector<Request> requests(kSamples, request);
  for (int i = 0; i < kSamples; ++i) requests[i].sampling.seed = i;
  std::map<std::vector<Token>, int> counts;
  for (const auto& heard : complete_all(engine, requests)) {
    std::vector<Token> reply(heard->reply.size());
    std::ranges::transform(heard->reply, reply.begin(), &Draw::token);
    ASSERT_TRUE(chances.contains(reply));
    ++counts[reply];
  }
  double statistic = 0;
  for (const auto& [reply, chance] : chances) {
    ASSERT_GT(kSamples * chance, 3);
    statistic += std::pow(counts[reply] - kSamples * chance, 2) / (kSamples * chance);
  }
  EXPECT_LT(statistic, 37.7);  // chi-squared with 15 degrees of freedom, at 0.999
  EXPECT_GT(engine.stats().total_accepted_tokens, kSamples / 2);
  EXPECT_LT(engine.stats().total_accepted_tokens, engine.stats().total_drafted_tokens);
}

LOCKSTEP_ON_EVERY_TARGET(SpeculationTest);

// Random weights agree on nothing, so a bias leaves the reply three tokens to choose from. Then the
// text's guesses are often right, and beside a drafter's chain they are branches.
Request confined(int lane) {
  Request request = greedy(48 + lane % 3 * 7, 12);
  request.sampling = {.temperature = lane % 2 == 0 ? 0.0F : 1.0F,
                      .logit_bias = {{1, 100}, {2, 100}, {3, 100}},
                      .seed = static_cast<uint64_t>(lane)};
  for (Token& token : request.prompt) token = 1 + token % 3;
  return request;
}

// A race shows only now and then, and some only where a matrix keeps the whole device busy.
TEST(FullSize, RepeatsWithDraftsGiveWhatNoDraftsGive) {
  const char* path = std::getenv("TEST_MODEL");
  if (path == nullptr) GTEST_SKIP() << "TEST_MODEL names no GGUF file";
  const auto device =
      cuda::why_unavailable() ? cpu::open_device({}) : cuda::open_device(as_test_card({}));
  const auto target = Checkpoint::open(path);
  const char* drafter_path = std::getenv("TEST_DRAFTER");
  const auto drafter = drafter_path != nullptr ? Checkpoint::open(drafter_path) : nullptr;

  std::vector<Request> requests(16);
  for (int lane = 0; lane < 16; ++lane) requests[lane] = confined(lane);
  EngineOptions options{.lanes = 16, .context = 128};
  const Heard plain = [&] {
    Engine engine(*device, *target, options);
    return complete_all(engine, requests);
  }();

  options.draft = {drafter ? DrafterKind::kModel : DrafterKind::kAuto, drafter.get(), 4, 12};
  StepLog log(*device);
  Engine engine(log.device, *target, options);
  for (const auto& [lanes, repeats] : {std::pair{1, 100}, {4, 40}, {16, 10}}) {
    for (int repeat = 0; repeat < repeats && !HasFailure(); ++repeat) {
      SCOPED_TRACE(fmt::format("repeat {} of {} lanes", repeat, lanes));
      const int first = repeat * lanes % 16;
      const Heard heard = complete_all(engine, std::span(requests).subspan(first, lanes));
      for (int i = 0; i < lanes; ++i) expect_same(*heard[i], *plain[first + i]);
    }
  }
  const EngineStats stats = engine.stats();
  fmt::print("{}: {} steps, {} of {} drafts accepted, {} paths off the trunk\n", device->name(),
             stats.total_steps, stats.total_accepted_tokens, stats.total_drafted_tokens,
             log.branches_accepted);
  EXPECT_GT(stats.total_accepted_tokens, 0);
  EXPECT_TRUE(engine.drafter() == nullptr || log.branches_accepted > 0);
}

}  // namespace
}  // namespace lockstep::testing
