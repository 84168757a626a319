#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "engine/request.h"

namespace lockstep {

// A request, and how far it has come.
struct Sequence {
  uint64_t id = 0;
  Request request;
  std::shared_ptr<Listener> listener;

  int slot = 0;                // once it is admitted
  std::vector<int32_t> pages;  // with room reserved for its longest
  int position = 0;            // the tokens that the model has read
  int replied = 0;
  Token last = 0;  // of the reply; the model has yet to read it
  int rounds = 0;
  std::optional<Finish> finish;

  int prompt_size() const { return static_cast<int>(request.prompt.size()); }
  bool reading_prompt() const { return position < prompt_size(); }
};

}  // namespace lockstep
