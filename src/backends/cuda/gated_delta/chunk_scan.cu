// Carries the state through a run of chunks. Values do not act on one another, so a warp takes a
// strip of 16, and works on the transposes of S, U and O. Each result then lies in its registers
// as the next product's first operand, and warps share only what they read.
#include "backends/cuda/card.h"
#include "backends/cuda/gated_delta/chunk.cuh"
#include "backends/cuda/overlap.cuh"

namespace lockstep::cuda::gated_delta {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kKeyTiles = kSize / kTile;

// A strip's values by 16 keys or rows: [which eight][2 x side + which of a pair].
using Sums = float[2][4];
using Fragment = uint32_t[4];

__device__ int lane_index() { return threadIdx.x % kWarpSize; }
__device__ int strip_index() { return blockIdx.x * kWarps + threadIdx.x / kWarpSize; }

__device__ void narrow(Fragment& out, const Sums& sums, float factor = 1) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float* pair = &sums[i / 2][i % 2 * 2];
    out[i] = pack(pair[0] * factor, pair[1] * factor);
  }
}

// Multiplies by a number for each row.
__device__ void scale_rows(Sums& sums, const float (&factors)[kChunkRows], int row_tile) {
  const auto* pairs = reinterpret_cast<const float2*>(factors + row_tile * kTile);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float2 pair = pairs[i / 4 * 4 + lane_index() % 4];
    float& sum = sums[i / 4][i % 4];
    sum = __fmul_rn(sum, i % 2 == 0 ? pair.x : pair.y);
  }
}

// sums += operands x (a triangle's row of tiles, as it is stored)^T
__device__ void mix(Sums& sums, const Fragment (&operands)[kRowTiles], const Triangle& triangle,
                    int row_tile) {
#pragma unroll
  for (int tile = 0; tile < kRowTiles; ++tile) {
    if (tile > row_tile) continue;
    Fragment weights;
    load_transposed(weights, triangle.tile(row_tile, tile));
    multiply(sums, operands[tile], weights);
  }
}

// What a block's warps all read of a chunk.
struct Stage {
  SharedKeys keys;
  Mixing mixing;

  __device__ void start_fetching(const KeyChunk& key_chunk, const Mixing& stored) {
#if __CUDA_ARCH__ >= 800
    constexpr int kRowPieces = sizeof(key_chunk.rows[0][0]) / sizeof(uint4);
    const int column = threadIdx.x % kRowPieces * 8;
#pragma unroll
    for (int first = 0; first < kChunkRows; first += kThreads / kRowPieces) {
      const int row = first + threadIdx.x / kRowPieces;
      for (int part = kQ; part <= kK; ++part) {
        start_copy(shared_address(&keys.rows[part][row][column]),
                   &key_chunk.rows[part][row][column]);
      }
    }
    constexpr int kPieces = sizeof(Mixing) / sizeof(uint4);
#pragma unroll
    for (int first = 0; first < kPieces; first += kThreads) {
      const int piece = first + threadIdx.x;
      if (piece >= kPieces) continue;
      start_copy(shared_address(&mixing) + piece * sizeof(uint4),
                 reinterpret_cast<const uint4*>(&stored) + piece);
    }
    commit_copies();
#endif
  }

  // For the whole block.
  __device__ static void await() {
#if __CUDA_ARCH__ >= 800
    await_copies<0>();
#endif
    __syncthreads();
  }
};
static_assert(2 * sizeof(Stage) <= 99 << 10);

// A strip of V or O as it is stored: lane 4g + t has quad t of row g of each octet.
// Transposing a quad's first and second pair gives the two sides of an MMA's rows.
struct StripRows {
  uint2 quads[kOctets];

  __device__ static uint2& stored(ValueChunk& chunk, int octet) {
    return chunk.quads[strip_index()][8 * octet + lane_index() / 4][lane_index() % 4];
  }

  __device__ void load(ValueChunk& chunk) {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) quads[octet] = stored(chunk, octet);
  }

  // out = V - sums, in `unit`.
  __device__ void subtract(Fragment& out, const Sums& sums, int row_tile, const Mixing& mixing,
                           Unit unit) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int octet = 2 * row_tile + i / 2;
      const float scale = mixing.value_units[octet].size() * unit.inverse();
      const float2 v = unpack(transpose(i % 2 == 0 ? quads[octet].x : quads[octet].y));
      const float* pair = &sums[i / 2][i % 2 * 2];
      out[i] = pack(fmaf(v.x, scale, -pair[0]), fmaf(v.y, scale, -pair[1]));
    }
  }

  __device__ static void store(ValueChunk& chunk, const Sums& sums, int row_tile) {
    Fragment pairs;
    narrow(pairs, sums);
    stored(chunk, 2 * row_tile) = {transpose(pairs[0]), transpose(pairs[1])};
    stored(chunk, 2 * row_tile + 1) = {transpose(pairs[2]), transpose(pairs[3])};
  }
};

class StripState {
 public:
  __device__ void load(const HeadMemory& memory) {
    each(
        [&](float& own, int key, int value) { own = memory.state[HeadMemory::place(key, value)]; });
  }
  __device__ void save(HeadMemory& memory) {
    each(
        [&](float& own, int key, int value) { memory.state[HeadMemory::place(key, value)] = own; });
  }

  // Only the state outlives a chunk, as it is saved, so a step may end after any chunk.
  __device__ void advance(const Stage& stage, const StripRows& values, ValueChunk& out) {
    const Mixing& mixing = stage.mixing;
    const Unit unit = unit_with(mixing);
    Sums recalled[kRowTiles] = {}, outputs[kRowTiles] = {};
    probe(stage.keys, unit, recalled, outputs);

    constexpr float kShrink = 1 / Triangle::kGrowth;
    Fragment errors[kRowTiles], changes[kRowTiles], lasting[kRowTiles];
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      scale_rows(recalled[tile], mixing.lead, tile);
      values.subtract(errors[tile], recalled[tile], tile, mixing, unit);
    }
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      Sums sums = {};
      mix(sums, errors, mixing.changes, tile);
      narrow(changes[tile], sums, kShrink);
      scale_rows(sums, mixing.tail, tile);
      narrow(lasting[tile], sums, kShrink);
    }
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      Sums sums = {};
      mix(sums, changes, mixing.outputs, tile);
      scale_rows(outputs[tile], mixing.lead, tile);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& output = outputs[tile][i / 4][i % 4];
        output = fmaf(sums[i / 4][i % 4], kShrink, output);
      }
      StripRows::store(out, outputs[tile], tile);
    }
    if (lane_index() == 0) out.output_units[strip_index()] = unit;
    update(stage.keys, unit, mixing.lead[kChunkRows - 1], lasting);
  }

 private:
  template <class Visit>
  __device__ void each(const Visit& visit) {
#pragma unroll
    for (int eight = 0; eight < kSize / 8; ++eight) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        visit(tiles_[eight / 2][eight % 2][i], 8 * eight + lane_index() % 4 * 2 + i % 2,
              strip_index() * kTile + i / 2 * 8 + lane_index() / 4);
      }
    }
  }

  // For the state and the chunk's values together.
  __device__ Unit unit_with(const Mixing& mixing) const {
    float peaks[4] = {};
#pragma unroll
    for (int i = 0; i < kKeyTiles * 8; ++i) {
      peaks[i % 4] = fmaxf(peaks[i % 4], fabsf(tiles_[i / 8][i / 4 % 2][i % 4]));
    }
    const Unit own = Unit::of(fmaxf(fmaxf(peaks[0], peaks[1]), fmaxf(peaks[2], peaks[3])));
    return Unit{max(own.bits, mixing.value_units[lane_index() % kOctets].bits)}.largest_in_warp();
  }

  // K S and Q S.
  __device__ void probe(const SharedKeys& keys, Unit unit, Sums (&by_k)[kRowTiles],
                        Sums (&by_q)[kRowTiles]) const {
#pragma unroll
    for (int step = 0; step < kKeyTiles; ++step) {
      Fragment state, rows;
      narrow(state, tiles_[step], unit.inverse());
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        load_matrices(rows, keys.tile(kK, tile, step));
        multiply(by_k[tile], state, rows);
        load_matrices(rows, keys.tile(kQ, tile, step));
        multiply(by_q[tile], state, rows);
      }
    }
  }

  __device__ void update(const SharedKeys& keys, Unit unit, float decay,
                         const Fragment (&changes)[kRowTiles]) {
#pragma unroll
    for (int step = 0; step < kKeyTiles; ++step) {
      Sums sums = {};
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        Fragment rows;
        load_transposed(rows, keys.tile(kK, tile, step));
        multiply(sums, changes[tile], {rows[0], rows[2], rows[1], rows[3]});
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& own = tiles_[step][i / 4][i % 4];
        own = next_state(decay, own, unit.size(), sums[i / 4][i % 4]);
      }
    }
  }

  Sums tiles_[kKeyTiles] = {};
};

__global__ void __launch_bounds__(kThreads, 2)
    scan_kernel(Layer layer, const __grid_constant__ Pass pass) {
  extern __shared__ uint4 memory[];
  Stage* const stages = reinterpret_cast<Stage*>(memory);
  const GatedDeltaShape shape = layer.shape;
  const int head = blockIdx.y;
  const int first = pass.run_bounds[blockIdx.z];
  const int end = pass.run_bounds[blockIdx.z + 1];
  HeadMemory& kept = layer.memory(pass.chunks[first].slot, head);
  const KeyChunk* const keys = pass.keys + shape.key_head_of(head);
  ValueChunk* const values = pass.values + head;
  allow_next_kernel();
  await_previous_kernel();

  StripRows next;
  const auto fetch = [&](int chunk) {
    ValueChunk& own = values[chunk * shape.value_heads];
    stages[chunk % 2].start_fetching(keys[chunk * shape.key_heads], own.mixing);
    next.load(own);
  };
  fetch(first);
  StripState state;
  if (!pass.chunks[first].fresh) state.load(kept);
#pragma unroll 1
  for (int chunk = first; chunk < end; ++chunk) {
    Stage::await();
    const StripRows rows = next;
    if (chunk + 1 < end) fetch(chunk + 1);
    state.advance(stages[chunk % 2], rows, values[chunk * shape.value_heads]);
    if (HeadMemory* copies = pass.chunks[chunk].copies) state.save(copies[head]);
  }
  state.save(kept);
}

}  // namespace

void launch_scan(Context& context, const Layer& layer, const Pass& pass) {
  static_assert(2 * sizeof(Stage) <= kAmpereSharedBytes);
  const Grid grid{dim3(kStrips / kWarps, layer.shape.value_heads, pass.run_count), dim3(kThreads),
                  2 * sizeof(Stage)};
  context.launch(scan_kernel, grid, layer, pass);
}

}  // namespace lockstep::cuda::gated_delta
