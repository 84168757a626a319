// Partial sums of a tile that several blocks share, passed through L2.
//
// The data is its own flag: a reader polls until no word is kEmpty, then empties the place again.
#pragma once

#include <algorithm>

#include "backends/cuda/projection/gemm_arguments.cuh"
#include "backends/cuda/projection/gemm_pipeline.cuh"

namespace lockstep::cuda {

// A tile of partial sums for each block, at the most tokens. Between launches every bit is set.
struct PartialSums {
  DeviceArray<uint4> vectors{size_t{PackedView::kMaxBlocks} * kTileRows * kMostGemmTokens / 4,
                             0xFF};
};

template <int N>
class Partials {
 public:
  __device__ explicit Partials(uint4* base) : base_(base + threadIdx.x) {}

  __device__ void send(const Sums<N>& sums, int block) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      store_relaxed(at(block, v),
                    {__float_as_uint(sums[4 * v]), __float_as_uint(sums[4 * v + 1]),
                     __float_as_uint(sums[4 * v + 2]), __float_as_uint(sums[4 * v + 3])});
    }
  }

  // Adds what these blocks sent, in their order.
  __device__ void add(Sums<N>& sums, int first_block, int end_block) const {
#pragma unroll 1
    for (int block = first_block; block < end_block; block += kBlocks) {
      uint4 got[kBlocks][kVectors];
      while (!receive(got, block, end_block)) {
      }
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        if (i > 0 && block + i >= end_block) break;
#pragma unroll
        for (int v = 0; v < kVectors; ++v) {
          sums[4 * v] += __uint_as_float(got[i][v].x);
          sums[4 * v + 1] += __uint_as_float(got[i][v].y);
          sums[4 * v + 2] += __uint_as_float(got[i][v].z);
          sums[4 * v + 3] += __uint_as_float(got[i][v].w);
          *at(block + i, v) = {kEmpty, kEmpty, kEmpty, kEmpty};
        }
      }
    }
  }

 private:
  static constexpr uint32_t kEmpty = 0xFFFFFFFF;  // a NaN that arithmetic never makes
  static constexpr int kVectors = N / 8;
  // How many blocks' sums one trip to L2 brings, as far as the registers go.
  static constexpr int kBlocks = std::clamp((N <= kMostPairedTokens ? 10 : 20) / kVectors, 1, 4);

  __device__ uint4* at(int block, int vector) const {
    return base_ + block * kVectors * kTileThreads + vector * kTileThreads;
  }

  __device__ bool receive(uint4 (&got)[kBlocks][kVectors], int block, int end_block) const {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        got[i][v] = i == 0 || block + i < end_block ? load_relaxed(at(block + i, v)) : uint4{};
      }
    }
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kBlocks * kVectors; ++i) {
      const uint4 words = got[i / kVectors][i % kVectors];
      largest = max(max(max(largest, words.x), words.y), max(words.z, words.w));
    }
    return largest != kEmpty;
  }

  uint4* base_;
};

}  // namespace lockstep::cuda
