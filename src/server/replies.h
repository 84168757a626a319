// The replies to one HTTP request, on their way from the engine's thread to the handler's.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "chat/reply.h"

namespace lockstep::server {

// One of ReplyEvents' calls, or the lack of any text for a few seconds.
struct ReplyEvent {
  enum class Kind { kPromptToken, kToken, kReasoning, kAnswer, kEnd, kKeepAlive };

  Kind kind = Kind::kKeepAlive;
  int reply = 0;     // its index among the prepared requests
  Draw draw;         // kPromptToken, kToken
  std::string text;  // kReasoning, kAnswer
  ReplyEnd end;      // kEnd. The reason is never kCancelled or kFailed
};

// A reply's whole text, and its end.
struct Reply {
  std::string reasoning;
  std::string answer;
  ReplyEnd end;
};

// Destroying it cancels what has not ended.
class Replies {
 public:
  virtual ~Replies() = default;

  // Waits for an event; gives nothing once every reply has ended. Throws as Exchange::wait() does,
  // or an ApiError of status 500 if the engine failed a reply.
  virtual std::optional<ReplyEvent> next() = 0;

  // Waits until every reply has ended.
  std::vector<Reply> collect();
};

}  // namespace lockstep::server
