// Highway includes this file once for each instruction set.
#include "backends/cpu/kernels.h"

#ifndef HWY_TARGET_INCLUDE
#ifdef __x86_64__
// Highway's own baseline has a single lane under GCC 12, and the tiles need at least four.
#define HWY_BASELINE_TARGETS HWY_SSSE3
#define HWY_DISABLED_TARGETS (~(HWY_SSSE3 | HWY_AVX2 | HWY_AVX3))
#else
// Every 64-bit Arm has NEON. With dispatch, Highway would also ask for the crypto extension.
#define HWY_COMPILE_ONLY_STATIC
#define TOOLCHAIN_MISS_SYS_AUXV_H
#endif
#define HWY_TARGET_INCLUDE "backends/cpu/kernels.cc"
#endif

#include <hwy/foreach_target.h>
#include <sys/auxv.h>

#include "backends/cpu/kernels/attention-inl.h"
#include "backends/cpu/kernels/block_attention-inl.h"
#include "backends/cpu/kernels/gated_delta-inl.h"
#include "backends/cpu/kernels/logits-inl.h"
#include "backends/cpu/kernels/projection-inl.h"
#include "backends/cpu/kernels/rotation-inl.h"

namespace lockstep::cpu::HWY_NAMESPACE {

constexpr Kernels kKernels = {
    .route = HWY_TARGET == HWY_AVX3   ? "avx512-vnni"
             : HWY_TARGET == HWY_AVX2 ? "avx2"
                                      : "portable",
    .multiply = multiply<ByteDot>,
    .add = add,
    .gate = gate,
    .normalize = normalize,
    .apply_norm = apply_norm,
    .add_gated = add_gated,
    .quantize = quantize,
    .rotate = rotate,
    .cache_accepted = cache_accepted,
    .cache_row = cache_row,
    .attend = attend,
    .store_context = store_context,
    .attend_block = attend_block,
    .gated_delta = gated_delta,
    .copy_logits = copy_logits,
    .divide = divide,
    .argmax = argmax,
    .sum_exp = sum_exp,
    .sum = sum,
};

}  // namespace lockstep::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace lockstep::cpu {

std::vector<Route> tuned_routes() {
#ifdef __x86_64__
  const int64_t targets = hwy::SupportedTargets();
  return {
      {&N_AVX3::kKernels, "512-bit vectors with 8-bit dot products",
       (targets & HWY_AVX3) != 0 && __builtin_cpu_supports("avx512vnni")},
      {&N_AVX2::kKernels, "256-bit vectors", (targets & HWY_AVX2) != 0},
  };
#else
  static constexpr Kernels kDotProduct = [] {
    Kernels kernels = HWY_NAMESPACE::kKernels;
    kernels.route = "neon-dotprod";
    kernels.multiply = HWY_NAMESPACE::multiply<HWY_NAMESPACE::SignedByteDot>;
    return kernels;
  }();
  return {{&kDotProduct, "128-bit vectors with 8-bit dot products",
           (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0}};
#endif
}

const Kernels& portable_kernels() { return HWY_STATIC_DISPATCH(kKernels); }

}  // namespace lockstep::cpu
#endif
