// All that runs on the device in a step: verify, commit, draft.
#pragma once

#include <memory>

#include "engine/memory_plan.h"
#include "engine/stats.h"
#include "models/drafter.h"
#include "models/model.h"
#include "ops/kv_cache.h"

namespace lockstep {

// Its pages and its slots' state are the target's and the drafter's together.
class Round final : public KvCache, public SlotState {
 public:
  // Loads the weights. The device must outlive this.
  Round(Device& device, const Checkpoint& checkpoint, const EngineOptions& options,
        const MemoryPlan& plan);

  PhaseSeconds run(const Step& step);

  void save_page(int32_t page, std::span<std::byte> to) const override;
  void restore_page(int32_t page, std::span<const std::byte> from) override;
  void list_regions(int slot, std::vector<Region>& regions) const override;
  std::unique_ptr<Store> make_store(size_t bytes) { return backend_->make_store(bytes); }

  // The logits that are tokens.
  int vocabulary() const { return vocabulary_; }
  const Backend& backend() const { return *backend_; }
  const Model& model() const { return model_; }
  Sampler& sampler() { return *sampler_; }
  const Drafter* drafter() const { return drafter_.get(); }

 private:
  enum Mark { kStart, kVerified, kCommitted, kDrafted };

  void pass(const Step& step);

  std::unique_ptr<Backend> backend_;
  Model model_;
  int vocabulary_;
  size_t drafter_page_bytes_;
  std::unique_ptr<Sampler> sampler_;
  std::unique_ptr<Drafter> drafter_;  // null unless it has weights
  std::unique_ptr<Clock> clock_;      // null unless the engine drafts
  std::unique_ptr<Program> program_;
};

}  // namespace lockstep
