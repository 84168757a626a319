// A language model on a back end: its weights, its activations and its forward pass.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "formats/checkpoint.h"
#include "models/config.h"
#include "ops/backend.h"
#include "ops/kv_cache.h"

namespace lockstep {

// What Device::overhead_bytes() leaves its caller to count for a value of an activation.
inline constexpr size_t kBytesPerActivation = 8;

// What a model needs of a device's memory, in bytes, known before it is loaded.
struct Footprint {
  size_t weights = 0;
  size_t per_slot = 0;    // recurrent state and the logs of drafts, of all layers
  size_t per_page = 0;    // keys and values, of all layers
  size_t per_row = 0;     // activations
  size_t per_output = 0;  // logits
};

// The kernels that were chosen for one kind of op, and in how many places.
struct OpRoute {
  std::string op;  // such as "gate and up"
  std::string route;
  int count = 0;
};

class Model final : public KvCache {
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

  const ModelConfig& config() const { return config_; }
  // In the order of the forward pass.
  std::vector<OpRoute> routes() const;

 private:
  struct Layer {
    std::unique_ptr<Projection> mixer_in;
    std::unique_ptr<Attention> attention;  // one of these two
    std::unique_ptr<GatedDelta> gated_delta;
    std::unique_ptr<ResidualProjection> mixer_out;
    std::unique_ptr<GatedProjection> gate_and_up;
    std::unique_ptr<ResidualProjection> down;
  };

  // What a mixer reads and writes. The layers of one kind share them.
  struct MixerBuffers {
    std::unique_ptr<Rows> in;
    std::unique_ptr<Operand> out;
  };

  void make_activations(Backend& backend, const Capacity& capacity);
  void load(Backend& backend, const Checkpoint& checkpoint, KvFormat kv);

  ModelConfig config_;

  std::unique_ptr<Rows> residual_;
  std::unique_ptr<Operand> normed_;
  MixerBuffers attention_;
  MixerBuffers gated_delta_;
  std::unique_ptr<Operand> hidden_;
  std::unique_ptr<Rows> logits_;

  std::unique_ptr<Embedding> embedding_;
  std::vector<Layer> layers_;
  std::unique_ptr<Head> head_;
  std::vector<KvCache*> caches_;  // of the attention layers
};

}  // namespace lockstep
