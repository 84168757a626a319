// One block of the flash route. A warp takes units and copies their queries, keys and values to
// shared memory. Two groups of four warps have half of the tile each, and overlap a page's softmax
// with the product of the page before and its values.
#pragma once

#include <type_traits>

#include "backends/cuda/attention/flash_rows.cuh"

namespace lockstep::cuda::flash {

inline constexpr int kRingSlots = 5;
// One whose results are being written, one whose copies have started, and one being taken.
inline constexpr int kOpenUnits = 3;

template <int kSize>
struct Shared {
  half queries[kTileOctets * kOctetRows * kSize];
  // Each holds a page's keys or its values. The keys run one page ahead.
  half slots[kRingSlots][kPageTokens * kSize];
  Barrier full[kRingSlots], empty[kRingSlots];
  Barrier unit_full, unit_empty;  // for the queries, and the unit that they belong to
  Unit units[kOpenUnits];

  __device__ void init() {
    for (int slot = 0; slot < kRingSlots; ++slot) {
      full[slot].init(1);
      empty[slot].init(kTileWarps);
    }
    unit_full.init(1);
    unit_empty.init(kTileWarps);
    fence_copy_engine();
  }
};

struct RingPlace {
  int slot = 0;
  int parity = 0;

  __device__ void advance() {
    if (++slot < kRingSlots) return;
    slot = 0;
    parity ^= 1;
  }
};

// d[64 x 64] = a[64 x 16] b[16 x 64], plus d if kAdds, with both operands in shared memory.
template <bool kAdds>
__device__ inline void group_mma_shared(Scores& d, uint64_t a, uint64_t b) {
  // clang-format off
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {%0"
               LOCKSTEP_SUMS_64(LOCKSTEP_SUM_NAME) "}, %32, %33, %34, 1, 1, 0, 0;"
               : "+f"(d[0]) LOCKSTEP_SUMS_64(LOCKSTEP_SUM_OPERAND)
               : "l"(a), "l"(b), "n"(int{kAdds}));
  // clang-format on
}

template <class T, int kCount>
__device__ void pin_all(T (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (std::is_array_v<T>) {
      pin_all(values[i]);
    } else {
      pin(values[i]);
    }
  }
}

template <int kSize>
class Producer {
 public:
  __device__ Producer(const Job& job, Shared<kSize>& shared) : job_(job), shared_(shared) {}

  __device__ void run() {
    for (unsigned count = 0;; ++count) {
      Unit& unit = shared_.units[count % kOpenUnits];
      if (lane_index() == 0) {
        take(unit);
        feed(unit, count % 2);
      }
      __syncwarp();
      if (unit.pages <= 0) return;
      prefetch_ending(unit);
    }
  }

 private:
  static constexpr int kSlotHalves = kPageTokens * kSize;

  // Units are taken in order and wait only for earlier ones, so none waits for ever. A unit without
  // pages tells the consumers that none is left.
  __device__ void take(Unit& unit) const {
    unit.pages = 0;
    while (unit.pages <= 0) {
      const int index = atomicAdd(job_.workspace.counters, 1);
      if (index >= job_.slab.units) return;
      unit = job_.slab.unit(job_.layer.shape, index);
    }
  }

  __device__ void feed(const Unit& unit, int parity) {
    if (unit.pages <= 0) {
      shared_.unit_empty.wait(parity ^ 1);
      return shared_.unit_full.arrive();
    }
    const AttentionShape& shape = job_.layer.shape;
    const half* keys = job_.workspace.keys_of(shape, unit.staged_page, unit.kv_head);
    copy(keys);
    shared_.unit_empty.wait(parity ^ 1);
    bulk_copy(shared_.queries, job_.workspace.queries_of(unit.kv_head, unit.first_octet, kSize),
              unit.octets * kOctetRows * kSize * sizeof(half), shared_.unit_full, Eviction::kFirst);
#pragma unroll 1
    for (int left = unit.pages; left > 0; --left) {
      const half* next = keys + shape.kv_heads * 2 * kSlotHalves;
      if (left > 1) copy(next);
      copy(keys + kSlotHalves);
      keys = next;
    }
  }

  __device__ void copy(const half* from) {
    shared_.empty[place_.slot].wait(place_.parity ^ 1);
    bulk_copy(shared_.slots[place_.slot], from, kSlotHalves * sizeof(half),
              shared_.full[place_.slot], Eviction::kNormal);
    place_.advance();
  }

  // Brings into L2 what WarpRows::finish() will read, while the last pages are multiplied.
  __device__ void prefetch_ending(const Unit& unit) const {
    constexpr int kRowBytes = kSize * sizeof(float);
    if (unit.first_page > 0 && lane_index() < unit.octets) {
      bulk_prefetch_to_l2(
          job_.workspace.sums_of(unit.kv_head, unit.first_octet + lane_index(), kSize),
          kOctetRows * kRowBytes);
    }
    if (!unit.last || !job_.layer.shape.gated) return;
    const int group = group_of(job_.layer.shape);
#pragma unroll 1
    for (int i = lane_index(); i < unit.octets * kOctetRows; i += kWarpSize) {
      const int octet = unit.first_octet + i / kOctetRows;
      const int row = octet / group * kOctetRows + i % kOctetRows;
      if (row >= unit.chunk.end_row) return;
      bulk_prefetch_to_l2(job_.layer.gate(row, unit.kv_head * group + octet % group), kRowBytes);
    }
  }

  const Job& job_;
  Shared<kSize>& shared_;
  RingPlace place_;
};

template <int kSize>
class Consumer {
 public:
  __device__ Consumer(const Job& job, Shared<kSize>& shared, int warp)
      : job_(job), shared_(shared), warp_(warp) {}

  __device__ void run() {
    for (unsigned count = 0;; ++count) {
      shared_.unit_full.wait(count % 2);
      const Unit& unit = shared_.units[count % kOpenUnits];
      if (unit.pages <= 0) return;
      attend(unit);
    }
  }

 private:
  using Rows = WarpRows<kSize>;

  static constexpr int kSteps = kSize / 16;
  // With all queries in shared memory, the scores alone would take its whole bandwidth.
  static constexpr int kHeldSteps = kSize == 256 ? 8 : kSteps - 1;
  static constexpr int kFirstHeld = kSteps - kHeldSteps;
  static constexpr int kValueSteps = kPageTokens / 16;

  using Queries = uint32_t[kHeldSteps][4];
  using Weights = uint32_t[kValueSteps][4];

  __device__ void attend(const Unit& unit) {
    // Shuffles show the compiler that these are the same in every lane.
    const int pages = __shfl_sync(kWholeWarp, unit.pages, 0);
    const int clear_pages = __shfl_sync(kWholeWarp, unit.clear_pages, 0);
    Rows rows(job_, unit, warp_);
    Queries queries;
    Scores scores = {};
    Weights weights;
    hold(queries);
    const auto weigh = [&](int page, int key_slot) {
      pin_all(scores);
      release(shared_.empty[key_slot]);
      if (page >= clear_pages) rows.mask(scores, page);
      return rows.weigh(scores);
    };
    const auto end_sums = [&](int value_slot) {
      group_wait<0>();
      pin_all(rows.sums);
      pin_all(weights);
      release(shared_.empty[value_slot]);
    };

    const int first_slot = await_slot();
    start_scores(scores, queries, first_slot);
    group_wait<0>();
    weigh(0, first_slot);
    narrow(scores, weights);
    int slot = await_slot();
#pragma unroll 1
    for (int page = 1; page < pages; ++page) {
      start_scores(scores, queries, slot);
      const int value_slot = await_slot();
      start_sums(rows, weights, value_slot);
      group_wait<1>();
      const float2 factors = weigh(page, slot);
      pin_all(scores);
      // This wait's branch keeps the assembler from lifting the next one above the softmax.
      slot = await_slot();
      end_sums(value_slot);
      narrow(scores, weights);
      rows.decay(factors);
    }
    release(shared_.unit_empty);
    start_sums(rows, weights, slot);
    end_sums(slot);
    rows.finish();
  }

  __device__ void hold(Queries& queries) const {
    const int row = warp_ * 16 + lane_index() % 16;
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) {
      const int column = (kFirstHeld + step) * 16 + lane_index() / 16 * 8;
      load_matrices(queries[step],
                    shared_address(shared_.queries + Swizzled{kSize}.offset(row, column)));
    }
    fence_copy_engine();
  }

  __device__ int await_slot() {
    const int slot = place_.slot;
    shared_.full[slot].wait(place_.parity);
    place_.advance();
    return slot;
  }
  __device__ static void release(Barrier& barrier) {
    if (lane_index() == 0) barrier.arrive();
  }
  __device__ uint32_t address_of(int slot) const {
    return shared_address(shared_.slots[0]) / 16 + slot * uint32_t{sizeof(shared_.slots[0]) / 16};
  }

  __device__ void start_scores(Scores& scores, const Queries& queries, int slot) const {
    constexpr Swizzled kLayout{kSize};
    const uint32_t own = shared_address(shared_.queries) / 16 + warp_ / 4 * (64 * kSize / 8);
    pin_all(scores);
    group_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint64_t keys = kLayout.descriptor(address_of(slot), 0, step * 16);
      if (step == 0) {
        group_mma_shared<false>(scores, kLayout.descriptor(own, 0, 0), keys);
      } else if (step < kFirstHeld) {
        group_mma_shared<true>(scores, kLayout.descriptor(own, 0, step * 16), keys);
      } else {
        group_mma<kPageTokens>(scores, queries[step - kFirstHeld], keys);
      }
    }
    group_commit();
  }

  __device__ void start_sums(Rows& rows, Weights& weights, int slot) const {
    constexpr Swizzled kLayout{kPageTokens};
    pin_all(rows.sums);
    pin_all(weights);
    group_fence();
#pragma unroll
    for (int i = 0; i < kValueSteps * Rows::kParts; ++i) {
      const int step = i / Rows::kParts;
      const int part = i % Rows::kParts;
      group_mma<Rows::kWidth>(rows.sums[part], weights[step],
                              kLayout.descriptor(address_of(slot), part * Rows::kWidth, step * 16));
    }
    group_commit();
  }

  // Accumulators lie in the order of the next product's operands.
  __device__ static void narrow(const Scores& scores, Weights& weights) {
#pragma unroll
    for (int i = 0; i < 4 * kValueSteps; ++i) {
      weights[i / 4][i % 4] = as_bits(__floats2half2_rn(scores[2 * i], scores[2 * i + 1]));
    }
  }

  const Job& job_;
  Shared<kSize>& shared_;
  int warp_;  // in the tile
  RingPlace place_;
};

}  // namespace lockstep::cuda::flash
