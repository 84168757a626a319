// The input is a request's body. It goes to every API's decoder, and is refused if all refuse it.
#include <algorithm>

#include "server/api_error.h"
#include "server/requests.h"
#include "support.h"

namespace lockstep::fuzz {
namespace {

constexpr int kVocabulary = 2048;

void check_conversation(const Conversation& conversation) {
  check(!conversation.messages.empty(), "there is a message");
  for (const Message& message : conversation.messages) {
    check(is_utf8(message.content) && is_utf8(message.reasoning), "a message is UTF-8");
    for (const ToolCall& call : message.calls) {
      check(is_utf8(call.name) && is_utf8(call.arguments), "a call is UTF-8");
    }
  }
  check(conversation.variables.empty() || is_json_object(conversation.variables),
        "the variables are a JSON object");
  const std::vector<Tool>& tools = conversation.tools;
  for (const Tool& tool : tools) {
    check(is_json_object(tool.definition) && (tool.parameters.empty() || is_json(tool.parameters)),
          "a tool is JSON");
  }
  for (const std::string& name : conversation.tool_choice.names) {
    check(std::ranges::count(tools, name, &Tool::name) == 1, "a chosen name is that of one tool");
  }
}

void check_request(const ChatRequest& request) {
  check_conversation(std::get<Conversation>(request.prompt));
  check(!request.schema || is_json(*request.schema), "the schema is JSON");
  for (const TokenValue& bias : request.sampling.logit_bias) {
    check(bias.token >= 0 && bias.token < kVocabulary, "a biased token is in the vocabulary");
  }
}

}  // namespace

void run(std::string_view input) {
  using namespace server;
  const RequestBody body(input);
  std::string refusals;
  bool accepted = false;
  for (const auto decode : {read_chat_request, read_responses_request, read_messages_request}) {
    try {
      check_request(decode(body.root(), kVocabulary));
      accepted = true;
    } catch (const ApiError& error) {
      check(error.status() == 400, "a refusal has status 400");
      refusals += fmt::format(" {}.", error.what());
    }
  }
  if (!accepted) fail("no API takes it:{}", refusals);
}

}  // namespace lockstep::fuzz
