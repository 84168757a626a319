// All of a chunk that does not depend on the state. A block takes a key head and its value heads:
//
//   activate   a warp for eight rows     convolution, SiLU, and the norms of q and k
//   correlate  a warp for 16 rows        K K^T and Q K^T, which the value heads share
//   solve      a thread for a column     T and P
#include "backends/cuda/card.h"
#include "backends/cuda/gated_delta/chunk.cuh"
#include "backends/cuda/overlap.cuh"

namespace lockstep::cuda::gated_delta {
namespace {

constexpr int kWarps = kOctets;

struct Shared {
  SharedKeys keys;
  alignas(16) float products[2][kChunkRows][kChunkRows + 8];  // of kQ and kK, with the keys
  float2 gates[kWarps][kChunkRows];                           // decay and beta
};
static_assert(sizeof(Shared) <= kAmpereSharedBytes);

__device__ int lane_index() { return threadIdx.x % kWarpSize; }
__device__ int warp_index() { return threadIdx.x / kWarpSize; }

// A warp's eight rows of one part, after the convolution and SiLU. Lane l has the pairs of channels
// l and 32 + l.
class Octet {
 public:
  __device__ Octet(const Layer& layer, const Chunk& chunk, RowsView in, int part, int head) {
    const ChunkInputs source(layer, chunk, in, part, head);
    float inputs[4][kPast + 8];
#pragma unroll
    for (int i = 0; i < kPast + 8; ++i) {
      for (int side = 0; side < 2; ++side) {
        const float2 both = source.pair(row(i - kPast), pair(side));
        inputs[2 * side][i] = both.x;
        inputs[2 * side + 1][i] = both.y;
      }
    }
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const float4 taps = layer.conv[layer.column(part, head) + 2 * pair(c / 2) + c % 2];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float* m = &inputs[c][i];
        const float value = silu(convolve(taps, {m[0], m[1], m[2]}, m[3]));
        values_[i][c] = row(i) < chunk.rows ? value : 0;
      }
    }
  }

  __device__ void store_normalised(int part, SharedKeys& shared, KeyChunk& stored) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float squares = 0;
      for (const float value : values_[i]) squares = fmaf(value, value, squares);
#pragma unroll
      for (int mask = 1; mask < kWarpSize; mask *= 2) {
        squares += __shfl_xor_sync(kWholeWarp, squares, mask);
      }
      for (int side = 0; side < 2; ++side) {
        const uint32_t both = narrow(i, side, key_scale(squares));
        reinterpret_cast<uint32_t*>(shared.rows[part][row(i)])[pair(side)] = both;
        reinterpret_cast<uint32_t*>(stored.rows[part][row(i)])[pair(side)] = both;
      }
    }
  }

  __device__ void store_values(ValueChunk& stored) const {
    float peak = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      for (const float value : values_[i]) peak = fmaxf(peak, fabsf(value));
    }
    const Unit unit = Unit::of(peak).largest_in_warp();
    if (lane_index() == 0) stored.mixing.value_units[warp_index()] = unit;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      for (int side = 0; side < 2; ++side) {
        stored.pair(row(i), pair(side)) = narrow(i, side, unit.inverse());
      }
    }
  }

 private:
  __device__ static int row(int i) { return 8 * warp_index() + i; }
  __device__ static unsigned pair(int side) { return kWarpSize * side + lane_index(); }

  __device__ uint32_t narrow(int i, int side, float scale) const {
    return pack(values_[i][2 * side] * scale, values_[i][2 * side + 1] * scale);
  }

  float values_[8][4];
};

__device__ void correlate(Shared& shared) {
  const Part part = warp_index() < kRowTiles ? kQ : kK;
  const int row_tile = warp_index() % kRowTiles;
  float sums[kRowTiles][2][4] = {};
#pragma unroll
  for (int step = 0; step < kSize / kTile; ++step) {
    uint32_t rows[4], keys[4];
    load_matrices(rows, shared.keys.tile(part, row_tile, step));
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      load_matrices(keys, shared.keys.tile(kK, tile, step));
      multiply(sums[tile], {rows[0], rows[2], rows[1], rows[3]}, keys);
    }
  }
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    float* row = shared.products[part][row_tile * kTile + 8 * side + lane_index() / 4];
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const float* pair = &sums[octet / 2][octet % 2][2 * side];
      reinterpret_cast<float2*>(row + 8 * octet)[lane_index() % 4] = {pair[0], pair[1]};
    }
  }
}

// Rows past the end keep the state as it is.
__device__ void find_gates(float2* gates, const Layer& layer, const Chunk& chunk, RowsView in,
                           int head) {
  const DecayGate decay(layer, head);
  __syncwarp();
#pragma unroll
  for (int first = 0; first < kChunkRows; first += kWarpSize) {
    const int row = first + lane_index();
    const float* inputs = in.row(chunk.first_row + min(row, chunk.rows - 1));
    const float2 both{decay(inputs[layer.a_column(head)]), sigmoid(inputs[layer.b_column(head)])};
    gates[row] = row < chunk.rows ? both : float2{1, 0};
  }
  __syncwarp();
}

// Forward substitution in FP32 is stable however alike the keys are, as powers of L would not be.
// Decays are only ever multiplied, so they may underflow but cannot overflow.
//
// Under equal keys a column of T sums to almost nothing, and all columns would round the same way.
// So what rounding takes from an entry goes to the one below.
__device__ void solve(const Shared& shared, const float2* gates, int column, Mixing& mixing) {
  float solved[kChunkRows];
  float lead = 1;
  float kept = 0;  // D[row][column], times kGrowth
  float owed = 0;
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    float changes[8], outputs[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = 8 * octet + i;
      float sums[2] = {row == column ? 1.0F : 0.0F, 0};
#pragma unroll
      for (int earlier = 0; earlier < kChunkRows; ++earlier) {
        if (earlier >= row) continue;
        float& sum = sums[earlier % 2];
        sum = fmaf(-shared.products[kK][row][earlier], solved[earlier], sum);
      }
      const auto [decay, beta] = gates[row];
      solved[row] = beta * (sums[0] + sums[1]);
      kept = row == column ? Triangle::kGrowth : kept * decay;
      if (row <= column) lead *= decay;
      const float change = fmaf(kept, solved[row], owed * decay);
      changes[i] = unpack(pack(change, 0)).x;
      owed = change - changes[i];
      outputs[i] = kept * shared.products[kQ][row][column];
    }
    if (column / kTile > octet / 2) continue;
    const auto narrow = [](const float* x) {
      return uint4{pack(x[0], x[1]), pack(x[2], x[3]), pack(x[4], x[5]), pack(x[6], x[7])};
    };
    mixing.changes.piece(octet, column) = narrow(changes);
    mixing.outputs.piece(octet, column) = narrow(outputs);
  }
  mixing.lead[column] = lead;
  mixing.tail[column] = kept / Triangle::kGrowth;
}

// It does not let the scan start early, whose few blocks would crowd the first multiprocessors to
// fall idle.
__global__ void __launch_bounds__(kWarps* kWarpSize, 2)
    prepare_kernel(Layer layer, const __grid_constant__ Pass pass, RowsView in) {
  extern __shared__ uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Chunk chunk = pass.chunks[blockIdx.y];
  const int members = layer.members();
  KeyChunk& keys = pass.keys[blockIdx.y * layer.shape.key_heads + blockIdx.x];
  ValueChunk* const values = pass.values + blockIdx.y * layer.shape.value_heads;
  await_previous_kernel();

#pragma unroll 1
  for (int part = kQ; part <= kK; ++part) {
    Octet(layer, chunk, in, part, layer.value_head(blockIdx.x, 0))
        .store_normalised(part, shared.keys, keys);
  }
  __syncthreads();
  correlate(shared);
#pragma unroll 1
  for (int member = 0; member < members; ++member) {
    const int head = layer.value_head(blockIdx.x, member);
    Octet(layer, chunk, in, kV, head).store_values(values[head]);
  }
  __syncthreads();

  float2* const gates = shared.gates[warp_index()];
#pragma unroll 1
  for (int member = warp_index() / 2; member < members; member += kWarps / 2) {
    const int head = layer.value_head(blockIdx.x, member);
    find_gates(gates, layer, chunk, in, head);
    solve(shared, gates, threadIdx.x % kChunkRows, values[head].mixing);
  }
}

}  // namespace

void launch_prepare(Context& context, const Layer& layer, const Pass& pass, RowsView in) {
  const Grid grid{dim3(layer.shape.key_heads, pass.chunk_count), dim3(kWarps * kWarpSize),
                  sizeof(Shared)};
  context.launch(prepare_kernel, grid, layer, pass, in);
}

}  // namespace lockstep::cuda::gated_delta
