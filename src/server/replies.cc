#include "server/replies.h"

#include <utility>

namespace lockstep::server {

bool is_cut(const ReplyEnd& end) {
  return end.call_cut || end.reason == FinishReason::kLength ||
         end.reason == FinishReason::kContext;
}

Reply Replies::collect() {
  using Kind = ReplyEvent::Kind;
  Reply reply;
  std::vector<Reply::Part>& parts = reply.parts;
  while (std::optional<ReplyEvent> event = next()) {
    switch (event->kind) {
      case Kind::kReasoning:
      case Kind::kAnswer:
        if (parts.empty() || parts.back().kind != event->kind) parts.push_back({event->kind});
        [[fallthrough]];
      case Kind::kArguments:
        parts.back().text += event->text;
        break;
      case Kind::kCall:
        parts.push_back({Kind::kCall, std::move(event->text)});
        break;
      case Kind::kEnd:
        reply.end = std::move(event->end);
        break;
      case Kind::kStart:
      case Kind::kPromptToken:
      case Kind::kToken:
      case Kind::kKeepAlive:
        break;
    }
  }
  return reply;
}

}  // namespace lockstep::server
