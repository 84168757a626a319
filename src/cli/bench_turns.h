// What the prefix cache is for: the time to the first token of a conversation's next turn.
#pragma once

#include <functional>
#include <vector>

#include "cli/reports.h"

namespace lockstep::cli {

// For each --turn at each --depth. `restart` replaces the engine with a new one on the same folder;
// it is empty where there is no disk tier.
std::vector<TurnResult> measure_turns(const Settings& settings, const LoadedEngine& loaded,
                                      const std::function<void()>& restart);

}  // namespace lockstep::cli
