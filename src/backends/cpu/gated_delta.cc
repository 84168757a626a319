#include "backends/cpu/ops.h"

namespace lockstep::cpu {
namespace {

static_assert(sizeof(DeltaState) == GatedDeltaShape{1, 1}.slot_bytes());
static_assert(sizeof(DeltaTransition) <= GatedDeltaShape{1, 1}.log_bytes(1));

class HostGatedDelta final : public HostOp<GatedDelta> {
 public:
  HostGatedDelta(Context& context, const GatedDeltaSpec& spec)
      : HostOp(context), spec_(spec), drafts_(context.capacity.drafts) {
    const size_t heads = static_cast<size_t>(context.capacity.slots) * spec.shape.value_heads;
    states_ = context.arena.allocate<DeltaState>(heads);
    if (drafts_ > 0) logs_ = context.arena.allocate<DeltaTransition>(heads * drafts_);

    constexpr int kTaps = GatedDeltaShape::kConvTaps;
    const int channels = spec.shape.conv_channels();
    for (int i = 0; i < channels * kTaps; ++i) {
      spec_.conv[i % kTaps * channels + i / kTaps] = spec.conv[i];
    }
  }

  void run(const Step& step, const Rows& in, Operand& out) override {
    const int heads = spec_.shape.value_heads;
    const int lanes = static_cast<int>(step.lanes.size());
    pool().for_each(heads * lanes, [&](int index, int) {
      const Lane& lane = step.lanes[index % lanes];
      const int head = index / lanes;
      const int place = lane.slot * heads + head;
      lane.for_each_piece([&](const Lane& piece, const Snapshot* snapshot) {
        kernels().gated_delta(spec_, piece, head, states_[place], logs_.get() + place * drafts_,
                              host(in), host(out));
        if (snapshot) keep_copy(*snapshot, std::as_bytes(std::span(&states_[place], 1)));
      });
    });
  }

  void list_regions(int slot, std::vector<Region>& regions) const override {
    const size_t heads = spec_.shape.value_heads;
    regions.push_back(std::as_writable_bytes(std::span(&states_[slot * heads], heads)));
  }

 private:
  GatedDeltaSpec spec_;
  int drafts_;
  std::shared_ptr<DeltaState[]> states_;     // [slot][value head]
  std::shared_ptr<DeltaTransition[]> logs_;  // [slot][value head][draft]
};

}  // namespace

std::unique_ptr<GatedDelta> make_gated_delta(Context& context, const GatedDeltaSpec& spec) {
  return std::make_unique<HostGatedDelta>(context, spec);
}

}  // namespace lockstep::cpu
