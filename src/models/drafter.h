// A small model that guesses how a target's reply goes on: the target's own MTP head, or a DFlash
// drafter. A wrong guess costs time and nothing else.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "formats/checkpoint.h"
#include "models/model.h"
#include "ops/backend.h"
#include "ops/kv_cache.h"

namespace lockstep {

struct DrafterSource {
  const Checkpoint& target;
  const Checkpoint* own = nullptr;  // null for the target's MTP head
  KvFormat kv = KvFormat::kQ8;
};

// What is known before a drafter is loaded.
struct DrafterInfo {
  std::string name;     // MTP, DFlash or DFlash2
  int lookahead = 0;    // the positions that it was made to guess; any up to kMaxDrafts work
  bool serial = false;  // a pass for each position, of one row a lane; else one of lookahead + 1
  Footprint footprint;  // beside the target's
};

bool has_mtp_head(const Checkpoint& target);

// Reads headers only. Fails, with the reason, unless the drafter fits the target.
DrafterInfo describe_drafter(const DrafterSource& source, const Device& device);

// Its pages, of Footprint::per_page bytes, have the numbers of the target's.
class Drafter : public KvCache, public SlotState {
 public:
  // Parts of a Program's pass, in this order, after the sampler. Every step must be committed, so
  // that the drafter knows the whole sequence. For the lanes that look ahead, the capacity must
  // hold the drafter's rows and step.lookahead outputs each.
  virtual void commit(const Step& step) = 0;
  virtual void draft(const Step& step) = 0;  // does nothing without lookahead

  // As Selector::levels().
  virtual std::span<const DraftLevel, kMaxDrafts> levels(int n) const = 0;

  virtual std::vector<OpRoute> routes() const = 0;
};

// Load it before the target's first step. It writes to the target's logits. The back end, the
// target and the sampler must outlive it.
std::unique_ptr<Drafter> load_drafter(const DrafterSource& source, Backend& backend,
                                      const Capacity& capacity, Model& target,
                                      const Sampler& sampler);

}  // namespace lockstep
