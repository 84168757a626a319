// What the kernels of the route "chunked-gdn" share.
//
// A prompt is cut into chunks of 64 rows. Let Q, K and V be a chunk's rows and S the state before
// it. Let D[i][j] be the product of the decays of rows j + 1 to i, and zero for j > i. Then
//
//   U  = T (V - diag(lead) K S)       what each row writes to the state
//   O  = diag(lead) Q S + P U         the outputs
//   S' = lead[63] S + K^T diag(tail) U
//
// where lead[i] is the product of the decays up to row i, tail[j] = D[63][j], and entry by entry
//
//   T = D * (I + diag(beta) L)^-1 diag(beta)      L is K K^T below its diagonal
//   P = D * Q K^T
//
// Three kernels take turns: `prepare` finds all that does not depend on S, `scan` carries S through
// the chunks, and `finish` applies the gated norm. No entry of Q, K, T or P exceeds one, so they
// fit in FP16. Whatever is linear in V is counted in a Unit.
#pragma once

#include "backends/cuda/gated_delta/layer.cuh"
#include "backends/cuda/ptx.cuh"

namespace lockstep::cuda::gated_delta {

inline constexpr int kChunkRows = kPageTokens;
inline constexpr int kTile = 16;  // the side of an MMA's first operand
inline constexpr int kRowTiles = kChunkRows / kTile;
inline constexpr int kStrips = kSize / kTile;   // of a head's values
inline constexpr int kOctets = kChunkRows / 8;  // of a chunk's rows

struct Chunk {
  int slot;
  int first_row;  // in the step
  uint8_t rows;
  bool fresh;          // it begins at position 0
  bool opens, closes;  // it is its lane's first, or last, in the step
  HeadMemory* copies;  // for each head, if a snapshot is due after it
};

// One part of a head's inputs to a chunk. The rows before the chunk have negative numbers.
class ChunkInputs {
 public:
  __device__ ChunkInputs(const Layer& layer, const Chunk& chunk, RowsView in, int part, int head)
      : chunk_(chunk),
        rows_(in.row(chunk.first_row) + layer.column(part, head)),
        history_(layer.memory(chunk.slot, head).history[part][0]),
        width_(in.width) {}

  // Rows past the end repeat the last. Every load is made, so that none waits for a condition.
  __device__ float2 pair(int row, int index) const {
    const float* from = row < 0 && chunk_.opens ? history_ + (kPast + row) * kSize
                                                : rows_ + min(row, chunk_.rows - 1) * width_;
    const float2 found = reinterpret_cast<const float2*>(from)[index];
    return row < 0 && chunk_.fresh ? float2{} : found;
  }

 private:
  Chunk chunk_;
  const float* rows_;
  const float* history_;
  int width_;
};

// A power of two, in which numbers up to a given peak stay below 2^11. Within a chunk, sums over
// such a state and such values stay below 16 times that.
struct Unit {
  uint32_t bits;

  __device__ static Unit of(float peak) {
    const uint32_t exponent = max(__float_as_uint(peak) >> 23, 32U);
    return {(exponent - 10) << 23};
  }
  __device__ Unit largest_in_warp() const {
#if __CUDA_ARCH__ >= 800
    return {__reduce_max_sync(kWholeWarp, bits)};
#else
    return *this;
#endif
  }
  __device__ float size() const { return __uint_as_float(bits); }
  __device__ float inverse() const { return __uint_as_float((254U << 23) - bits); }
};

// A key head's normalised rows. Here and below, rows past a chunk's end are zero.
struct alignas(128) KeyChunk {
  half rows[2][kChunkRows][kSize];  // of kQ and kK
};

// The same in shared memory, where the padding keeps ldmatrix free of bank conflicts.
struct alignas(16) SharedKeys {
  half rows[2][kChunkRows][kSize + 8];

  // For ldmatrix: a tile's upper left, upper right, lower left and lower right quarters.
  __device__ uint32_t tile(Part part, int row_tile, int key_tile) const {
    const int lane = threadIdx.x % kWarpSize;
    return shared_address(&rows[part][lane / 16 * 8 + lane % 8][lane & 8]) +
           row_tile * kTile * sizeof(rows[0][0]) + key_tile * kTile * sizeof(half);
  }
};

// The tiles of a lower triangular matrix. A piece is eight rows of one column.
struct Triangle {
  // Entries are stored this much larger, so that a large row fades out in fine steps.
  static constexpr float kGrowth = 1 << 14;

  uint4 pieces[kRowTiles * (kRowTiles + 1) / 2][2][kTile];

  __device__ static constexpr int index(int row_tile, int column_tile) {
    return row_tile * (row_tile + 1) / 2 + column_tile;
  }
  __device__ uint4& piece(int octet, int column) {
    return pieces[index(octet / 2, column / kTile)][octet % 2][column % kTile];
  }
  // For the transposing ldmatrix, which then gives the quarters in the order of SharedKeys::tile.
  __device__ uint32_t tile(int row_tile, int column_tile) const {
    return shared_address(pieces[index(row_tile, column_tile)]) +
           threadIdx.x % kWarpSize * sizeof(uint4);
  }
};

// How a value head's rows act on one another.
struct alignas(16) Mixing {
  Triangle changes;  // T
  Triangle outputs;  // P
  float lead[kChunkRows];
  float tail[kChunkRows];
  Unit value_units[kOctets];
};

struct alignas(128) ValueChunk {
  // V in FP16, which the scan replaces with O. Quad t has a strip's pairs t and 4 + t.
  uint2 quads[kStrips][kChunkRows][kTile / 4];
  Mixing mixing;
  Unit output_units[kStrips];

  __device__ uint32_t& pair(int row, int index) {
    return reinterpret_cast<uint32_t*>(&quads[index / 8][row][index % 4])[index / 4 % 2];
  }
};

// The chunks that one launch of each kernel takes. A run is those of one lane.
struct Pass {
  static constexpr int kMostChunks = 72;

  KeyChunk* keys;      // [chunk][key head]
  ValueChunk* values;  // [chunk][value head]
  int chunk_count;
  int run_count;
  Chunk chunks[kMostChunks];
  uint8_t run_bounds[kMostChunks + 1];
};

__device__ inline uint32_t pack(float first, float second) {
  return as_bits(__floats2half2_rn(first, second));
}
__device__ inline float2 unpack(uint32_t pair) { return __half22float2(as_half2(pair)); }

// sums += a b^T, for a tile b whose quarters are in the order of SharedKeys::tile. Lane 4g + t has
// rows g and g + 8 of the sums, and columns 2t and 2t + 1 of each eight.
__device__ inline void multiply(float (&sums)[2][4], const uint32_t (&a)[4],
                                const uint32_t (&b)[4]) {
#if __CUDA_ARCH__ >= 800
  warp_mma(sums[0], a, b[0], b[1]);
  warp_mma(sums[1], a, b[2], b[3]);
#endif
}

void launch_prepare(Context& context, const Layer& layer, const Pass& pass, RowsView in);
void launch_scan(Context& context, const Layer& layer, const Pass& pass);
void launch_finish(Context& context, const Layer& layer, const Pass& pass, RowsView in,
                   const OperandView& out);

}  // namespace lockstep::cuda::gated_delta
