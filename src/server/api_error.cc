#include "server/api_error.h"

#include <exception>
#include <string_view>
#include <typeinfo>

#include "base/log.h"
#include "engine/runner.h"
#include "server/http/exchange.h"
#include "server/json.h"

namespace lockstep::server {
namespace {

struct StatusNames {
  const char* anthropic_type;
  const char* openai_code;  // unless the error has its own
};

StatusNames names_of(int status) {
  switch (status) {
    case 401:
      return {"authentication_error", "invalid_api_key"};
    case 403:
      return {"permission_error", "permission_denied"};
    case 404:
      return {"not_found_error", "not_found"};
    case 413:
      return {"request_too_large", "request_too_large"};
    case 500:
      return {"api_error", "server_error"};
    case 503:
    case 529:
      return {"overloaded_error", "server_is_overloaded"};
    default:
      return {"invalid_request_error", "invalid_request"};
  }
}

// Clients match these words, and then shorten their history.
ApiError overflow(const PromptTooLong& error, Dialect dialect) {
  const size_t tokens = error.prompt_tokens();
  if (dialect == Dialect::kAnthropic) {
    const int most = error.context() - 1;  // the reply needs a token
    return {400, fmt::format("prompt is too long: {} tokens > {} maximum", tokens, most)};
  }
  return {400,
          fmt::format("This model's maximum context length is {} tokens, the reply included. "
                      "However, the prompt has {} tokens.",
                      error.context(), tokens),
          "", "context_length_exceeded"};
}

ApiError classify_current(Dialect dialect) {
  try {
    throw;
  } catch (const ClientGone&) {
    throw;
  } catch (const ApiError& error) {
    return error;
  } catch (const PromptTooLong& error) {
    return overflow(error, dialect);
  } catch (const Overloaded& error) {
    return {dialect == Dialect::kAnthropic ? 529 : 503, error.what()};
  } catch (const Error& error) {
    return {400, error.what()};
  } catch (const std::exception& error) {
    // The message may quote the request, so only the client gets it.
    log::error("a request failed with an exception of type {}", typeid(error).name());
    return {500, fmt::format("the server failed: {}", error.what())};
  }
}

}  // namespace

ErrorReply current_error(Dialect dialect) {
  const ApiError error = classify_current(dialect);
  const StatusNames names = names_of(error.status());
  ErrorReply reply;
  reply.status = error.status();
  reply.code = error.code().empty() ? names.openai_code : error.code();
  reply.message = error.what();
  if (dialect == Dialect::kAnthropic) {
    const JsonObject cause{{"type", names.anthropic_type}, {"message", reply.message}};
    reply.body = JsonObject{{"type", "error"}, {"error", cause}}.text();
  } else {
    const JsonObject cause{{"message", reply.message},
                           {"type", reply.status >= 500 ? "server_error" : "invalid_request_error"},
                           {"param", error.field().empty() ? Json() : Json(error.field())},
                           {"code", reply.code}};
    reply.body = JsonObject().add("error", cause).text();
  }
  return reply;
}

}  // namespace lockstep::server
