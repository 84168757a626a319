// What the flash route keeps in scratch memory, laid out as wgmma reads it.
#pragma once

#include "backends/cuda/attention/flash_plan.h"
#include "backends/cuda/attention/segments.cuh"
#include "backends/cuda/hopper.cuh"

namespace lockstep::cuda::flash {

using attention::Softmax;

inline constexpr int kTileWarps = kTileOctets / 2;

// A matrix of halves whose columns are summed over, in the 128-byte swizzle: 8 rows x 64 columns
// lie together, with each row's 16-byte pieces permuted, and then come those rows' next columns.
struct Swizzled {
  static constexpr int kAlignment = 1024;

  int columns;

  constexpr int offset(int row, int column) const {
    return row / 8 * 8 * columns + column / 64 * 512 + row % 8 * 64 + (column % 64 ^ row % 8 * 8);
  }
  __device__ void store(half* matrix, int row, int column, uint4 eight) const {
    *reinterpret_cast<uint4*>(matrix + offset(row, column)) = eight;
  }

  // For a matrix in shared memory, from `row` on, which is a multiple of 8, and 16 columns from
  // `column` on. The address counts in 16 bytes.
  __device__ uint64_t descriptor(uint32_t address, int row, int column) const {
    constexpr uint32_t kSwizzle = 1U << 30;
    constexpr uint32_t kUnusedStride = 1U << 16;
    const uint32_t low = address + offset(row, column) / 8 + kUnusedStride;
    return uint64_t{kSwizzle | columns} << 32 | low;
  }
};

struct Workspace {
  half* queries;       // [KV head][octet], Swizzled
  float4* sums;        // of the segments so far: [KV head][octet][16 indices][lane]
  Softmax* softmaxes;  // likewise: [KV head][octet][row]
  half* staged;        // [page][KV head]: the keys [token][index], then the values [index][token]
  int* counters;       // the slab's units that are taken, then each warp's turns: [tile][warp]
  int octets;          // of each KV head

  __device__ size_t octet_index(int kv_head, int octet) const {
    return size_t(kv_head) * octets + octet;
  }
  __device__ half* queries_of(int kv_head, int octet, int size) const {
    return queries + octet_index(kv_head, octet) * kOctetRows * size;
  }
  __device__ float4* sums_of(int kv_head, int octet, int size) const {
    return sums + octet_index(kv_head, octet) * kOctetRows * size / 4;
  }
  __device__ half* keys_of(const AttentionShape& shape, int page, int kv_head) const {
    return staged + (size_t(page) * shape.kv_heads + kv_head) * 2 * kPageTokens * shape.head_size;
  }
  __device__ int* turns_of(int tile, int warp) const {
    return counters + 1 + tile * kTileWarps + warp;
  }
  static constexpr int counters_for(int tiles) { return 1 + tiles * kTileWarps; }
};

// For prepare_prompts().
struct QueryStore {
  Workspace workspace;
  int group, size;

  __device__ void operator()(int row, int kv_head, int member, int index, uint4 eight) const {
    half* octet = workspace.queries_of(kv_head, row / kOctetRows * group + member, size);
    Swizzled{size}.store(octet, row % kOctetRows, index, eight);
  }
};

}  // namespace lockstep::cuda::flash
