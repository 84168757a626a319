#include "engine/masker.h"

namespace lockstep {

Masker::Masker(const Capacity& capacity) : slots_(capacity.slots) {
  rows_.reserve(capacity.outputs);
}

void Masker::attach(Step& step, std::span<Sequence> running) {
  for (const Sequence& sequence : running) slots_[sequence.slot] = &sequence;
  step.masks = nullptr;
  rows_.clear();
  auto lane = step.lanes.begin();
  for (const Output& output : step.outputs) {
    while (lane->slot != output.slot) ++lane;
    const Sequence& sequence = *slots_[output.slot];
    Row& row = rows_.emplace_back();
    if (!sequence.guide || output.token != Output::kDraw) continue;
    row.guide = sequence.guide.get();
    if (lane->replying) row.path = sequence.drafts.path_to(output.row - lane->first_row);
    try {
      row.restricted = row.guide->restricts(row.path);
    } catch (...) {
      row.failure = std::current_exception();
    }
    if (row.restricted) step.masks = this;
  }
}

bool Masker::write(int output, TokenMask mask) noexcept {
  Row& row = rows_[output];
  if (!row.restricted) return false;
  try {
    row.guide->write_mask(row.path, mask);
    return true;
  } catch (...) {
    row.failure = std::current_exception();
    return false;
  }
}

void Masker::follow(int output, Token token) {
  const Row& row = rows_[output];
  if (row.guide == nullptr) return;
  if (row.failure) std::rethrow_exception(row.failure);
  if (row.restricted && !row.guide->allows({}, token)) {
    fail("the model gave no probability to any token that the grammar allows");
  }
  row.guide->append(token);
}

}  // namespace lockstep
