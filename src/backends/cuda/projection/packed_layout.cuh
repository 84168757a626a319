// The order in which packed weights lie in memory: the order in which the GEMM consumes them.
//
// A matrix is cut into tiles of 128 rows, and a tile into units of 256 columns; both are padded
// with zeros. A unit is a header with its scales, and then its codes in two or four parts. The
// header with the first part, and each later part, is one contiguous stage of the GEMM's pipeline.
//
// Each of eight warps owns a slab of 16 rows. Lane 4g + t owns the slab's rows 2g and 2g + 1, and
// of each 128 columns those from 32t to 32t + 31, so that one scale serves a run of its weights.
#pragma once

#include <cstdint>

#include "backends/cuda/ptx.cuh"

namespace lockstep::cuda {

inline constexpr int kTileWarps = 8;
inline constexpr int kTileThreads = kTileWarps * kWarpSize;
inline constexpr int kTileRows = 16 * kTileWarps;
inline constexpr int kUnitColumns = 256;

// A thread's scales for one unit. `shared` is stored once for the four lanes of a quad.
struct Header {
  uint32_t own[4];
  uint32_t shared[4];
};

// `thread` counts over the tile's warps.
template <int Parts, int RowWords, int OwnWords, int SharedWords>
struct PackedLayout {
  static constexpr int kParts = Parts;
  static constexpr int kRowWords = RowWords;  // of codes, for a thread, row and part
  static constexpr int kSteps = 16 / kParts;  // MMAs in a part; each takes two pairs of a row
  static constexpr int kPartBytes = 2 * kRowWords * 4 * kTileThreads;
  static constexpr int kHeaderBytes = (4 * OwnWords + SharedWords) * kTileThreads;
  static constexpr int kUnitBytes = kHeaderBytes + kParts * kPartBytes;

  struct Codes {
    uint32_t rows[2][kRowWords];
  };

  __device__ static Header load_header(const char* unit, int thread) {
    Header header{};
    load<OwnWords>(header.own, unit, thread);
    load<SharedWords>(header.shared, unit + 4 * OwnWords * kTileThreads, thread / 4);
    return header;
  }
  __device__ static void store_header(const Header& header, char* unit, int thread) {
    store<OwnWords>(header.own, unit, thread);
    if (thread % 4 == 0) {
      store<SharedWords>(header.shared, unit + 4 * OwnWords * kTileThreads, thread / 4);
    }
  }
  // The two rows' words alternate, so that FP16 weights arrive in the registers of an operand.
  __device__ static Codes load_codes(const char* part, int thread) {
    uint32_t words[2 * kRowWords];
    load<2 * kRowWords>(words, part, thread);
    Codes codes;
#pragma unroll
    for (int i = 0; i < 2 * kRowWords; ++i) codes.rows[i % 2][i / 2] = words[i];
    return codes;
  }
  __device__ static void store_codes(const Codes& codes, char* part, int thread) {
    uint32_t words[2 * kRowWords];
#pragma unroll
    for (int i = 0; i < 2 * kRowWords; ++i) words[i] = codes.rows[i % 2][i / 2];
    store<2 * kRowWords>(words, part, thread);
  }

 private:
  template <int kWords>
  struct alignas(4 * kWords) Vector {
    uint32_t words[kWords];
  };

  // A thread's words go in vectors of up to four, each beside those of the other threads.
  template <int kWords>
  __device__ static void load(uint32_t* words, const char* from, int index) {
    if constexpr (kWords > 0) {
      constexpr int kFirst = kWords < 4 ? kWords : 4;
      const auto vector = reinterpret_cast<const Vector<kFirst>*>(from)[index];
#pragma unroll
      for (int i = 0; i < kFirst; ++i) words[i] = vector.words[i];
      load<kWords - kFirst>(words + kFirst, from + 16 * kTileThreads, index);
    }
  }
  template <int kWords>
  __device__ static void store(const uint32_t* words, char* to, int index) {
    if constexpr (kWords > 0) {
      constexpr int kFirst = kWords < 4 ? kWords : 4;
      Vector<kFirst> vector;
#pragma unroll
      for (int i = 0; i < kFirst; ++i) vector.words[i] = words[i];
      reinterpret_cast<Vector<kFirst>*>(to)[index] = vector;
      store<kWords - kFirst>(words + kFirst, to + 16 * kTileThreads, index);
    }
  }
};

}  // namespace lockstep::cuda
