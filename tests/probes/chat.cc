// probe_chat MODEL reads a JSON array of requests from standard input, and prints their results:
//
//   {"text", "controls"}                   -> {"ids", "decoded"}
//   {"raw"}                                -> {"ids", "text"}
//   {"messages", "tools"?, "thinking"?, "continue"?, "variables"?}
//                                          -> {"ids", "text"} or {"refusal"}
//   the same with "layout"                 -> {"ids", "text", "turns", "anchors", "starts"}
//   {"ids"}                                -> {"decoded"}
#include <exception>
#include <iostream>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "chat/chat_model.h"

namespace lockstep {
namespace {

using Json = nlohmann::ordered_json;

Conversation conversation_of(const Json& request) {
  Conversation conversation;
  for (const Json& message : request.at("messages")) {
    std::vector<ToolCall> calls;
    for (const Json& call : message.value("tool_calls", Json::array())) {
      const Json& function = call.at("function");
      const Json& arguments = function.at("arguments");
      calls.push_back({call.value("id", ""), function.at("name"),
                       arguments.is_string() ? arguments.get<std::string>() : arguments.dump()});
    }
    conversation.messages.push_back({message.at("role"), message.at("content"),
                                     message.value("reasoning_content", ""), std::move(calls),
                                     message.value("tool_call_id", "")});
  }
  for (const Json& tool : request.value("tools", Json::array())) {
    conversation.tools.push_back({tool.at("function").at("name"), tool.dump()});
  }
  conversation.continue_last = request.value("continue", false);
  if (request.contains("thinking")) conversation.thinking = request.at("thinking").get<bool>();
  if (request.contains("variables")) conversation.variables = request.at("variables").dump();
  return conversation;
}

Json answer(const ChatModel& model, const Json& request) {
  const Tokenizer& tokenizer = model.tokenizer();
  if (request.contains("ids")) {
    return {{"decoded", tokenizer.decode(request.at("ids").get<std::vector<Token>>())}};
  }
  if (request.contains("text")) {
    const auto ids = tokenizer.encode(
        request.at("text").get<std::string>(),
        request.at("controls").get<bool>() ? Controls::kAsTokens : Controls::kAsText);
    return {{"ids", ids}, {"decoded", tokenizer.decode(ids)}};
  }
  try {
    const PreparedRequest prepared = request.contains("raw")
                                         ? model.prepare({.prompt = RawText{request.at("raw")}})
                                         : model.prepare({.prompt = conversation_of(request)});
    Json result = {{"ids", prepared.request.prompt}, {"text", prepared.text}};
    if (request.contains("layout")) {
      result["turns"] = prepared.request.cache.turns;
      result["anchors"] = prepared.request.cache.anchors;
      for (const auto& [token, message] : prepared.message_starts) {
        result["starts"].push_back({token, message.value_or(-1)});
      }
    }
    return result;
  } catch (const Error& error) {
    return {{"refusal", error.what()}};
  }
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  using namespace lockstep;
  if (argc != 2) return 2;
  try {
    const ChatModel model(*Checkpoint::open(argv[1]));
    Json results = Json::array();
    for (const Json& request : Json::parse(std::cin)) results.push_back(answer(model, request));
    std::cout << results << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
