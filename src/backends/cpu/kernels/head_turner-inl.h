// The norm and the rotation of a head at one position.
#if defined(LOCKSTEP_CPU_HEAD_TURNER_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_CPU_HEAD_TURNER_INL_H
#undef LOCKSTEP_CPU_HEAD_TURNER_INL_H
#else
#define LOCKSTEP_CPU_HEAD_TURNER_INL_H
#endif

#include <algorithm>

#include "backends/cpu/kernels/kv_page-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

class HeadTurner {
 public:
  HeadTurner(const AttentionSpec& spec, int position)
      : HeadTurner(spec, position, spec.shape.head_size, spec.shape.format == KvFormat::kK3V8) {}

  HeadTurner(const AttentionSpec& spec, int position, int size, bool hadamard)
      : size_(size), pairs_(static_cast<int>(spec.frequencies.size())), hadamard_(hadamard) {
    for (int i = 0; i < pairs_; ++i) {
      const float angle = static_cast<float>(position) * spec.frequencies[i];
      cosines_[i] = std::cos(angle) * spec.rotation_gain;
      sines_[i] = std::sin(angle) * spec.rotation_gain;
    }
  }

  void operator()(const float* in, const Norm& norm, float* out) const {
    if (norm.gain.empty()) {
      std::copy_n(in, size_, out);
    } else {
      apply_norm(in, size_, norm, out);
    }
    for (int i = 0; i < pairs_; ++i) {
      const float a = out[i];
      const float b = out[i + pairs_];
      out[i] = a * cosines_[i] - b * sines_[i];
      out[i + pairs_] = b * cosines_[i] + a * sines_[i];
    }
    if (hadamard_) hadamard::rotate(std::span<float, hadamard::kSize>(out, hadamard::kSize));
  }

 private:
  int size_;
  int pairs_;
  bool hadamard_;
  float cosines_[kMaxHeadSize / 2];
  float sines_[kMaxHeadSize / 2];
};

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
