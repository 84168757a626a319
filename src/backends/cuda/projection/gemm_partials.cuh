// Partial sums of a tile that several blocks share, passed through L2.
//
// The data is its own flag: a reader polls until no word is kEmpty, then empties the place again.
#pragma once

#include "backends/cuda/projection/gemm_pipeline.cuh"

namespace lockstep::cuda {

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
    for (int block = first_block; block < end_block; block += kBlocks) {
#pragma unroll
      for (int first = 0; first < kVectors; first += kRun) {
        uint4 got[kBlocks][kRun];
        while (!receive(got, block, end_block, first)) {
        }
#pragma unroll
        for (int i = 0; i < kBlocks * kRun; ++i) {
          const int sender = block + i / kRun;
          const int v = first + i % kRun;
          if (sender >= end_block) break;
          const uint4 words = got[i / kRun][i % kRun];
          sums[4 * v] += __uint_as_float(words.x);
          sums[4 * v + 1] += __uint_as_float(words.y);
          sums[4 * v + 2] += __uint_as_float(words.z);
          sums[4 * v + 3] += __uint_as_float(words.w);
          *at(sender, v) = {kEmpty, kEmpty, kEmpty, kEmpty};
        }
      }
    }
  }

 private:
  static constexpr uint32_t kEmpty = 0xFFFFFFFF;  // a NaN that arithmetic never makes
  static constexpr int kVectors = N / 8;
  // Eight loads are in flight: kRun vectors from each of kBlocks blocks.
  static constexpr int kRun = kVectors < 8 ? kVectors : 8, kBlocks = 8 / kRun;

  __device__ uint4* at(int block, int vector) const {
    return base_ + (block * kVectors + vector) * kTileThreads;
  }

  __device__ bool receive(uint4 (&got)[kBlocks][kRun], int block, int end_block, int first) const {
#pragma unroll
    for (int i = 0; i < kBlocks * kRun; ++i) {
      const int sender = block + i / kRun;
      got[i / kRun][i % kRun] =
          sender < end_block ? load_relaxed(at(sender, first + i % kRun)) : uint4{};
    }
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kBlocks * kRun; ++i) {
      const uint4 words = got[i / kRun][i % kRun];
      largest = max(max(max(largest, words.x), words.y), max(words.z, words.w));
    }
    return largest != kEmpty;
  }

  uint4* base_;
};

}  // namespace lockstep::cuda
