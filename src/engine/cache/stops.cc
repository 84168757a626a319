#include "engine/cache/stops.h"

#include <algorithm>
#include <set>

#include "engine/cache/tree.h"

namespace lockstep::cache {
namespace {

// An anchor this near to a prompt's end, as before the opening of a reply, stands for the end.
constexpr int kNearEnd = 16;

}  // namespace

std::vector<int> anchors_of(const Request& request) {
  const int size = static_cast<int>(request.prompt.size());
  std::set<int> anchors;
  bool covers_end = false;
  for (const int shared : request.cache.anchors) {
    anchors.insert(checkpoint_within(std::min(shared, size)));
    covers_end = covers_end || shared >= size - kNearEnd;
  }
  if (!covers_end) anchors.insert(checkpoint_within(size));
  anchors.erase(0);
  return {anchors.begin(), anchors.end()};
}

std::vector<int> plan_stops(const Request& request, const std::vector<int>& anchors, int from) {
  const std::vector<int>& turns = request.cache.turns;
  std::vector<int> stops;
  for (const int anchor : anchors) {
    while (anchor - from > kCheckpointInterval) {
      const int latest = from + kCheckpointInterval;
      const auto later = std::ranges::upper_bound(turns, latest, {}, checkpoint_within);
      const int turn = later == turns.begin() ? 0 : checkpoint_within(later[-1]);
      from = stops.emplace_back(turn > from + kCheckpointInterval / 2 ? turn : latest);
    }
    if (anchor > from) from = stops.emplace_back(anchor);
  }
  return stops;
}

}  // namespace lockstep::cache
