#pragma once

#include <cstdint>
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
  uint64_t id = 0;
  Request request;
  std::shared_ptr<Listener> listener;
  int most_pages = 0;     // that it can come to need
  int longest_reply = 0;  // within max_tokens and the context
  std::optional<Lookup> lookup;
  std::unique_ptr<Guide> guide;  // null if the reply is free

  int slot = 0;                  // once it is admitted
  std::vector<int32_t> pages;    // its first ones, which are in the pool
  std::vector<int32_t> swapped;  // where the rest lie in host memory, the last page first
  bool stalled = false;          // it lacks a page, and sits the step out

  int position = 0;  // the tokens that the model has read
  int replied = 0;
  Token last = 0;       // of the reply; the model has yet to read it
  DraftTree drafts;     // of its next round
  RowSet accepted = 0;  // in its last round
  int rounds = 0;
  std::optional<Finish> finish;
  std::string failure;  // the cause of Finish::kFailed

  int prompt_size() const { return static_cast<int>(request.prompt.size()); }
  int unread() const { return prompt_size() - position; }
  bool reading_prompt() const { return unread() > 0; }
  int tokens_left() const { return longest_reply - replied; }
  int pages_held() const { return static_cast<int>(pages.size() + swapped.size()); }
};

// Fails as check_request() does. Reserves all that the sequence will need, so that no step
// allocates. With DraftPlan::lookup it indexes the prompt.
Sequence make_sequence(Request request, std::shared_ptr<Listener> listener,
                       const RequestLimits& limits, bool lookup);

}  // namespace lockstep
