#pragma once

#include <optional>
#include <string_view>

#include "chat/chat_model.h"
#include "cli/reports.h"
#include "cli/terminal.h"

namespace lockstep::cli {

// One reply, shown as it comes: the answer on standard output, and thinking on standard error if
// that is a terminal. Under --json it is only recorded.
class Generation {
 public:
  // Submits the request. If the engine refuses it, nothing has been shown or changed.
  Generation(const Settings& settings, Engine& engine, const ChatModel& model,
             const PreparedRequest& prepared);

  // Steps the engine until the reply ends, or Ctrl-C ends it.
  RunReport finish(Interrupts& interrupts);

 private:
  ReplyEvents events();
  void on_prompt_progress(int position);
  void on_token(const Draw& draw);
  void on_reasoning(std::string_view text);
  void on_answer(std::string_view text);
  void end_thinking();
  void end_answer();

  Engine& engine_;
  const bool shows_answer_;
  const bool shows_thinking_;
  const bool to_terminal_ = is_terminal(Stream::kOutput);
  bool thinking_ = false;
  int reused_ = 0;  // tokens of the prompt
  StatusLine status_;
  Stopwatch watch_;
  RunReport report_;
  Engine::RequestId id_ = 0;
};

}  // namespace lockstep::cli
