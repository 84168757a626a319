// POST /tokenize and /detokenize, under both llama.cpp's names for the fields and vLLM's.
#include "server/choices.h"
#include "server/requests.h"
#include "server/routes.h"
#include "server/translation.h"

namespace lockstep::server {
namespace {

std::vector<Token> encode_text(const Tokenizer& tokenizer, const Field& root) {
  const Field content = root["content"];
  const Field text = content ? content : root["prompt"];
  if (!text) text.refuse("is required, or else content or messages");
  const bool controls = root["parse_special"].boolean_or(false);
  std::vector<Token> tokens =
      tokenizer.encode(text.string(), controls ? Controls::kAsTokens : Controls::kAsText);

  // vLLM adds BOS unless told not to, and llama.cpp only when told to.
  const bool add = root["add_special"].boolean_or(root["add_special_tokens"].boolean_or(!content));
  const std::optional<Token> leading = tokenizer.leading_token();
  if (add && leading && (tokens.empty() || tokens.front() != *leading)) {
    tokens.insert(tokens.begin(), *leading);
  }
  return tokens;
}

std::vector<Token> encode_messages(const ChatModel& chat, const Field& root) {
  ChatRequest request;
  request.prompt = read_chat_conversation(root);
  return chat.prompt_tokens(request);
}

// A piece that is not whole characters is the array of its bytes.
JsonArray tokens_with_pieces(const Tokenizer& tokenizer, const std::vector<Token>& tokens) {
  JsonArray entries;
  for (const Token token : tokens) {
    const std::string_view bytes = tokenizer.bytes(token);
    entries.add(
        JsonObject{{"id", token},
                   {"piece", to_valid_utf8(bytes) == bytes ? Json(bytes) : byte_values(bytes)}});
  }
  return entries;
}

}  // namespace

void tokenize(const Service& service, Exchange& exchange) {
  const RequestBody body(exchange.body());
  const Field root = body.root();
  const Tokenizer& tokenizer = service.chat.tokenizer();
  const std::vector<Token> tokens =
      root["messages"] ? encode_messages(service.chat, root) : encode_text(tokenizer, root);

  JsonObject response = {{"count", tokens.size()}, {"max_model_len", service.limits.context}};
  const bool with_pieces = root["with_pieces"].boolean_or(false);
  response.add("tokens",
               with_pieces ? tokens_with_pieces(tokenizer, tokens) : JsonArray::of(tokens));
  if (root["return_token_strs"].boolean_or(false)) {
    JsonArray labels;
    for (const Token token : tokens) labels.add(token_label(tokenizer.bytes(token)));
    response.add("token_strs", labels);
  }
  exchange.respond(200, kJsonType, response.text());
}

void detokenize(const Service& service, Exchange& exchange) {
  const RequestBody body(exchange.body());
  const Field tokens = body.root()["tokens"];
  const Json text =
      service.chat.tokenizer().decode(read_tokens(tokens.required(), service.limits.vocabulary));
  exchange.respond(200, kJsonType, JsonObject{{"content", text}, {"prompt", text}}.text());
}

}  // namespace lockstep::server
