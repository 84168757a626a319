// The pocket model's replies under guides.
#include "backends/cpu/device.h"
#include "chat/guide_support.h"
#include "engine/engine.h"
#include "support/data.h"

namespace lockstep::testing {
namespace {

using Mode = ToolChoice::Mode;

class GuidedReplies : public ::testing::Test {
 protected:
  // All at once, as far as the lanes go.
  std::vector<Parsed> run(const std::vector<ChatRequest>& requests, int lanes = 1,
                          const DraftOptions& draft = {}) {
    Engine engine(
        *device_, *checkpoint_,
        {.lanes = lanes, .context = 640, .tokens = model_.tokenizer().size(), .draft = draft});
    std::vector<Parsed> replies(requests.size());
    for (size_t i = 0; i < requests.size(); ++i) {
      const PreparedRequest prepared = model_.prepare(requests[i]);
      engine.submit(prepared.request, model_.listener(prepared, replies[i].events()));
    }
    while (!engine.idle()) engine.step();
    return replies;
  }

  static ChatRequest asking(const Wishes& wishes, float temperature = 0) {
    ChatRequest request = request_for(wishes);
    request.sampling.temperature = temperature;
    request.seed = 1;
    request.max_tokens = 120;
    return request;
  }

  static std::vector<ChatRequest> three_kinds(float temperature) {
    const std::string weather = "What is the weather in Oslo?";
    const std::vector<Tool> tools = {tool("get_weather", "{}"), tool("go", kPlaceSchema)};
    return {asking({.budget = 2}, temperature),
            asking({.budget = 30, .schema = kPlaceSchema}, temperature),
            asking({.budget = 30,
                    .tools = tools,
                    .choice = {Mode::kRequired, {"go"}, true},
                    .question = weather},
                   temperature)};
  }

 private:
  std::unique_ptr<Checkpoint> checkpoint_ = Checkpoint::open(pocket() / "pocket-IQ4_XS.gguf");
  std::unique_ptr<Device> device_ = cpu::open_device({});
  ChatModel model_{*checkpoint_};
};

TEST_F(GuidedReplies, KeepToTheBudgetTheSchemaAndTheChoice) {
  const std::vector<Parsed> replies = run(three_kinds(0));
  EXPECT_THAT(replies[0].reasoning, ::testing::EndsWith("so I answer now."));
  EXPECT_NE(replies[0].answer, "");
  expect_place(replies[1].answer);
  ASSERT_EQ(replies[2].calls.size(), 1U);
  EXPECT_EQ(replies[2].calls[0].name, "go");
  expect_place(replies[2].calls[0].arguments);
  EXPECT_EQ(replies[2].end.reason, FinishReason::kStopToken);
}

TEST_F(GuidedReplies, AreTheFreeOnesWhereTheModelComplies) {
  const auto lights = [](bool strict) {
    const char* schema = R"({"type": "object", "properties": {"room": {"type": "string"}, )"
                         R"("on": {"type": "boolean"}}, "required": ["room", "on"]})";
    return asking(
        {.tools = {tool("set_light", schema, strict)}, .question = "Turn off the kitchen light."});
  };
  const std::vector<Parsed> replies = run({lights(false), lights(true)});
  EXPECT_EQ(replies[0].calls.size(), 1U);
  EXPECT_TRUE(replies[0].draws == replies[1].draws);
}

TEST_F(GuidedReplies, AreTheSameWithDraftsAndInABatch) {
  std::vector<ChatRequest> requests = three_kinds(0);
  for (const ChatRequest& sampled : three_kinds(1)) requests.push_back(sampled);
  requests.push_back(asking({}));
  const std::vector<Parsed> alone = run(requests);
  for (const DrafterKind kind : {DrafterKind::kLookup, DrafterKind::kMtp}) {
    const std::vector<Parsed> drafted = run(requests, 4, {.kind = kind, .width = 4, .branches = 2});
    int accepted = 0;
    for (size_t i = 0; i < requests.size(); ++i) {
      EXPECT_NE(drafted[i].end.reason, FinishReason::kFailed) << drafted[i].end.cause;
      EXPECT_TRUE(drafted[i].draws == alone[i].draws) << i;
      if (i + 1 < requests.size()) accepted += drafted[i].end.accepted;
    }
    EXPECT_GT(accepted, 0);
  }
}

}  // namespace
}  // namespace lockstep::testing
