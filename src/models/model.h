// A language model on a back end: its weights, its activations and its forward pass.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "formats/checkpoint.h"
#include "models/config.h"
#include "models/layer.h"
#include "models/stack.h"
#include "ops/backend.h"
#include "ops/kv_cache.h"

namespace lockstep {

// What Device::overhead_bytes() leaves its caller to count for a value of an activation.
inline constexpr size_t kBytesPerActivation = 8;

// What a model needs of a device's memory, in bytes, known before it is loaded.
struct Footprint {
  size_t weights = 0;
  size_t per_slot = 0;        // recurrent state and the logs of drafts, of all layers
  size_t per_checkpoint = 0;  // a slot's regions
  size_t per_page = 0;        // keys and values, of all layers
  size_t per_row = 0;         // activations
  size_t per_output = 0;      // logits
};

class Model final : public KvCache, public SlotState {
 public:
  // `drafts` is Capacity::drafts.
  static Footprint footprint(const Checkpoint& checkpoint, const Device& device, KvFormat kv,
                             int drafts);

  // Loads the weights, one op's at a time. The back end was opened for `capacity`, and must
  // outlive this.
  Model(Backend& backend, const Capacity& capacity, const Checkpoint& checkpoint, KvFormat kv);

  // Part of a Program's pass. Leaves a row of logits() for each of the step's outputs.
  void forward(const Step& step);
  const Rows& logits() const { return *logits_; }

  // A page of every attention layer, in Footprint::per_page bytes.
  void save_page(int32_t page, std::span<std::byte> to) const override;
  void restore_page(int32_t page, std::span<const std::byte> from) override;
  void list_regions(int slot, std::vector<Region>& regions) const override;

  const ModelConfig& config() const { return config_; }
  // In the order of the forward pass.
  std::vector<OpRoute> routes() const;

  // What a drafter borrows.
  const std::shared_ptr<const TokenTable>& token_table() const { return table_; }
  Head& head() { return *head_; }
  Rows& logits() { return *logits_; }
  // Each row of the step, after the final norm.
  const Operand& final_states() const { return *buffers_.normed; }
  // From now on forward() leaves, in the result, Stack::residual() after each of these distinct
  // layers, side by side.
  const Operand& tap(Backend& backend, std::span<const int> layers);

 private:
  ModelConfig config_;
  LayerBuffers buffers_;
  std::unique_ptr<Rows> logits_;

  std::shared_ptr<const TokenTable> table_;
  std::unique_ptr<Embedding> embedding_;
  std::unique_ptr<Stack> stack_;
  std::unique_ptr<Head> head_;
  std::vector<KvCache*> caches_;  // of the attention layers

  std::unique_ptr<Tap> tap_;
  std::vector<std::optional<int>> places_;  // in features_, of each layer
  std::unique_ptr<Operand> features_;
};

}  // namespace lockstep
