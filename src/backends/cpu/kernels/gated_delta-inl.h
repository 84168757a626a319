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
  float k[kDeltaSize];
  float v[kDeltaSize];  // becomes the output
  float decay;
  float beta;
  float k_dot_q;
};

// Convolves a head's channels, and moves their history on by a row.
inline void convolve(const GatedDeltaSpec& spec, const float* in, int channel,
                     float (&history)[GatedDeltaShape::kConvTaps - 1][kDeltaSize], float* out) {
  constexpr int kPast = GatedDeltaShape::kConvTaps - 1;
  const float* taps = &spec.conv[channel];
  const int pitch = spec.shape.conv_channels();
  for (int i = 0; i < kDeltaSize; i += kLanes) {
    Floats newer = load(in + channel + i);
    Floats sum = hn::Mul(load(taps + kPast * pitch + i), newer);
    LOCKSTEP_UNROLL
    for (int tap = kPast - 1; tap >= 0; --tap) {
      const Floats older = load(history[tap] + i);
      sum = hn::MulAdd(load(taps + tap * pitch + i), older, sum);
      store(newer, history[tap] + i);
      newer = older;
    }
    store(gated(sum, sum), out + i);
  }
}

inline void prepare_row(const GatedDeltaSpec& spec, int head, const float* in, DeltaState& state,
                        DeltaRow& row) {
  const GatedDeltaShape& shape = spec.shape;
  const int key_head = head % shape.key_heads;
  convolve(spec, in, key_head * kDeltaSize, state.history[0], row.q);
  convolve(spec, in, (shape.key_heads + key_head) * kDeltaSize, state.history[1], row.k);
  convolve(spec, in, (2 * shape.key_heads + head) * kDeltaSize, state.history[2], row.v);
  constexpr float kEpsilon = 1e-6F;
  scale(row.q, kDeltaSize, 1 / std::sqrt((dot(row.q, row.q, kDeltaSize) + kEpsilon) * kDeltaSize));
  scale(row.k, kDeltaSize, 1 / std::sqrt(dot(row.k, row.k, kDeltaSize) + kEpsilon));
  row.k_dot_q = dot(row.k, row.q, kDeltaSize);

  const float* gates = in + shape.conv_channels() + shape.output_width();
  const float a = gates[head] + spec.decay_bias[head];
  const float softplus = std::max(a, 0.0F) + std::log1p(std::exp(-std::abs(a)));
  row.decay = std::exp(spec.decay[head] * softplus);
  row.beta = 1 / (1 + std::exp(-gates[shape.value_heads + head]));
}

inline void prefetch_row(const GatedDeltaShape& shape, int head, const float* in) {
  const int key_head = head % shape.key_heads;
  for (const int index : {key_head, shape.key_heads + key_head, 2 * shape.key_heads + head,
                          2 * shape.key_heads + shape.value_heads + head}) {
    prefetch<sizeof DeltaRow::q>(in + index * kDeltaSize);
  }
}

// The new state is decay S + k delta^T, so its product with q follows from the old state's, and one
// pass reads the state for both k and q.
HWY_INLINE void advance_panel(float* panel, int column, DeltaRow& row) {
  Floats by_k[kPanelVectors];
  Floats by_q[kPanelVectors];
  LOCKSTEP_UNROLL
  for (int i = 0; i < kPanelVectors; ++i) by_k[i] = by_q[i] = hn::Zero(kF32);
  for (int key = 0; key < kDeltaSize; ++key) {
    LOCKSTEP_UNROLL
    for (int i = 0; i < kPanelVectors; ++i) {
      const Floats old = load(panel + key * kPanel + i * kLanes);
      by_k[i] = hn::MulAdd(old, splat(row.k[key]), by_k[i]);
      by_q[i] = hn::MulAdd(old, splat(row.q[key]), by_q[i]);
    }
  }
  const Floats decay = splat(row.decay);
  Floats delta[kPanelVectors];
  LOCKSTEP_UNROLL
  for (int i = 0; i < kPanelVectors; ++i) {
    float* v = row.v + column + i * kLanes;
    delta[i] = hn::Mul(splat(row.beta), hn::NegMulAdd(decay, by_k[i], load(v)));
    store(hn::MulAdd(splat(row.k_dot_q), delta[i], hn::Mul(decay, by_q[i])), v);
  }
  for (int key = 0; key < kDeltaSize; ++key) {
    const Floats k = splat(row.k[key]);
    LOCKSTEP_UNROLL
    for (int i = 0; i < kPanelVectors; ++i) {
      float* cell = panel + key * kPanel + i * kLanes;
      store(hn::MulAdd(k, delta[i], hn::Mul(decay, load(cell))), cell);
    }
  }
}

inline void finish_row(const GatedDeltaSpec& spec, int head, const DeltaRow& row, int index,
                       const HostRows& in, HostOperand& out) {
  const float* z = in.row(index) + spec.shape.conv_channels() + head * kDeltaSize;
  float* values = out.floats().row(index) + head * kDeltaSize;
  apply_norm(row.v, kDeltaSize, spec.norm, values);
  for (int i = 0; i < kDeltaSize; i += kLanes) {
    const Floats gate = load(z + i);
    store(hn::Mul(load(values + i), gated(gate, gate)), values + i);
  }
  quantize(out, index, head * kDeltaSize / kGroup, kDeltaSize / kGroup);
}

inline void gated_delta(const GatedDeltaSpec& spec, const Lane& lane, int head, DeltaState& state,
                        const HostRows& in, HostOperand& out) {
  constexpr int kRun = 16;
  if (lane.position == 0) std::memset(&state, 0, sizeof state);
  DeltaRow rows[kRun];
  const int end = lane.first_row + lane.rows;
  for (int first = lane.first_row; first < end; first += kRun) {
    const int count = std::min(kRun, end - first);
    for (int i = 0; i < count; ++i) {
      if (first + i + 1 < end) prefetch_row(spec.shape, head, in.row(first + i + 1));
      prepare_row(spec, head, in.row(first + i), state, rows[i]);
    }
    for (int column = 0; column < kDeltaSize; column += kPanel) {
      for (int i = 0; i < count; ++i)
        advance_panel(state.matrix + column * kDeltaSize, column, rows[i]);
    }
    for (int i = 0; i < count; ++i) finish_row(spec, head, rows[i], first + i, in, out);
  }
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
