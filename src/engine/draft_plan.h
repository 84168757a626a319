// What DraftOptions come to for one model.
#pragma once

#include <optional>
#include <vector>

#include "engine/options.h"
#include "models/drafter.h"

namespace lockstep {

struct DraftPlan {
  DrafterKind kind = DrafterKind::kOff;  // never kAuto
  bool lookup = false;                   // sequences need an index of their text
  int drafts = 0;                        // the most in a lane
  int reply_rows = 0;                    // the most that replies have in a step, drafts included
  DrafterInfo drafter;                   // empty unless it has weights
};

// Fails and names what is wrong.
void check_draft_options(const DraftOptions& draft);

// The plans that the options allow, from the best to the least demanding: one, unless the kind is
// kAuto, whose last is kOff. Reads headers only. Fails if the options or the drafter are wrong.
std::vector<DraftPlan> draft_plans(const Device& device, const Checkpoint& checkpoint,
                                   const EngineOptions& options);

// Nothing unless that kind of drafter has weights.
std::optional<DrafterSource> drafter_source(DrafterKind kind, const Checkpoint& checkpoint,
                                            const EngineOptions& options);

}  // namespace lockstep
