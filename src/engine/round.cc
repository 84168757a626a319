#include "engine/round.h"

namespace lockstep {

Round::Round(Device& device, const Checkpoint& checkpoint, const EngineOptions& options,
             const MemoryPlan& plan)
    : backend_(device.open(plan.capacity)),
      model_(*backend_, plan.capacity, checkpoint, options.kv),
      vocabulary_(options.tokens > 0 ? options.tokens : model_.config().vocabulary),
      drafter_page_bytes_(plan.draft.drafter.footprint.per_page),
      sampler_(backend_->make_sampler({model_.config().vocabulary, vocabulary_})) {
  if (const auto source = drafter_source(plan.draft.kind, checkpoint, options)) {
    drafter_ = load_drafter(*source, *backend_, plan.capacity, model_, *sampler_);
  }
  if (plan.draft.kind != DrafterKind::kOff) clock_ = backend_->make_clock();
  program_ = backend_->make_program([this](const Step& step) { pass(step); });
}

void Round::pass(const Step& step) {
  if (clock_) clock_->mark(kStart);
  model_.forward(step);
  sampler_->run(step, model_.logits());
  if (clock_) clock_->mark(kVerified);
  if (!drafter_) return;
  drafter_->commit(step);
  clock_->mark(kCommitted);
  if (step.lookahead == 0) return;
  drafter_->draft(step);
  clock_->mark(kDrafted);
}

PhaseSeconds Round::run(const Step& step) {
  program_->run(step);
  return {.verify = clock_ ? clock_->seconds(kStart, kVerified) : 0,
          .commit = drafter_ ? clock_->seconds(kVerified, kCommitted) : 0,
          .draft = step.lookahead > 0 ? clock_->seconds(kCommitted, kDrafted) : 0};
}

void Round::save_page(int32_t page, std::span<std::byte> to) const {
  model_.save_page(page, to.subspan(drafter_page_bytes_));
  if (drafter_) drafter_->save_page(page, to.first(drafter_page_bytes_));
}

void Round::restore_page(int32_t page, std::span<const std::byte> from) {
  model_.restore_page(page, from.subspan(drafter_page_bytes_));
  if (drafter_) drafter_->restore_page(page, from.first(drafter_page_bytes_));
}

void Round::list_regions(int slot, std::vector<Region>& regions) const {
  model_.list_regions(slot, regions);
  if (drafter_) drafter_->list_regions(slot, regions);
}

}  // namespace lockstep
