// The replies to one HTTP request, on their way from the engine's thread to the handler's.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "chat/reply.h"

namespace lockstep::server {

// One of ReplyEvents' calls, or the lack of any text for a few seconds.
struct ReplyEvent {
  enum class Kind {
    kStart,
    kPromptToken,
    kToken,
    kReasoning,
    kAnswer,
    kCall,
    kArguments,
    kEnd,
    kKeepAlive
  };

  Kind kind = Kind::kKeepAlive;
  int reply = 0;     // its index among the prepared requests
  Draw draw;         // kPromptToken, kToken
  std::string text;  // kReasoning, kAnswer, kArguments; the name of a kCall
  ReplyEnd end;      // kEnd. The reason is never kCancelled or kFailed. Its cache: kStart
};

// Whether a reply stopped short. One that ends inside a call did, whatever ended it: no client
// may take that call for whole.
bool is_cut(const ReplyEnd& end);

// A whole reply.
struct Reply {
  struct Part {
    ReplyEvent::Kind kind;  // kReasoning, kAnswer or kCall
    std::string name;       // of a call
    std::string text;       // or its arguments
  };

  std::vector<Part> parts;
  ReplyEnd end;
};

// Destroying it cancels what has not ended.
class Replies {
 public:
  virtual ~Replies() = default;

  // Waits for an event; gives nothing once every reply has ended. Throws as Exchange::wait() does,
  // or an ApiError of status 500 if the engine failed a reply.
  virtual std::optional<ReplyEvent> next() = 0;

  // Before next(): waits at most so long for the reply to get a lane, and throws as next() does.
  // Gives what the cache did for it, or all zeros if that is not known yet.
  virtual CacheUse await_start(std::chrono::milliseconds patience) = 0;

  // Waits until the reply has ended. There must be only one.
  Reply collect();
};

}  // namespace lockstep::server
