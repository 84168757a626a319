#include "chat/reply_listener.h"

#include <gmock/gmock.h>

#include "chat/parsed_reply.h"

namespace lockstep {
namespace {

TEST(ReplyListener, ReportsCalls) {
  const Tokenizer tokenizer(*Checkpoint::open(LOCKSTEP_TEST_DATA "/pocket/pocket-IQ4_XS.gguf"));
  const auto hear = [&](const std::string& reply, Finish finish) {
    std::pair<std::string, ReplyEnd> heard;
    const auto note = [&](std::string_view text) { heard.first += text; };
    ReplyListener listener(tokenizer, {.reasoning = Reasoning::kOpen, .calls = Reading().rules},
                           {.on_call = note,
                            .on_arguments = note,
                            .on_end = [&](const ReplyEnd& end) { heard.second = end; }});
    for (const Token token : tokenizer.encode(reply, Controls::kAsTokens)) {
      listener.on_token({.token = token});
    }
    listener.on_finish(finish, 1);
    return heard;
  };
  const std::string calls = tagged_call({}) + "\n<tool_call>\n<function=f>\n<parameter=a>\nx";

  const auto [whole, stopped] = hear("1\n" + calls, Finish::kStopToken);
  EXPECT_EQ(whole, R"(f{}f{"a":"x"})");
  EXPECT_EQ(std::tuple(stopped.calls, stopped.call_cut, stopped.reasoning_tokens),
            std::tuple(2, false, 1));
  for (const Finish finish : {Finish::kLength, Finish::kContext, Finish::kFailed}) {
    const auto [part, cut] = hear("1</think>" + calls, finish);
    EXPECT_EQ(part, R"(f{}f{"a":"x)");
    EXPECT_EQ(std::tuple(cut.calls, cut.call_cut, cut.reasoning_tokens), std::tuple(2, true, 2));
  }
}

TEST(ReplyListener, NamesTheMessageThatFirstDiffered) {
  const ChatModel model(*Checkpoint::open(LOCKSTEP_TEST_DATA "/pocket/pocket-IQ4_XS.gguf"));
  const Conversation conversation = {.messages = {{.role = "system", .content = "A", .index = -1},
                                                  {.role = "user", .content = "B", .index = 7},
                                                  {.role = "assistant", .content = "C"}}};
  const PreparedRequest prepared = model.prepare({.prompt = conversation, .cache_scope = "mine"});
  EXPECT_EQ(prepared.request.cache.scope, "mine");
  const auto message_at = [&](int matched) {
    CacheUse started;
    CacheUse ended;
    const auto listener =
        model.listener(prepared, {.on_start = [&](const CacheUse& use) { started = use; },
                                  .on_end = [&](const ReplyEnd& end) { ended = end.cache; }});
    listener->on_start({.reused = 64, .matched = matched});
    listener->on_finish(Finish::kLength, 0);
    EXPECT_EQ(std::tuple(ended.reused, ended.matched, ended.message),
              std::tuple(64, matched, started.message));
    return started.message;
  };
  const std::vector<int>& turns = prepared.request.cache.turns;
  ASSERT_EQ(turns.size(), 3);
  EXPECT_EQ(message_at(turns[0] - 1), std::nullopt);
  EXPECT_EQ(message_at(turns[0]), 7);
  EXPECT_EQ(message_at(turns[1] - 1), 7);
  EXPECT_EQ(message_at(turns[1]), 2);
  EXPECT_EQ(message_at(static_cast<int>(prepared.request.prompt.size())), std::nullopt);
}

}  // namespace
}  // namespace lockstep
