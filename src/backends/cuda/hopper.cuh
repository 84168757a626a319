// Thin wrappers over the instructions of sm_90a. Kernels that call them have their bodies under
// `#if LOCKSTEP_HOPPER`, so that the same file compiles for other cards.
#pragma once

#include "backends/cuda/ptx.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define LOCKSTEP_HOPPER 1
#else
#define LOCKSTEP_HOPPER 0
#endif

namespace lockstep::cuda {

struct Barrier {
  uint64_t state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals));
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ void wait(int parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "@!done bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Orders this thread's accesses to shared memory with those of the copy engine.
__device__ inline void fence_copy_engine() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

enum class Eviction : uint64_t { kFirst = 0x12F0000000000000, kNormal = 0x1000000000000000 };

// Arrives at `done`, whose phase then also waits for the bytes.
__device__ inline void bulk_copy(void* to, const void* from, int bytes, Barrier& done,
                                 Eviction eviction) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&done)),
      "r"(bytes)
      : "memory");
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&done)), "l"(static_cast<uint64_t>(eviction))
      : "memory");
}

__device__ inline uint4 load_relaxed(const uint4* from) {
  uint4 v;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from)
               : "memory");
  return v;
}

__device__ inline void store_relaxed(uint4* to, uint4 v) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(v.x), "r"(v.y),
               "r"(v.z), "r"(v.w)
               : "memory");
}

// A barrier for the block's first kThreads threads.
template <int kThreads>
__device__ inline void sync_first_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

__device__ inline void group_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void group_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int kPending>
__device__ inline void group_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a register's use across a fence or a wait.
__device__ inline void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
__device__ inline void pin(uint32_t& x) { asm volatile("" : "+r"(x)::"memory"); }

// Describes unswizzled core matrices in shared memory, by the bytes between neighbours along K and
// along N. Adding bytes / 16 to it moves the start.
__device__ inline uint64_t matrix_descriptor(uint32_t address, int along_k, int along_n) {
  return (address >> 4 | along_k >> 4 << 16) | uint64_t(along_n >> 4) << 32;
}

// clang-format off
#define SUMS4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS16(i) SUMS4(i), SUMS4(i + 4), SUMS4(i + 8), SUMS4(i + 12)
#define FIRST16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FIRST32 FIRST16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FIRST64 FIRST32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
                        ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define GROUP_MMA(n, sums, inputs, ...)                                                    \
  if constexpr (N == n)                                                                    \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 {" sums "}, "     \
                 inputs ", 1, 1, 1, 0;"                                                    \
                 : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

// d[64 x N] += a[64 x 16] b[16 x N] for four warps, with the same bits as warp_mma.
template <int N>
__device__ inline void group_mma(float (&d)[N / 2], const uint32_t (&a)[4], uint64_t b) {
  static_assert(N == 32 || N == 64 || N == 128);
  GROUP_MMA(32, FIRST16, "{%16,%17,%18,%19}, %20", SUMS16(0));
  GROUP_MMA(64, FIRST32, "{%32,%33,%34,%35}, %36", SUMS16(0), SUMS16(16));
  GROUP_MMA(128, FIRST64, "{%64,%65,%66,%67}, %68", SUMS16(0), SUMS16(16), SUMS16(32), SUMS16(48));
}
// clang-format on

#undef GROUP_MMA
#undef FIRST64
#undef FIRST32
#undef FIRST16
#undef SUMS16
#undef SUMS4

}  // namespace lockstep::cuda
