// The sampler. What differs between requests lies on the device, so two launches serve them all.
#include <algorithm>
#include <stdexcept>
#include <string>

#include "backends/cuda/handover.h"
#include "backends/cuda/ops.h"
#include "backends/cuda/sampler/draw.cuh"

namespace lockstep::cuda {
namespace sampler {
namespace {

const SamplerShape& checked(const SamplerShape& shape) {
  constexpr int kMaxLogits = kDrawThreads * kTileTokens;
  if (shape.logits > kMaxLogits) {
    // nvcc cannot compile fmt, which base/error.h includes.
    throw std::length_error("the GPU samples from at most " + std::to_string(kMaxLogits) +
                            " tokens, not " + std::to_string(shape.logits));
  }
  return shape;
}

Method choose_method(float temperature, int top_k) {
  if (temperature == 0 || top_k == 1) return Method::kGreedy;
  return top_k > 0 && top_k <= kFewTokens ? Method::kAmongFew : Method::kAmongMany;
}

class DeviceSampler final : public SlotSampler {
 public:
  DeviceSampler(Context& context, const SamplerShape& shape)
      : context_(context),
        handover_(Handover::of(context)),
        shape_(checked(shape)),
        tile_count_(count_tiles(shape)),
        settings_(context.capacity().slots),
        uses_(settings_.size() * shape.tokens),
        biases_(settings_.size() * shape.tokens),
        tiles_(size_t(context.capacity().outputs) * tile_count_),
        arrivals_(context.capacity().slots),
        draws_(context.capacity().outputs),
        verdicts_(context.capacity().slots),
        masks_(context.capacity().outputs, shape.tokens) {}

  std::string_view route() const override { return kPortableRoute; }
  const SamplerShape& shape() const override { return shape_; }
  const Settings* settings() const override { return settings_.data(); }

  void start(int slot, const Sampling& sampling, std::span<const Token> prompt,
             std::span<const Token> reply) override {
    const bool penalised = sampling.repetition_penalty != 1 || sampling.presence_penalty != 0 ||
                           sampling.frequency_penalty != 0;
    const int top_k = sampling.top_k < shape_.tokens ? sampling.top_k : 0;
    const Settings settings{
        .adjustment = {.uses = penalised ? upload_uses(slot, prompt, reply) : nullptr,
                       .bias = upload_bias(slot, sampling.logit_bias),
                       .repetition_penalty = sampling.repetition_penalty,
                       .presence_penalty = sampling.presence_penalty,
                       .frequency_penalty = sampling.frequency_penalty,
                       .scale = sampling.temperature == 0
                                    ? 1
                                    : std::min(1 / sampling.temperature, kLargest)},
        .method = choose_method(sampling.temperature, top_k),
        .temperature = sampling.temperature,
        .top_k = top_k,
        .top_p = sampling.top_p,
        .log_min_p = std::log(sampling.min_p),
        .seed = sampling.seed,
        .choice = sampling.choice,
        .top_logprobs = std::min(sampling.top_logprobs, shape_.tokens)};
    settings_.upload({&settings, 1}, slot);
  }

  void run(const Step& /*step*/, const Rows& logits) override {
    const int outputs = context_.bounds().outputs;
    if (outputs == 0) return;
    const bool masked = context_.bounds().masked;
    if (masked) context_.interlude([this](const Step& step) { masks_.fetch(step); });
    const Job job{{shape_, tile_count_, view(logits)},
                  context_.step(),
                  context_.bounds().drafts,
                  settings_.data(),
                  tiles_.data(),
                  arrivals_.data(),
                  handover_.drawn.data(),
                  handover_.verdicts.data(),
                  draws_.data(),
                  verdicts_.data(),
                  masked ? masks_.table() : nullptr};
    context_.launch(summarise_kernel, {dim3(tile_count_, outputs), dim3(kTileThreads)}, job);
    context_.launch(draw_kernel, {dim3(outputs + 1), dim3(kDrawThreads)}, job);
  }

  std::span<const Draw> draws() const override { return draws_.span(); }
  std::span<const Verdict> verdicts() const override { return verdicts_.span(); }

 private:
  uint32_t* upload_uses(int slot, std::span<const Token> prompt, std::span<const Token> reply) {
    std::vector<uint32_t> uses(shape_.tokens);
    for (const Token token : prompt) uses.at(token) = Adjustment::kInPrompt;
    for (const Token token : reply) uses.at(token) += Adjustment::kInReply;
    return upload(uses_, slot, uses);
  }

  const float* upload_bias(int slot, std::span<const TokenValue> logit_bias) {
    if (logit_bias.empty()) return nullptr;
    std::vector<float> bias(shape_.tokens);
    for (const TokenValue& each : logit_bias) bias.at(each.token) = each.value;
    return upload(biases_, slot, bias);
  }

  template <class T>
  static T* upload(DeviceArray<T>& array, int slot, const std::vector<T>& values) {
    array.upload(values, slot * values.size());
    return array.data() + slot * values.size();
  }

  Context& context_;
  Handover& handover_;
  SamplerShape shape_;
  int tile_count_;
  DeviceArray<Settings> settings_;
  DeviceArray<uint32_t> uses_;  // [slot][token]
  DeviceArray<float> biases_;   // [slot][token]
  DeviceArray<Tile> tiles_;
  DeviceArray<unsigned> arrivals_;
  PinnedArray<Draw> draws_;
  PinnedArray<Verdict> verdicts_;
  Masks masks_;
};

}  // namespace
}  // namespace sampler

std::unique_ptr<Sampler> make_sampler(Context& context, const SamplerShape& shape) {
  return std::make_unique<sampler::DeviceSampler>(context, shape);
}

}  // namespace lockstep::cuda
