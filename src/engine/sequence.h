#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/request.h"
#include "engine/speculation/draft_tree.h"
#include "engine/speculation/lookup.h"

namespace lockstep {

// A request, and how far it has come.
struct Sequence {
  static constexpr int kNoPause = std::numeric_limits<int>::max();

  uint64_t id = 0;
  Request request;
  std::shared_ptr<Listener> listener;
  int most_pages = 0;     // that it can come to need
  int longest_reply = 0;  // within max_tokens and the context
  std::optional<Lookup> lookup;
  bool rereading = false;        // nobody asked for it: it enters a finished reply in the cache
  std::unique_ptr<Guide> guide;  // null if the reply is free

  int slot = 0;                  // once it is admitted
  std::vector<int32_t> pages;    // its first ones, which are in the pool
  std::vector<int32_t> swapped;  // where the rest lie in host memory, the last page first
  bool stalled = false;          // it lacks a page, and sits the step out

  int position = 0;          // the tokens that the model has read
  int pause_at = kNoPause;   // a chunk of the prompt ends here at the latest
  int awaited_at = 0;        // a queued sequence can start once it has come so far
  std::vector<Token> reply;  // the model has yet to read its last token
  DraftTree drafts;          // of its next round
  RowSet accepted = 0;       // in its last round
  int rounds = 0;
  std::optional<Finish> finish;
  std::string failure;  // the cause of Finish::kFailed

  int prompt_size() const { return static_cast<int>(request.prompt.size()); }
  int unread() const { return prompt_size() - position; }
  // Before it, or one that waits for it, can go on.
  int still_to_read() const { return awaited_at > position ? awaited_at - position : unread(); }
  bool reading_prompt() const { return unread() > 0; }
  int replied() const { return static_cast<int>(reply.size()); }
  int tokens_left() const { return longest_reply - replied(); }
  int pages_held() const { return static_cast<int>(pages.size() + swapped.size()); }
};

// Fails as check_request() does. Reserves all that the sequence will need, so that no step
// allocates. With DraftPlan::lookup it indexes the prompt.
Sequence make_sequence(Request request, std::shared_ptr<Listener> listener,
                       const RequestLimits& limits, bool lookup);

}  // namespace lockstep
