#include "backends/cpu/ops.h"

namespace lockstep::cpu {
namespace {

class HostDraftSteps final : public HostOp<DraftSteps> {
 public:
  HostDraftSteps(Context& context, const Sampler& sampler, const Selector& selector)
      : HostOp(context), sampler_(sampler), selector_(selector) {
    derived_.tokens.reserve(context.capacity.rows);
    derived_.sources.reserve(context.capacity.rows);
    derived_.lanes.reserve(context.capacity.slots);
    derived_.outputs.reserve(context.capacity.outputs);
  }

  const Step& committed(const Step& step) override {
    return derive(step, [&](const Lane& lane, const Verdict& verdict) {
      add_lane(lane, lane.position);
      derived_.lanes.back().snapshots = lane.snapshots;
      int source = lane.first_row;
      for (int i = 1; i < lane.rows; ++i) {
        if (lane.replying && (verdict.accepted >> i & 1) == 0) continue;
        add_row(step.tokens[lane.first_row + i], source);
        source = lane.first_row + i;
      }
      add_row(last_token(lane, verdict), source);
    });
  }

  const Step& block(const Step& step, Token mask) override {
    return derive(step, [&](const Lane& lane, const Verdict& verdict) {
      if (!lane.looks_ahead) return;
      const int position = step.outputs[verdict.output].position;
      add_lane(lane, position);
      add_row(last_token(lane, verdict), 0);
      for (int i = 1; i <= step.lookahead; ++i) {
        derived_.outputs.push_back({derived_.rows(), lane.slot, position + i});
        add_row(mask, 0);
      }
    });
  }

  const Step& single(const Step& step, int level) override {
    return derive(step, [&](const Lane& lane, const Verdict& verdict) {
      if (!lane.looks_ahead) return;
      const Output& anchor = step.outputs[verdict.output];
      const int row = derived_.rows();
      add_lane(lane, anchor.position - 1 + level);
      derived_.outputs.push_back({row, lane.slot, anchor.position + 1 + level});
      if (level == 0) return add_row(last_token(lane, verdict), anchor.row);
      const DraftLevel& before = selector_.levels(row)[level - 1];
      add_row(before.tokens[before.chosen], row);
    });
  }

 private:
  const Step& derive(const Step& step, const auto& add) {
    derived_.tokens.clear();
    derived_.sources.clear();
    derived_.lanes.clear();
    derived_.outputs.clear();
    derived_.lookahead = step.lookahead;
    for (size_t i = 0; i < step.lanes.size(); ++i) {
      add(step.lanes[i], step.outputs.empty() ? Verdict{} : sampler_.verdicts()[i]);
    }
    return derived_;
  }

  Token last_token(const Lane& lane, const Verdict& verdict) const {
    return verdict.output >= 0 ? sampler_.draws()[verdict.output].token : lane.next;
  }

  void add_lane(const Lane& from, int position) {
    derived_.lanes.push_back({.slot = from.slot,
                              .position = position,
                              .first_row = derived_.rows(),
                              .pages = from.pages});
  }

  void add_row(Token token, int source) {
    derived_.tokens.push_back(token);
    derived_.sources.push_back(source);
    ++derived_.lanes.back().rows;
  }

  const Sampler& sampler_;
  const Selector& selector_;
  Step derived_;
};

}  // namespace

std::unique_ptr<DraftSteps> make_draft_steps(Context& context, const Sampler& sampler,
                                             const Selector& selector) {
  return std::make_unique<HostDraftSteps>(context, sampler, selector);
}

}  // namespace lockstep::cpu
