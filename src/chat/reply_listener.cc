#include "chat/reply_listener.h"

#include <algorithm>
#include <exception>
#include <utility>

namespace lockstep {
namespace {

FinishReason reason_for(Finish reason) {
  switch (reason) {
    case Finish::kStopToken:
      return FinishReason::kStopToken;
    case Finish::kLength:
      return FinishReason::kLength;
    case Finish::kContext:
      return FinishReason::kContext;
    case Finish::kFailed:
      return FinishReason::kFailed;
    case Finish::kCancelled:
      break;
  }
  return FinishReason::kCancelled;
}

}  // namespace

ReplyListener::ReplyListener(const Tokenizer& tokenizer, const PreparedRequest& prepared,
                             ReplyEvents events)
    : tokenizer_(tokenizer),
      stop_tokens_(prepared.request.stop_tokens),
      prompt_size_(static_cast<int>(prepared.request.prompt.size())),
      message_starts_(prepared.message_starts),
      events_(std::move(events)),
      parser_(prepared.reasoning, prepared.stop_strings, prepared.calls),
      end_{.seed = prepared.request.sampling.seed} {}

void ReplyListener::on_start(const CacheReport& cache) {
  end_.cache = {cache};
  const auto next =
      std::ranges::upper_bound(message_starts_, cache.matched, {}, &MessageStart::token);
  if (cache.matched < prompt_size_ && next != message_starts_.begin()) {
    end_.cache.message = next[-1].message;
  }
  if (events_.on_start) events_.on_start(end_.cache);
}

void ReplyListener::on_prompt_progress(int tokens_read) {
  if (events_.on_prompt_progress) events_.on_prompt_progress(tokens_read);
}

void ReplyListener::on_prompt_token(const Draw& scored) {
  if (events_.on_prompt_token) events_.on_prompt_token(scored, tokenizer_.bytes(scored.token));
}

void ReplyListener::on_round(int drafted, int accepted) {
  end_.drafted += drafted;
  end_.accepted += accepted;
}

bool ReplyListener::on_token(const Draw& draw) {
  ++end_.tokens;
  const std::string_view bytes = tokenizer_.bytes(draw.token);
  if (events_.on_token) events_.on_token(draw, bytes);
  if (std::ranges::find(stop_tokens_, draw.token) != stop_tokens_.end()) return true;

  const bool was_answering = parser_.answering();
  send(parser_.push(bytes));
  if (parser_.reasoned() && !was_answering) end_.reasoning_tokens = end_.tokens;
  return !parser_.stop_string();
}

void ReplyListener::on_failure(std::string_view cause) {
  end_.reason = FinishReason::kFailed;
  end_.cause = cause;
}

void ReplyListener::on_finish(Finish reason, int rounds) {
  end_.reason = reason_for(reason);
  if (reason != Finish::kFailed) {
    send_rest(reason == Finish::kStopToken ? Ending::kStop : Ending::kCut);
  }
  end_.call_cut = parser_.in_call();
  end_.rounds = rounds;
  if (events_.on_end) events_.on_end(end_);
}

// The reply must get its end even if its last text cannot be sent.
void ReplyListener::send_rest(Ending ending) {
  try {
    send(parser_.finish(ending));
  } catch (const std::exception& error) {
    on_failure(error.what());
    return;
  }
  if (const auto& matched = parser_.stop_string()) {
    end_.reason = FinishReason::kStopString;
    end_.stop_string = *matched;
  }
}

void ReplyListener::send(const ReplyPieces& pieces) {
  for (const auto& [kind, text] : pieces) {
    switch (kind) {
      case ReplyPiece::Kind::kReasoning:
        tokens_at_reasoning_ = end_.tokens;
        if (events_.on_reasoning) events_.on_reasoning(text);
        break;
      case ReplyPiece::Kind::kAnswer:
        if (events_.on_answer) events_.on_answer(text);
        break;
      case ReplyPiece::Kind::kCall:
        // A call that took the place of </think> is no part of the reasoning.
        if (!parser_.answering()) {
          end_.reasoning_tokens = std::min(end_.reasoning_tokens, tokens_at_reasoning_);
        }
        ++end_.calls;
        if (events_.on_call) events_.on_call(text);
        break;
      case ReplyPiece::Kind::kArguments:
        if (events_.on_arguments) events_.on_arguments(text);
        break;
    }
  }
}

}  // namespace lockstep
