// Guides in the engine: they bind every token, and drafts and other lanes change nothing.
#include "engine/scrambled_guide.h"
#include "engine/support.h"
#include "engine/wrappers.h"
#include "support/targets.h"
#include "text/tokenizer.h"

namespace lockstep::testing {
namespace {

class GuideTest : public DeviceTest {
 protected:
  Request counting(float temperature) const {
    Request request{Tokenizer(*model).encode("1, 2, 3, 4, 1, 2, 3, 4, 1, 2,", Controls::kAsText),
                    {.temperature = temperature, .seed = 5, .top_logprobs = 2},
                    40};
    request.new_guide = scrambled_guides();
    return request;
  }

  std::unique_ptr<Checkpoint> model = pocket_gguf();
};

TEST_P(GuideTest, AGreedyReplyTakesTheLikeliestTokenThatIsAllowed) {
  Engine engine(device(), *model, {.context = 128});
  const auto heard = complete(engine, counting(0));
  ASSERT_EQ(heard->finish, Finish::kLength);
  ScrambledGuide guide;
  int diverted = 0;
  for (const Draw& draw : heard->reply) {
    // Two neighbours of the ranking may both be forbidden.
    const auto allowed = std::ranges::find_if(std::span(draw.top).first(2), [&](TokenValue each) {
      return guide.allows({}, each.token);
    });
    EXPECT_TRUE(guide.allows({}, draw.token));
    if (allowed != std::span(draw.top).first(2).end()) {
      EXPECT_EQ((TokenValue{draw.token, draw.logprob}), *allowed);
    }
    diverted += draw.token != draw.top[0].token ? 1 : 0;
    guide.append(draw.token);
  }
  EXPECT_GT(diverted, 0);
}

TEST_P(GuideTest, DraftsAndOtherLanesChangeNoBit) {
  using enum DrafterKind;
  Request free = counting(0);
  free.new_guide = nullptr;
  const std::vector<Request> requests = {counting(0), free, counting(1)};
  Engine plain(device(), *model, {.context = 128});
  const Heard alone = complete_all(plain, requests);
  const auto drafter = pocket_dflash2();
  for (const DraftOptions& draft :
       {DraftOptions{kLookup, nullptr, 8}, {kMtp, nullptr, 3, 4}, {kModel, drafter.get(), 6, 6}}) {
    Engine engine(device(), *model, {.lanes = 3, .context = 128, .draft = draft});
    const Heard heard = complete_all(engine, requests);
    for (size_t i = 0; i < heard.size(); ++i) expect_same(*heard[i], *alone[i]);
    EXPECT_GT(heard[0]->accepted, 0);
  }
}

struct IdleGuide : ScrambledGuide {
  bool restricts(std::span<const Token> /*path*/) override { return false; }
};

TEST_P(GuideTest, AStepHasMasksOnlyIfARowIsRestricted) {
  int masked = 0;
  WatchedDevice watched(device(), [&](const Step& step) { masked += step.masks != nullptr; });
  Engine engine(watched, *model, {.context = 128});
  Request request = counting(0);
  complete(engine, request);
  EXPECT_GT(std::exchange(masked, 0), 0);
  request.new_guide = [] { return std::make_unique<IdleGuide>(); };
  complete(engine, request);
  EXPECT_EQ(masked, 0);
}

// Fails on every mask after so many tokens, and on every mask that follows other tokens than these.
class BrittleGuide : public ScrambledGuide {
 public:
  BrittleGuide(std::span<const Draw> sound, int& failures) : sound_(sound), failures_(failures) {}

  void write_mask(std::span<const Token> path, TokenMask mask) override {
    if (path.size() >= sound_.size() ||
        !std::ranges::equal(path, sound_.first(path.size()), {}, {}, &Draw::token)) {
      ++failures_;
      fail("the grammar is tangled");
    }
    ScrambledGuide::write_mask(path, mask);
  }
  void append(Token token) override {
    ScrambledGuide::append(token);
    if (!sound_.empty()) sound_ = sound_.subspan(1);
  }

 private:
  std::span<const Draw> sound_;
  int& failures_;
};

TEST_P(GuideTest, AFailureCountsOnlyWhereTheReplyGoesAndTouchesNoOther) {
  Engine engine(device(), *model,
                {.lanes = 3, .context = 128, .draft = {DrafterKind::kMtp, nullptr, 3, 6}});
  std::vector<Request> requests(3, counting(0));
  const auto alone = complete(engine, requests[0]);
  const std::span<const Draw> sound = alone->reply;
  std::array<int, 2> failures{};
  requests[0].new_guide = [&] { return std::make_unique<BrittleGuide>(sound, failures[0]); };
  requests[1].new_guide = [&] {
    return std::make_unique<BrittleGuide>(sound.first(10), failures[1]);
  };
  const Heard heard = complete_all(engine, requests);
  EXPECT_GT(failures[0], 0);
  expect_same(*heard[0], *alone);
  EXPECT_EQ(heard[1]->finish, Finish::kFailed);
  EXPECT_EQ(heard[1]->cause, "the grammar is tangled");
  EXPECT_GE(heard[1]->reply.size(), 10);
  expect_same(*heard[2], *alone);
}

LOCKSTEP_ON_EVERY_TARGET(GuideTest);

}  // namespace
}  // namespace lockstep::testing
