// The two ways in which a run's inputs meet a slab. Both add each group's MMAs to a sum in the same
// order. `rows(i)` gives the pieces of the input for the run's place i.
#pragma once

#include "backends/cuda/experts/plan.cuh"
#include "backends/cuda/experts/products.h"
#include "backends/cuda/experts/slab.cuh"

namespace lockstep::cuda {

inline constexpr int kGroupPieces = HalfRows::kGroup / HalfRows::kPiece;

// A piece serves two steps.
__device__ inline void multiply_piece(float* sums, const uint32_t (&a)[4], uint4 piece, int step) {
  warp_mma(sums, a, step % 2 == 0 ? piece.x : piece.z, step % 2 == 0 ? piece.y : piece.w);
}

// A thread loads what it multiplies, so warps never meet, and may take different columns.
class ShortRun {
 public:
  static constexpr int kPlaces = ExpertProducts::kShortRun;
  static constexpr int kSharedBytes = 0;

  template <class Rows>
  __device__ ShortRun(const Rows& rows, int places, int /*groups*/, char* /*memory*/)
      : own_(rows(min(int(threadIdx.x % kWarpSize / 4), places - 1)) + threadIdx.x % 4) {}

  __device__ __forceinline__ void multiply(Sums<kPlaces>& sums, const ExpertSlab& slab,
                                           int group) const {
    uint4 pieces[kGroupSteps / 2];
#pragma unroll
    for (int j = 0; j < kGroupSteps / 2; ++j) pieces[j] = own_[group * kGroupPieces + 4 * j];
    slab.convert(group, [&](int step, const uint32_t(&a)[4]) {
      multiply_piece(sums, a, pieces[step / 2], step);
    });
  }

 private:
  const uint4* own_;
};

// The block copies the inputs into a ring, and its warps take every group together, in order.
// Places are copied and multiplied in batches, as far as the run goes. Odd places swap the halves
// of each 128 bytes, so that neighbouring quads read different banks.
class LongRun {
 public:
  static constexpr int kPlaces = 64;
  static constexpr int kStages = 3;
  static constexpr int kSharedBytes = kStages * kInputBytes<kPlaces>;

  template <class Rows>
  __device__ LongRun(const Rows& rows, int places, int groups, char* memory)
      : ring_(reinterpret_cast<uint4*>(memory)), first_(rows(0)), places_(places), groups_(groups) {
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      const int place = min(int(batch * kBatch + threadIdx.x / kGroupPieces), places - 1);
      offsets_[batch] = rows(place) + threadIdx.x % kGroupPieces - first_;
    }
#pragma unroll
    for (int group = 0; group < kStages - 1; ++group) request(group);
  }

  __device__ __forceinline__ void multiply(Sums<kPlaces>& sums, const ExpertSlab& slab,
                                           int group) const {
    uint32_t weights[kGroupSteps][4];
    slab.convert(group, [&](int step, const uint32_t(&a)[4]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) weights[step][i] = a[i];
    });
    await_copies<kStages - 2>();
    __syncthreads();
    request(group + kStages - 1);
    const int place = threadIdx.x % kWarpSize / 4;
#pragma unroll
    for (int batch = 0; batch < kBatches && batch * kBatch < places_; ++batch) {
#pragma unroll
      for (int j = 0; j < kGroupSteps / 2; ++j) {
        const uint4* own = piece(group, place, 4 * j + threadIdx.x % 4) + batch * kTileThreads;
        const uint4 pieces[2] = {own[0], own[8 * kGroupPieces]};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          multiply_piece(sums + 8 * batch + i % 2 * 4, weights[2 * j + i / 2], pieces[i % 2],
                         i / 2);
        }
      }
    }
  }

 private:
  static constexpr int kBatch = kTileThreads / kGroupPieces, kBatches = kPlaces / kBatch;
  static_assert(kBatch == 16, "a batch is two MMAs wide");

  __device__ uint4* piece(unsigned group, int place, int index) const {
    return ring_ + (group % kStages * kPlaces + place) * kGroupPieces + (index ^ (place & 1) << 2);
  }

  // Forms one group of copies, which is empty past the end.
  __device__ void request(int group) const {
    const uint32_t to =
        shared_address(piece(group, threadIdx.x / kGroupPieces, threadIdx.x % kGroupPieces));
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      if (group < groups_ && batch * kBatch < places_) {
        start_copy(to + batch * kTileThreads * sizeof(uint4),
                   first_ + offsets_[batch] + group * kGroupPieces);
      }
    }
    commit_copies();
  }

  uint4* ring_;
  const uint4* first_;
  int offsets_[kBatches];  // from there to the thread's piece of each batch
  int places_, groups_;
};

}  // namespace lockstep::cuda
