#include "server/replies.h"

#include <utility>

namespace lockstep::server {

std::vector<Reply> Replies::collect() {
  using Kind = ReplyEvent::Kind;
  std::vector<Reply> replies;
  while (std::optional<ReplyEvent> event = next()) {
    if (std::cmp_greater_equal(event->reply, replies.size())) replies.resize(event->reply + 1);
    Reply& reply = replies[event->reply];
    switch (event->kind) {
      case Kind::kReasoning:
        reply.reasoning += event->text;
        break;
      case Kind::kAnswer:
        reply.answer += event->text;
        break;
      case Kind::kEnd:
        reply.end = std::move(event->end);
        break;
      case Kind::kPromptToken:
      case Kind::kToken:
      case Kind::kKeepAlive:
        break;
    }
  }
  return replies;
}

}  // namespace lockstep::server
