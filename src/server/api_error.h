#pragma once

#include <string>
#include <utility>

#include "base/error.h"

namespace lockstep::server {

// A refusal or a failure, before it takes the shape of one API.
class ApiError : public Error {
 public:
  ApiError(int status, const std::string& message, std::string field = {}, std::string code = {})
      : Error(message), status_(status), field_(std::move(field)), code_(std::move(code)) {}

  int status() const { return status_; }
  const std::string& field() const { return field_; }  // such as "messages[2].content"
  const std::string& code() const { return code_; }    // OpenAI's, such as "invalid_api_key"

 private:
  int status_;
  std::string field_;
  std::string code_;
};

enum class Dialect { kOpenAi, kAnthropic };

struct ErrorReply {
  int status = 0;
  std::string code;  // OpenAI's
  std::string message;
  std::string body;  // JSON, on one line
};

// The exception being handled, in the API's own shape and in the words that its clients recognise:
// ApiError as it says; PromptTooLong and any other Error as 400; Overloaded as 503, or 529 for
// Anthropic; the rest as 500, logged. ClientGone is thrown again.
ErrorReply current_error(Dialect dialect);

}  // namespace lockstep::server
