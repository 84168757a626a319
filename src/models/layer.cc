#include "models/layer.h"

#include <algorithm>

namespace lockstep {

const Operand& Mixing::run(const Step& step, LayerBuffers& buffers) const {
  const auto& mixer = buffers.of(attention ? Mixer::kAttention : Mixer::kGatedDelta);
  in->run(step, *buffers.normed, *mixer.in);
  if (attention) {
    attention->run(step, *mixer.in, *mixer.out);
  } else {
    gated_delta->run(step, *mixer.in, *mixer.out);
  }
  return *mixer.out;
}

void Mixing::add_routes(std::vector<OpRoute>& routes, const Op& out) const {
  const std::string name = attention ? "attention" : "gated delta";
  add_route(routes, name + " input", *in);
  add_route(routes, name, attention ? static_cast<const Op&>(*attention) : *gated_delta);
  add_route(routes, name + " output", out);
}

void Layer::run(const Step& step, LayerBuffers& buffers) const {
  mix(step, buffers);
  feed_forward(step, buffers);
}

void Layer::mix(const Step& step, LayerBuffers& buffers) const {
  mixer_out->run(step, mixer.run(step, buffers), *buffers.residual, *buffers.normed);
}

void Layer::feed_forward(const Step& step, LayerBuffers& buffers) const {
  if (experts) return experts->add(step, *buffers.normed, *buffers.residual, *buffers.normed);
  gate_and_up->run(step, *buffers.normed, *buffers.hidden);
  down->run(step, *buffers.hidden, *buffers.residual, *buffers.normed);
}

void Layer::add_routes(std::vector<OpRoute>& routes) const {
  mixer.add_routes(routes, *mixer_out);
  if (experts) return add_route(routes, "experts", *experts);
  add_route(routes, "gate and up", *gate_and_up);
  add_route(routes, "down", *down);
}

void add_route(std::vector<OpRoute>& routes, const std::string& name, const Op& op) {
  auto found = std::ranges::find_if(
      routes, [&](const OpRoute& each) { return each.op == name && each.route == op.route(); });
  if (found == routes.end()) found = routes.insert(found, {name, std::string(op.route())});
  ++found->count;
}

size_t LayerBuffers::values_per_row(const ModelConfig& config) {
  return 2 * config.width + config.attention.input_width() + config.attention.output_width() +
         config.gated_delta.input_width() + config.gated_delta.output_width() +
         config.feed_forward_width + config.experts.values_per_row(config.width);
}

LayerBuffers::LayerBuffers(Backend& backend, const Capacity& capacity, const ModelConfig& config)
    : residual(backend.make_rows(capacity.rows, config.width)),
      normed(backend.make_operand(config.width)) {
  if (config.feed_forward_width > 0) hidden = backend.make_operand(config.feed_forward_width);
  const auto make = [&](Mixer mixer, const auto& shape, ForMixer& buffers) {
    if (config.count(mixer) == 0) return;
    buffers.in = backend.make_rows(capacity.rows, shape.input_width());
    buffers.out = backend.make_operand(shape.output_width());
  };
  make(Mixer::kAttention, config.attention, attention);
  make(Mixer::kGatedDelta, config.gated_delta, gated_delta);
}

}  // namespace lockstep
