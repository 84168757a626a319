#pragma once

#include <vector>

#include "engine/request.h"

namespace lockstep::cache {

// The most tokens between two checkpoints of a prompt, until they are thinned.
inline constexpr int kCheckpointInterval = 2048;

// The positions from which a later request is expected to go on: those that the request names, and
// its end. Ascending, and on the grid.
std::vector<int> anchors_of(const Request& request);

// Where the reading of a prompt, from position `from`, stops for a checkpoint: at the anchors, and
// between them at intervals, which end with a turn where one is near. Ascending.
std::vector<int> plan_stops(const Request& request, const std::vector<int>& anchors, int from);

}  // namespace lockstep::cache
