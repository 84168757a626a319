#include "engine/draft_plan.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "engine/speculation/costs.h"

namespace lockstep {
namespace {

// Where memory is short: each draft takes a row of logits, and a log in every recurrent layer.
constexpr int kFewDrafts = 3;

}  // namespace

void check_draft_options(const DraftOptions& draft) {
  if (draft.width < 0 || draft.width > kMaxTreeRows) {
    fail("the draft width is {}, but must be auto or from 1 to {}", draft.width, kMaxTreeRows);
  }
  if (draft.branches != 0 && draft.width == 0) fail("draft branches need a fixed draft width");
  if (draft.branches < 0 || draft.branches > kMaxTreeRows - draft.width) {
    fail("there are {} draft branches, but a width of {} leaves room for 0 to {}", draft.branches,
         draft.width, kMaxTreeRows - draft.width);
  }
  if (draft.forced && (*draft.forced < 0 || *draft.forced > kMaxDrafts)) {
    fail("{} drafts are forced, but there can be from 0 to {}", *draft.forced, kMaxDrafts);
  }
  if (draft.kind == DrafterKind::kModel && draft.model == nullptr) {
    fail("drafts from a model need that model");
  }
}

std::vector<DraftPlan> draft_plans(const Device& device, const Checkpoint& checkpoint,
                                   const EngineOptions& options) {
  const DraftOptions& draft = options.draft;
  check_draft_options(draft);
  const bool adaptive = draft.width == 0;
  const DraftPlan off{.reply_rows = options.lanes};
  const auto plan_of = [&](DrafterKind kind, int drafts) {
    DraftPlan plan{.kind = kind,
                   .lookup = kind == DrafterKind::kLookup || draft.lookup,
                   .drafts = drafts,
                   .reply_rows = options.lanes * (drafts + 1)};
    if (adaptive)
      plan.reply_rows = std::max(options.lanes, std::min(plan.reply_rows, kMostReplyRows));
    if (const auto source = drafter_source(kind, checkpoint, options)) {
      plan.drafter = describe_drafter(*source, device);
    }
    return kind == DrafterKind::kOff || draft.width == 1 ? off : plan;
  };

  const int drafts = adaptive ? kMaxDrafts : draft.width - 1 + draft.branches;
  if (draft.kind != DrafterKind::kAuto) return {plan_of(draft.kind, drafts)};

  std::vector<DraftPlan> plans;
  try {
    if (has_mtp_head(checkpoint)) plans.push_back(plan_of(DrafterKind::kMtp, drafts));
  } catch (const Error& error) {
    log::info("the model's MTP head is not used: {}", error.what());
  }
  plans.push_back(plan_of(DrafterKind::kLookup, drafts));
  if (adaptive) plans.push_back(plan_of(DrafterKind::kLookup, kFewDrafts));
  plans.push_back(off);
  return plans;
}

std::optional<DrafterSource> drafter_source(DrafterKind kind, const Checkpoint& checkpoint,
                                            const EngineOptions& options) {
  if (kind != DrafterKind::kMtp && kind != DrafterKind::kModel) return std::nullopt;
  return DrafterSource{checkpoint, kind == DrafterKind::kModel ? options.draft.model : nullptr,
                       options.kv};
}

}  // namespace lockstep
