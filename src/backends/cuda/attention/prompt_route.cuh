// The base of a route that attends for prompts alone, over the cache of the split route.
#pragma once

#include <string>

#include "backends/cuda/attention/attention.h"
#include "backends/cuda/attention/layer.cuh"

namespace lockstep::cuda::attention {

class PromptRoute : public Attention, public KvCache {
 public:
  PromptRoute(Context& context, const AttentionSpec& spec, std::string_view name)
      : context_(context),
        split_(static_cast<Layer*>(make_split_attention(context, spec).release())),
        route_(std::string(split_->route()).append(" + ").append(name)) {}

  std::string_view route() const final { return route_; }

  void run(const Step& step, const Rows& in, Operand& out) final {
    context_.for_replies([&] { split_->run(step, in, out); });
    if (context_.prompts().rows > 0) attend(context_, split_->layer_view(context_, in), out);
  }
  void store(const Step& step, const Rows& in) final { split_->store(step, in); }

  void save_page(int32_t page, std::span<std::byte> to) const final { split_->save_page(page, to); }
  void restore_page(int32_t page, std::span<const std::byte> from) final {
    split_->restore_page(page, from);
  }

 private:
  // Stores the rows of context.prompts() in the cache, and fills their rows of `out`.
  virtual void attend(Context& context, const LayerView& layer, Operand& out) = 0;

  Context& context_;
  std::unique_ptr<Layer> split_;
  std::string route_;
};

}  // namespace lockstep::cuda::attention
