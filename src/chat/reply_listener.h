#pragma once

#include <vector>

#include "chat/chat_model.h"
#include "chat/reply.h"
#include "chat/reply_parser.h"
#include "engine/request.h"
#include "text/tokenizer.h"

namespace lockstep {

// Turns the engine's calls into a reply's events, and ends the request at a stop string.
class ReplyListener final : public Listener {
 public:
  // The tokenizer must outlive this.
  ReplyListener(const Tokenizer& tokenizer, const PreparedRequest& prepared, ReplyEvents events);

  void on_start(const CacheReport& cache) override;
  void on_prompt_progress(int tokens_read) override;
  void on_prompt_token(const Draw& scored) override;
  void on_round(int drafted, int accepted) override;
  bool on_token(const Draw& draw) override;
  void on_failure(std::string_view cause) override;
  void on_finish(Finish reason, int rounds) override;

 private:
  void send_rest(Ending ending);
  void send(const ReplyPieces& pieces);

  const Tokenizer& tokenizer_;
  std::vector<Token> stop_tokens_;
  int prompt_size_;
  std::vector<MessageStart> message_starts_;
  ReplyEvents events_;
  ReplyParser parser_;
  ReplyEnd end_;
  int tokens_at_reasoning_ = 0;  // when the last of it was sent
};

}  // namespace lockstep
