// The Gated DeltaNet recurrence of one value head, row after row. The state's columns are
// independent, so it lies in panels of columns, and a panel stays in the first cache over a run of
// rows.
#if defined(LOCKSTEP_CPU_GATED_DELTA_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_CPU_GATED_DELTA_INL_H
#undef LOCKSTEP_CPU_GATED_DELTA_INL_H
#else
#define LOCKSTEP_CPU_GATED_DELTA_INL_H
#endif

#include <algorithm>
#include <bit>
#include <cstring>

#include "backends/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

constexpr int kDeltaSize = DeltaState::kSize;
constexpr int kPanelVectors = 4;
constexpr int kPanel = kPanelVectors * kLanes;

// What the recurrence needs of a row.
struct alignas(64) DeltaRow {
  float q[kDeltaSize];
  float v[kDeltaSize];  // becomes the output
  DeltaTransition transition;
  float beta;
  float k_dot_q;
};

inline void remember(DeltaState::History& history, const DeltaState::Inputs& inputs) {
  std::shift_left(history.begin(), history.end(), 1);
  history.back() = inputs;
}

// Convolves a head's channels of q, k or v, which are `part` of the history, and moves that on.
inline void convolve(const GatedDeltaSpec& spec, const float* in, int channel,
                     DeltaState::History& history, int part, float* out) {
  constexpr int kPast = GatedDeltaShape::kConvTaps - 1;
  const float* taps = &spec.conv[channel];
  const int pitch = spec.shape.conv_channels();
  for (int i = 0; i < kDeltaSize; i += kLanes) {
    Floats input = load(in + channel + i);
    Floats sum = hn::Mul(load(taps + kPast * pitch + i), input);
    LOCKSTEP_UNROLL
    for (int tap = kPast - 1; tap >= 0; --tap) {
      const Floats older = load(&history[tap][part][i]);
      store(input, &history[tap][part][i]);
      input = older;
      sum = hn::MulAdd(load(taps + tap * pitch + i), input, sum);
    }
    store(gated(sum, sum), out + i);
  }
}

// Moves the history on by a row. This and finish_row() exist once, so that the compiler cannot
// round a draft in another way than a committed row.
HWY_NOINLINE inline void prepare_row(const GatedDeltaSpec& spec, int head, const float* in,
                                     DeltaState::History& history, DeltaRow& row) {
  const GatedDeltaShape& shape = spec.shape;
  const int key_head = shape.key_head_of(head);
  float* k = row.transition.k;
  const int heads[] = {key_head, shape.key_heads + key_head, 2 * shape.key_heads + head};
  float* parts[] = {row.q, k, row.v};
  for (int part = 0; part < 3; ++part) {
    convolve(spec, in, heads[part] * kDeltaSize, history, part, parts[part]);
  }
  constexpr float kEpsilon = 1e-6F;
  scale(row.q, kDeltaSize, 1 / std::sqrt((dot(row.q, row.q, kDeltaSize) + kEpsilon) * kDeltaSize));
  scale(k, kDeltaSize, 1 / std::sqrt(dot(k, k, kDeltaSize) + kEpsilon));
  row.k_dot_q = dot(k, row.q, kDeltaSize);

  const float* gates = in + shape.conv_channels() + shape.output_width();
  const float a = gates[head] + spec.decay_bias[head];
  const float softplus = std::max(a, 0.0F) + std::log1p(std::exp(-std::abs(a)));
  row.transition.decay = std::exp(spec.decay[head] * softplus);
  row.beta = 1 / (1 + std::exp(-gates[shape.value_heads + head]));
}

// A panel's share of a row's q, k, v and z.
HWY_INLINE void prefetch_row(const GatedDeltaShape& shape, int head, int column, const float* in) {
  const int key_head = shape.key_head_of(head);
  for (const int index : {key_head, shape.key_heads + key_head, 2 * shape.key_heads + head,
                          2 * shape.key_heads + shape.value_heads + head}) {
    prefetch_far<sizeof(float) * kPanel>(in + index * kDeltaSize + column);
  }
}

// One pass over a panel. It may apply a transition, and it may then work out the next row's
// transition and output. That row's state is decay S + k change^T, so its product with q follows
// from this state's.
template <bool kApplies, bool kReads>
HWY_INLINE void pass_panel(float* panel, int column, const DeltaTransition* done, DeltaRow* next) {
  Floats change[kPanelVectors];
  Floats by_k[kPanelVectors];
  Floats by_q[kPanelVectors];
  LOCKSTEP_UNROLL
  for (int i = 0; i < kPanelVectors; ++i) {
    by_k[i] = by_q[i] = hn::Zero(kF32);
    if constexpr (kApplies) change[i] = load(done->change + column + i * kLanes);
  }
  const Floats fade = splat(kApplies ? done->decay : 1);
  for (int key = 0; key < kDeltaSize; ++key, panel += kPanel) {
    const Floats done_k = splat(kApplies ? done->k[key] : 0);
    const Floats k = splat(kReads ? next->transition.k[key] : 0);
    const Floats q = splat(kReads ? next->q[key] : 0);
    LOCKSTEP_UNROLL
    for (int i = 0; i < kPanelVectors; ++i) {
      Floats cell = load(panel + i * kLanes);
      if constexpr (kApplies) {
        cell = hn::MulAdd(done_k, change[i], hn::Mul(fade, cell));
        store(cell, panel + i * kLanes);
      }
      by_k[i] = hn::MulAdd(cell, k, by_k[i]);
      by_q[i] = hn::MulAdd(cell, q, by_q[i]);
    }
  }
  if constexpr (kReads) {
    const Floats decay = splat(next->transition.decay);
    LOCKSTEP_UNROLL
    for (int i = 0; i < kPanelVectors; ++i) {
      float* v = next->v + column + i * kLanes;
      change[i] = hn::Mul(splat(next->beta), hn::NegMulAdd(decay, by_k[i], load(v)));
      store(change[i], next->transition.change + column + i * kLanes);
      store(hn::MulAdd(splat(next->k_dot_q), change[i], hn::Mul(decay, by_q[i])), v);
    }
  }
}

HWY_INLINE void update_panel(float* panel, int column, const DeltaTransition& transition) {
  pass_panel<true, false>(panel, column, &transition, nullptr);
}

HWY_INLINE void read_panel(float* panel, int column, DeltaRow& row) {
  pass_panel<false, true>(panel, column, nullptr, &row);
}

HWY_NOINLINE inline void finish_row(const GatedDeltaSpec& spec, int head, const DeltaRow& row,
                                    int index, const HostRows& in, HostOperand& out) {
  const float* z = in.row(index) + spec.shape.conv_channels() + head * kDeltaSize;
  float* values = out.floats().row(index) + head * kDeltaSize;
  apply_norm(row.v, kDeltaSize, spec.norm, values);
  for (int i = 0; i < kDeltaSize; i += kLanes) {
    const Floats gate = load(z + i);
    const Floats factor = gated(spec.shape.sigmoid_gate ? splat(1) : gate, gate);
    store(hn::Mul(load(values + i), factor), values + i);
  }
  quantize(out, index, head * kDeltaSize / kGroup, kDeltaSize / kGroup);
}

inline void replay_history(DeltaState::History& history, const DeltaTransition* log, RowSet path) {
  for (; path != 0; path &= path - 1) remember(history, log[std::countr_zero(path) - 1].inputs);
}

inline void commit_accepted(DeltaState& state, const DeltaTransition* log, RowSet accepted) {
  replay_history(state.history, log, accepted);
  for (int column = 0; column < kDeltaSize; column += kPanel) {
    for (RowSet path = accepted; path != 0; path &= path - 1) {
      update_panel(state.matrix + column * kDeltaSize, column, log[std::countr_zero(path) - 1]);
    }
  }
}

inline void commit_rows(const GatedDeltaSpec& spec, const Lane& lane, int head, DeltaState& state,
                        const HostRows& in, HostOperand& out) {
  constexpr int kRun = 16;
  DeltaRow rows[kRun];
  const int end = lane.first_row + (lane.replying ? 1 : lane.rows);
  for (int first = lane.first_row; first < end; first += kRun) {
    const int count = std::min(kRun, end - first);
    for (int i = 0; i < count; ++i) {
      prepare_row(spec, head, in.row(first + i), state.history, rows[i]);
    }
    for (int column = 0; column < kDeltaSize; column += kPanel) {
      float* panel = state.matrix + column * kDeltaSize;
      read_panel(panel, column, rows[0]);
      for (int i = 1; i <= count; ++i) {
        const int later = first + kRun + i - 1;
        if (later < end) prefetch_row(spec.shape, head, column, in.row(later));
        if (i < count) pass_panel<true, true>(panel, column, &rows[i - 1].transition, &rows[i]);
      }
      update_panel(panel, column, rows[count - 1].transition);
    }
    for (int i = 0; i < count; ++i) finish_row(spec, head, rows[i], first + i, in, out);
  }
}

// Drafts work on a copy of the state. One that does not follow its parent takes a new copy, and
// replays the parent's path on it.
inline void try_drafts(const GatedDeltaSpec& spec, const Lane& lane, int head,
                       const DeltaState& state, DeltaTransition* log, const HostRows& in,
                       HostOperand& out) {
  const auto starts_over = [&](int row) { return row == 1 || lane.tree.parent(row) != row - 1; };
  const auto ancestors = [&](int row) { return lane.tree.path(lane.tree.parent(row)); };
  DeltaRow drafts[kMaxDrafts];
  DeltaState::History history = state.history;
  for (int row = 1; row < lane.rows; ++row) {
    if (row > 1 && starts_over(row)) {
      history = state.history;
      replay_history(history, log, ancestors(row));
    }
    prepare_row(spec, head, in.row(lane.first_row + row), history, drafts[row - 1]);
    log[row - 1].inputs = drafts[row - 1].transition.inputs = history.back();
  }

  alignas(64) float panel[kDeltaSize * kPanel];
  for (int column = 0; column < kDeltaSize; column += kPanel) {
    for (int row = 1; row < lane.rows; ++row) {
      if (starts_over(row)) {
        std::memcpy(panel, state.matrix + column * kDeltaSize, sizeof panel);
        for (RowSet path = ancestors(row); path != 0; path &= path - 1) {
          update_panel(panel, column, drafts[std::countr_zero(path) - 1].transition);
        }
      }
      read_panel(panel, column, drafts[row - 1]);
      update_panel(panel, column, drafts[row - 1].transition);
    }
  }
  for (int row = 1; row < lane.rows; ++row) {
    log[row - 1] = drafts[row - 1].transition;
    finish_row(spec, head, drafts[row - 1], lane.first_row + row, in, out);
  }
}

inline void gated_delta(const GatedDeltaSpec& spec, const Lane& lane, int head, DeltaState& state,
                        DeltaTransition* log, const HostRows& in, HostOperand& out) {
  if (lane.position == 0) {
    std::memset(&state, 0, sizeof state);
  } else {
    commit_accepted(state, log, lane.accepted);
  }
  commit_rows(spec, lane, head, state, in, out);
  if (lane.replying && lane.rows > 1) try_drafts(spec, lane, head, state, log, in, out);
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
