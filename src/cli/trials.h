// The requests with which `verify` tries an engine.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "chat/chat_model.h"
#include "cli/comparison.h"
#include "cli/settings.h"
#include "engine/engine.h"

namespace lockstep::cli {

struct Trial {
  std::string name;
  Request request;
  int cached = 0;  // the fewest tokens of the prompt that a cache must serve
  bool arrives_with_next = false;
};

// Each built-in prompt, or that of --prompt-file, greedy and seeded with penalties. No token ends a
// reply early.
std::vector<Trial> make_trials(const Settings& settings, const ChatModel& model);

enum class Arrival {
  kAlone,     // each when the one before has ended
  kTogether,  // a step apart, so that prompts are read beside other lanes' replies
  kInTurn,    // as alone, after the cache's chores; but see Trial::arrives_with_next
};

struct Outcome {
  std::vector<Draws> replies;
  std::vector<CacheReport> caches;
  int drafted = 0;
  int accepted = 0;
};

Outcome run_trials(Engine& engine, std::span<const Trial> trials, Arrival arrival);

}  // namespace lockstep::cli
