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

// Convolves a head's channels of q, k or v, which are `part` of the history.
inline void convolve(const GatedDeltaSpec& spec, const float* in, int channel,
                     const DeltaState::History& history, int part, float* out) {
  constexpr int kPast = GatedDeltaShape::kConvTaps - 1;
  const float* taps = &spec.conv[channel];
  const int pitch = spec.shape.conv_channels();
  for (int i = 0; i < kDeltaSize; i += kLanes) {
    Floats sum = hn::Mul(load(taps + kPast * pitch + i), load(in + channel + i));
    LOCKSTEP_UNROLL
    for (int tap = kPast - 1; tap >= 0; --tap) {
      sum = hn::MulAdd(load(taps + tap * pitch + i), load(&history[tap][part][i]), sum);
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
    const int channel = heads[part] * kDeltaSize;
    convolve(spec, in, channel, history, part, parts[part]);
    std::copy_n(in + channel, kDeltaSize, row.transition.inputs[part].begin());
  }
  remember(history, row.transition.inputs);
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

inline void prefetch_row(const GatedDeltaShape& shape, int head, const float* in) {
  const int key_head = shape.key_head_of(head);
  for (const int index : {key_head, shape.key_heads + key_head, 2 * shape.key_heads + head,
                          2 * shape.key_heads + shape.value_heads + head}) {
    prefetch_far<sizeof DeltaRow::q>(in + index * kDeltaSize);
  }
}

HWY_INLINE void update_panel(float* panel, int column, const DeltaTransition& transition) {
  const Floats decay = splat(transition.decay);
  Floats change[kPanelVectors];
  LOCKSTEP_UNROLL
  for (int i = 0; i < kPanelVectors; ++i) change[i] = load(transition.change + column + i * kLanes);
  for (int key = 0; key < kDeltaSize; ++key) {
    const Floats k = splat(transition.k[key]);
    LOCKSTEP_UNROLL
    for (int i = 0; i < kPanelVectors; ++i) {
      float* cell = panel + key * kPanel + i * kLanes;
      store(hn::MulAdd(k, change[i], hn::Mul(decay, load(cell))), cell);
    }
  }
}

// The new state is decay S + k change^T, so its product with q follows from the old state's, and
// one pass reads the state for both k and q.
HWY_INLINE void advance_panel(float* panel, int column, DeltaRow& row) {
  Floats by_k[kPanelVectors];
  Floats by_q[kPanelVectors];
  LOCKSTEP_UNROLL
  for (int i = 0; i < kPanelVectors; ++i) by_k[i] = by_q[i] = hn::Zero(kF32);
  for (int key = 0; key < kDeltaSize; ++key) {
    LOCKSTEP_UNROLL
    for (int i = 0; i < kPanelVectors; ++i) {
      const Floats old = load(panel + key * kPanel + i * kLanes);
      by_k[i] = hn::MulAdd(old, splat(row.transition.k[key]), by_k[i]);
      by_q[i] = hn::MulAdd(old, splat(row.q[key]), by_q[i]);
    }
  }
  const Floats decay = splat(row.transition.decay);
  LOCKSTEP_UNROLL
  for (int i = 0; i < kPanelVectors; ++i) {
    float* v = row.v + column + i * kLanes;
    const Floats change = hn::Mul(splat(row.beta), hn::NegMulAdd(decay, by_k[i], load(v)));
    store(change, row.transition.change + column + i * kLanes);
    store(hn::MulAdd(splat(row.k_dot_q), change, hn::Mul(decay, by_q[i])), v);
  }
  update_panel(panel, column, row.transition);
}

HWY_NOINLINE inline void finish_row(const GatedDeltaSpec& spec, int head, const DeltaRow& row,
                                    int index, const HostRows& in, HostOperand& out) {
  const float* z = in.row(index) + spec.shape.conv_channels() + head * kDeltaSize;
  float* values = out.floats().row(index) + head * kDeltaSize;
  apply_norm(row.v, kDeltaSize, spec.norm, values);
  for (int i = 0; i < kDeltaSize; i += kLanes) {
    const Floats gate = load(z + i);
    store(hn::Mul(load(values + i), gated(gate, gate)), values + i);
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
      if (first + i + 1 < end) prefetch_row(spec.shape, head, in.row(first + i + 1));
      prepare_row(spec, head, in.row(first + i), state.history, rows[i]);
    }
    for (int column = 0; column < kDeltaSize; column += kPanel) {
      for (int i = 0; i < count; ++i)
        advance_panel(state.matrix + column * kDeltaSize, column, rows[i]);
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
    log[row - 1].inputs = drafts[row - 1].transition.inputs;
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
      advance_panel(panel, column, drafts[row - 1]);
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
