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
  // At the barrier that lies in the same place in the cluster's block `rank`.
  __device__ void arrive_in(int rank) {
    asm volatile(
        "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(shared_address(this)),
        "r"(rank)
        : "memory");
  }
  // Arrives, and makes the phase wait for copies of this many bytes too.
  __device__ void expect(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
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

// Counts towards the bytes that `done` expects.
__device__ inline void expected_copy(void* to, const void* from, int bytes, Barrier& done,
                                     Eviction eviction) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&done)), "l"(static_cast<uint64_t>(eviction))
      : "memory");
}

// Arrives at `done`, whose phase then also waits for the bytes.
__device__ inline void bulk_copy(void* to, const void* from, int bytes, Barrier& done,
                                 Eviction eviction) {
  done.expect(bytes);
  expected_copy(to, from, bytes, done, eviction);
}

// An expected copy to the same place in each of the cluster's first `blocks` blocks.
__device__ inline void multicast_copy(void* to, const void* from, int bytes, Barrier& done,
                                      int blocks) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&done)), "h"(uint16_t((1 << blocks) - 1))
      : "memory");
}

__device__ inline void bulk_prefetch_to_l2(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

// For every thread of the cluster. Barriers that were made before it may be used from any block.
__device__ inline void sync_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::
          : "memory");
}

// A warp group's registers for each thread, a multiple of 8. The groups share what the block was
// launched with, and each role must be one branch of the kernel.
template <int kRegisters>
__device__ inline void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
__device__ inline void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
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

// Under a predicate. From an `if`, the compiler would make a branch for each of a run of these.
__device__ inline float2 load_or_zero(bool wanted, const float2* from) {
  float2 v{};
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %2, 0; @p ld.global.v2.f32 {%0,%1}, [%3]; }"
               : "+f"(v.x), "+f"(v.y)
               : "r"(int{wanted}), "l"(from)
               : "memory");
  return v;
}
__device__ inline void store_if(bool wanted, float2* to, float2 v) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %0, 0; @p st.global.v2.f32 [%1], {%2,%3}; }" ::"r"(
                   int{wanted}),
               "l"(to), "f"(v.x), "f"(v.y)
               : "memory");
}
__device__ inline void store_if(bool wanted, float* to, float v) {
  asm volatile(
      "{ .reg .pred p; setp.ne.s32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"(int{wanted}),
      "l"(to), "f"(v)
      : "memory");
}

// A barrier for the block's first kThreads threads.
template <int kThreads>
__device__ inline void sync_first_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

// The block's barrier `name`, from 1 to 15, opens when `threads` have waited or arrived at it.
__device__ inline void sync_named(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}
__device__ inline void arrive_named(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

inline constexpr int kGroupThreads = 4 * kWarpSize;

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
  constexpr uint32_t kInBlock = 0x3FFFF;  // higher bits tell the block's rank in its cluster
  return ((address & kInBlock) >> 4 | along_k >> 4 << 16) | uint64_t(along_n >> 4) << 32;
}

// clang-format off
// The numbers of the registers that hold the sums of N tokens, but the first.
#define LOCKSTEP_SUMS_16(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7)
#define LOCKSTEP_SUMS_24(X) LOCKSTEP_SUMS_16(X) X(8) X(9) X(10) X(11)
#define LOCKSTEP_SUMS_32(X) LOCKSTEP_SUMS_24(X) X(12) X(13) X(14) X(15)
#define LOCKSTEP_SUMS_40(X) LOCKSTEP_SUMS_32(X) X(16) X(17) X(18) X(19)
#define LOCKSTEP_SUMS_48(X) LOCKSTEP_SUMS_40(X) X(20) X(21) X(22) X(23)
#define LOCKSTEP_SUMS_56(X) LOCKSTEP_SUMS_48(X) X(24) X(25) X(26) X(27)
#define LOCKSTEP_SUMS_64(X) LOCKSTEP_SUMS_56(X) X(28) X(29) X(30) X(31)
#define LOCKSTEP_SUMS_72(X) LOCKSTEP_SUMS_64(X) X(32) X(33) X(34) X(35)
#define LOCKSTEP_SUMS_80(X) LOCKSTEP_SUMS_72(X) X(36) X(37) X(38) X(39)
#define LOCKSTEP_SUMS_88(X) LOCKSTEP_SUMS_80(X) X(40) X(41) X(42) X(43)
#define LOCKSTEP_SUMS_96(X) LOCKSTEP_SUMS_88(X) X(44) X(45) X(46) X(47)
#define LOCKSTEP_SUMS_104(X) LOCKSTEP_SUMS_96(X) X(48) X(49) X(50) X(51)
#define LOCKSTEP_SUMS_112(X) LOCKSTEP_SUMS_104(X) X(52) X(53) X(54) X(55)
#define LOCKSTEP_SUMS_120(X) LOCKSTEP_SUMS_112(X) X(56) X(57) X(58) X(59)
#define LOCKSTEP_SUMS_128(X) LOCKSTEP_SUMS_120(X) X(60) X(61) X(62) X(63)
#define LOCKSTEP_SUM_NAME(i) ",%" #i
#define LOCKSTEP_SUM_OPERAND(i) , "+f"(d[i])
#define LOCKSTEP_GROUP_MMA(n, inputs, flag)                                            \
  if constexpr (N == n)                                                                \
    asm volatile("{ .reg .pred adds; setp.ne.s32 adds, " flag ", 0;"                   \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 {%0"          \
                 LOCKSTEP_SUMS_##n(LOCKSTEP_SUM_NAME) "}, " inputs ", adds, 1, 1, 0; }"\
                 : "+f"(d[0]) LOCKSTEP_SUMS_##n(LOCKSTEP_SUM_OPERAND)                  \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{adds}))

// d[64 x N] += a[64 x 16] b[16 x N] for four warps, with the same bits as warp_mma. Unless it
// `adds`, d counts as zero.
template <int N>
__device__ inline void group_mma(float (&d)[N / 2], const uint32_t (&a)[4], uint64_t b,
                                 bool adds = true) {
  static_assert(N >= 24 && N <= 128 && N % 8 == 0);
  LOCKSTEP_GROUP_MMA(24, "{%12,%13,%14,%15}, %16", "%17");
  LOCKSTEP_GROUP_MMA(32, "{%16,%17,%18,%19}, %20", "%21");
  LOCKSTEP_GROUP_MMA(40, "{%20,%21,%22,%23}, %24", "%25");
  LOCKSTEP_GROUP_MMA(48, "{%24,%25,%26,%27}, %28", "%29");
  LOCKSTEP_GROUP_MMA(56, "{%28,%29,%30,%31}, %32", "%33");
  LOCKSTEP_GROUP_MMA(64, "{%32,%33,%34,%35}, %36", "%37");
  LOCKSTEP_GROUP_MMA(72, "{%36,%37,%38,%39}, %40", "%41");
  LOCKSTEP_GROUP_MMA(80, "{%40,%41,%42,%43}, %44", "%45");
  LOCKSTEP_GROUP_MMA(88, "{%44,%45,%46,%47}, %48", "%49");
  LOCKSTEP_GROUP_MMA(96, "{%48,%49,%50,%51}, %52", "%53");
  LOCKSTEP_GROUP_MMA(104, "{%52,%53,%54,%55}, %56", "%57");
  LOCKSTEP_GROUP_MMA(112, "{%56,%57,%58,%59}, %60", "%61");
  LOCKSTEP_GROUP_MMA(120, "{%60,%61,%62,%63}, %64", "%65");
  LOCKSTEP_GROUP_MMA(128, "{%64,%65,%66,%67}, %68", "%69");
}
// clang-format on

}  // namespace lockstep::cuda
