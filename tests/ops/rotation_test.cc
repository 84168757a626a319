// Layers in which each kind of producer feeds rotated weights.
#include <array>
#include <cmath>
#include <numeric>

#include "formats/codec.h"
#include "ops/gated_delta_spec.h"
#include "support/cards.h"
#include "support/targets.h"
#include "support/values.h"

namespace lockstep::testing {
namespace {

constexpr int kReplies = 8, kPromptPages = 10, kVocabulary = 70;
constexpr Capacity kCapacity{.rows = kPromptPages * kPageTokens,
                             .outputs = kReplies * kMaxTreeRows + 1,
                             .slots = kReplies + 1,
                             .context = kPromptPages * kPageTokens,
                             .pages = kReplies + kPromptPages,
                             .drafts = kMaxDrafts};
constexpr GatedDeltaShape kDelta{2, 4, true};
constexpr AttentionShape kAttention{2, 1, 256, true, KvFormat::kF16};
constexpr int kMixed = kDelta.output_width();
static_assert(kMixed == kAttention.output_width());

struct Batch {
  int replies, reply_rows, prompt_rows;
};

// Every sequence starts anew.
Step step_of(Batch batch) {
  static constexpr auto kPages = [] {
    std::array<int32_t, kCapacity.pages> pages{};
    std::iota(pages.begin(), pages.end(), 0);
    return pages;
  }();
  Step step;
  const auto add = [&](int slot, int rows, bool replying) {
    step.lanes.push_back({.slot = slot,
                          .first_row = step.rows(),
                          .rows = rows,
                          .pages = std::span(kPages).subspan(slot, divide_up(rows, kPageTokens)),
                          .replying = replying});
    for (int row = replying ? 0 : rows - 1; row < rows; ++row) {
      step.outputs.push_back({.row = step.rows() + row, .slot = slot, .position = row + 1});
    }
    step.tokens.resize(step.rows() + rows);
  };
  for (int slot = 0; slot < batch.replies; ++slot) add(slot, batch.reply_rows, true);
  if (batch.prompt_rows > 0) add(kReplies, batch.prompt_rows, false);
  return step;
}

struct Weights {
  struct Layer {
    std::vector<Tensor> in;
    Tensor out, gate, up, down;
  };

  std::array<Layer, 2> layers;  // Gated DeltaNet, and attention
  Tensor head;
  GatedDeltaSpec delta;
  Norm norm;
};

// With `uneven`, matrices that share an input differ in their rotation or their scales.
Weights random_weights(Random& random, int width, int hidden, bool uneven) {
  const auto rotated = [&](int rows, int columns) {
    Tensor tensor = random_tensor(random, DType::kMQ4V2, rows, columns);
    tensor.column_scales = random_column_scales(random, columns);
    for (float& scale : tensor.column_scales) scale *= 2;
    return tensor;
  };
  const auto beside = [&](const Tensor& first, int rows, bool alike) {
    Tensor tensor = rotated(rows, width);
    if (alike) tensor.column_scales = first.column_scales;
    return tensor;
  };
  Weights weights{.head = rotated(kVocabulary, width),
                  .delta = gated_delta::random_spec(random, kDelta),
                  .norm = {normal_values(random, width, 0.2F, 1), 1e-6F}};
  for (const bool attends : {false, true}) {
    Weights::Layer& layer = weights.layers[attends];
    const int inputs = attends ? kAttention.input_width() : kDelta.input_width();
    const Tensor first = rotated(inputs - 8, width);
    layer.in = {first,
                uneven ? random_tensor(random, DType::kQ8_0, 3, width) : beside(first, 3, true),
                beside(first, 5, !uneven || attends)};
    layer.out =
        attends ? random_tensor(random, DType::kMQ4, width, kMixed) : rotated(width, kMixed);
    layer.gate = rotated(hidden, width);
    layer.up = beside(layer.gate, hidden, !uneven || attends);
    layer.down = rotated(width, hidden);
  }
  return weights;
}

// The same matrices, in F32.
Weights decoded(Weights weights) {
  const auto widen = [](Tensor& tensor) {
    const auto values = std::make_shared<std::vector<float>>(decode(tensor));
    tensor = {
        {DType::kF32, tensor.rows, tensor.columns}, std::as_bytes(std::span(*values)), values};
  };
  for (auto& [in, out, gate, up, down] : weights.layers) {
    for (Tensor& part : in) widen(part);
    for (Tensor* each : {&out, &gate, &up, &down}) widen(*each);
  }
  widen(weights.head);
  return weights;
}

// The layers share their operands, as a model's do.
class Stack {
 public:
  Stack(std::unique_ptr<Device> device, const Weights& weights)
      : device_(std::move(device)), backend_(device_->open(kCapacity)) {
    const int width = static_cast<int>(weights.head.columns);
    for (const Weights::Layer& layer : weights.layers) {
      const int inputs = (layers_.empty() ? kDelta.input_width() : kAttention.input_width());
      layers_.push_back({backend_->make_rows(kCapacity.rows, inputs),
                         backend_->make_projection(layer.in, {}),
                         backend_->make_residual_projection(layer.out, weights.norm),
                         backend_->make_gated_projection(layer.gate, layer.up),
                         backend_->make_residual_projection(layer.down, weights.norm)});
    }
    delta_ = backend_->make_gated_delta(weights.delta);
    attention_ = backend_->make_attention({.shape = kAttention, .frequencies = {1, 0.1F}});
    head_ = backend_->make_head(backend_->make_token_table(weights.head));
    normed_ = backend_->make_operand(width);
    mixed_ = backend_->make_operand(kMixed);
    hidden_ = backend_->make_operand(static_cast<int>(weights.layers[0].gate.rows));
    residual_ = backend_->make_rows(kCapacity.rows, width);
    logits_ = backend_->make_rows(kCapacity.outputs, kVocabulary);
    program_ = backend_->make_program([this](const Step& step) { pass(step); });
  }

  // What the layers add to the residual `x`, and then the logits.
  std::vector<float> run(const Step& step, std::span<const float> x) {
    normed_->write(x);
    residual_->write(x);
    program_->run(step);
    std::vector<float> results = residual_->read(step.rows());
    for (size_t i = 0; i < x.size(); ++i) results[i] -= x[i];
    const std::vector<float> logits = logits_->read(static_cast<int>(step.outputs.size()));
    results.insert(results.end(), logits.begin(), logits.end());
    return results;
  }

  int launches() const { return backend_->launches(); }

 private:
  struct Layer {
    std::unique_ptr<Rows> projected;
    std::unique_ptr<Projection> in;
    std::unique_ptr<ResidualProjection> out;
    std::unique_ptr<GatedProjection> gated;
    std::unique_ptr<ResidualProjection> down;
  };

  void pass(const Step& step) {
    for (const Layer& layer : layers_) {
      layer.in->run(step, *normed_, *layer.projected);
      if (&layer == layers_.data()) {
        delta_->run(step, *layer.projected, *mixed_);
      } else {
        attention_->run(step, *layer.projected, *mixed_);
      }
      layer.out->run(step, *mixed_, *residual_, *normed_);
      layer.gated->run(step, *normed_, *hidden_);
      layer.down->run(step, *hidden_, *residual_, *normed_);
    }
    head_->run(step, *normed_, *logits_);
  }

  std::unique_ptr<Device> device_;
  std::unique_ptr<Backend> backend_;
  std::vector<Layer> layers_;
  std::unique_ptr<GatedDelta> delta_;
  std::unique_ptr<Attention> attention_;
  std::unique_ptr<Head> head_;
  std::unique_ptr<Operand> normed_, mixed_, hidden_;
  std::unique_ptr<Rows> residual_, logits_;
  std::unique_ptr<Program> program_;
};

class RotationTest : public DeviceTest {
 protected:
  static bool fuses() { return GetParam().cuda && !GetParam().portable; }

  // Each step comes twice with new values, so a copy that is left over from the last would show.
  void check_fusion(int width, int hidden, bool uneven, std::span<const Batch> batches) {
    const Weights weights = random_weights(random, width, hidden, uneven);
    for (const int bits : {16, 8}) {
      Stack fused(open_device({.prefill_activations = bits}), weights);
      Stack apart(open_device({.routes_off = {"fused-rotation"}, .prefill_activations = bits}),
                  weights);
      for (size_t i = 0; i < 2 * batches.size(); ++i) {
        const auto [replies, reply_rows, prompt_rows] = batches[i / 2];
        const Step step = step_of(batches[i / 2]);
        const std::vector<float> x = normal_values(random, size_t(step.rows()) * width);
        EXPECT_TRUE(same_bits(fused.run(step, x), apart.run(step, x)))
            << bits << " bits, " << replies << " x " << reply_rows << " + " << prompt_rows
            << " rows, step " << i << (uneven ? ", uneven" : "");
      }
    }
  }

  Random random{1};
};

TEST_P(RotationTest, LayersComputeWithTheDecodedMatrices) {
  for (const bool uneven : {false, true}) {
    const Weights weights = random_weights(random, 256, 512, uneven);
    Stack rotated(open_device({}), weights), plain(open_device({}), decoded(weights));
    for (const Batch batch : {Batch{1, 1, 0}, {1, 1, 0}, {2, 3, 35}}) {
      const Step step = step_of(batch);
      const std::vector<float> x = normal_values(random, size_t(step.rows()) * 256);
      const std::vector<float> expected = plain.run(step, x);
      // The CPU rounds each of a dozen operands to 8 bits.
      EXPECT_LT(relative_error(rotated.run(step, x),
                               std::vector<double>(expected.begin(), expected.end())),
                GetParam().cuda ? 1e-2 : 8e-2);
    }
  }
}

TEST_P(RotationTest, TheSizeOfTheScalesCostsNeitherRangeNorPrecision) {
  const auto backend = device().open(kCapacity);
  const auto x = backend->make_operand(256);
  const auto y = backend->make_rows(kCapacity.rows, 16);
  std::vector<float> values = normal_values(random, 512);
  for (float& value : std::span(values).first(256)) value *= 3e4F;
  x->write(values);
  Tensor weights = random_tensor(random, DType::kMQ4V2, 16, 256);
  weights.column_scales = random_column_scales(random, 256);
  const auto product = [&](float size) {
    Tensor scaled = weights;
    for (float& scale : scaled.column_scales) scale *= size;
    const auto op = backend->make_projection({&scaled, 1}, {});
    backend->make_program([&](const Step& step) { op->run(step, *x, *y); })
        ->run(step_of({2, 1, 0}));
    std::vector<float> results = y->read(2);
    for (float& result : results) result *= size;
    return results;
  };
  for (const float size : {0x1p-11F, 0x1p11F}) EXPECT_TRUE(same_bits(product(size), product(1)));
}

TEST_P(RotationTest, FusingChangesNoBit) {
  if (!fuses()) GTEST_SKIP() << "this target has one way to rotate";
  constexpr Batch kBatches[] = {{1, 1, 0},   {3, 1, 0},   {8, 1, 0},   {1, 16, 0},
                                {3, 3, 0},   {3, 7, 0},   {2, 16, 0},  {5, 7, 0},
                                {8, 16, 0},  {0, 0, 1},   {2, 5, 9},   {3, 1, 100},
                                {0, 0, 129}, {5, 9, 212}, {0, 0, 600}, {1, 1, 0}};
  for (const bool uneven : {false, true}) check_fusion(512, 768, uneven, kBatches);
}

// Blocks finish several tiles each, or none.
TEST_P(RotationTest, LargeLayersFuseWithTheSameBits) {
  if (!fuses()) GTEST_SKIP() << "this target has one way to rotate";
  constexpr Batch kBatches[] = {{1, 1, 0}, {1, 16, 0}, {3, 9, 0}, {1, 3, 597}};
  check_fusion(512, 17408, false, kBatches);
  check_fusion(5120, 768, false, kBatches);
}

TEST_P(RotationTest, OnlyTheFirstOperandAndTheHeadCostALaunch) {
  if (!has_route(device(), "tensor-gemm"))
    GTEST_SKIP() << "not all of this target's kernels rotate";
  const Weights weights = random_weights(random, 512, 768, false);
  Stack rotated(open_device({}), weights), plain(open_device({}), decoded(weights));
  const auto added_launches = [&](Batch batch) {
    const Step step = step_of(batch);
    for (Stack* stack : {&rotated, &plain}) {
      stack->run(step, normal_values(random, size_t(step.rows()) * 512));
    }
    return rotated.launches() - plain.launches();
  };
  added_launches({1, 1, 0});
  EXPECT_EQ(added_launches({1, 1, 0}), 2);
  EXPECT_EQ(added_launches({2, 16, 0}), 2);
}

LOCKSTEP_ON_EVERY_TARGET(RotationTest);

}  // namespace
}  // namespace lockstep::testing
