// Reads {"name": NAME, "arguments": {...}}.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "chat/tools/cursor.h"
#include "chat/tools/loose_json.h"
#include "chat/tools/types.h"

namespace lockstep {

// A short call is sent once it is whole, so that a broken one can still be text. One that breaks
// after it has begun is never whole: the rest of the reply goes into its arguments as it is.
class JsonCall {
 public:
  // The rules must outlive this.
  explicit JsonCall(const CallRules& rules);
  JsonCall(const JsonCall&) = delete;
  JsonCall& operator=(const JsonCall&) = delete;

  // Reads as far as it can. The cursor begins at the opening brace.
  CallStatus read(Cursor& in, ReplyPieces& out);
  bool begun() const { return begun_; }

 private:
  void on_member();
  void on_argument();
  bool in_arguments() const;
  void send_so_far(size_t least, ReplyPieces& out);
  CallStatus end(bool valid, ReplyPieces& out);
  void send(std::string_view arguments, ReplyPieces& out);

  const CallRules& rules_;
  const Signature* signature_;
  LooseJson json_;
  std::string name_;
  std::optional<std::string> arguments_;  // once they are whole
  size_t sent_ = 0;                       // of the arguments
  size_t typed_ = 0;                      // the number of the argument that takes_string_ is about
  bool takes_string_ = false;
  bool begun_ = false;
  bool strange_ = false;  // it has a member that no call has
  bool broken_ = false;
};

}  // namespace lockstep
