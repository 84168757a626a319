// A chunk's outputs under their gated norm, and the history that its lane leaves. A block takes a
// value head, with four threads for a row.
#include "backends/cuda/gated_delta/chunk.cuh"
#include "backends/cuda/overlap.cuh"

namespace lockstep::cuda::gated_delta {
namespace {

constexpr int kThreads = 4 * kChunkRows;
constexpr int kPairs = kSize / 2;

// A short lane's new history has some of the old, which only the thread that replaces it reads.
__device__ void save_history(const Layer& layer, const Chunk& chunk, RowsView in, int head,
                             HeadMemory& to) {
  const int part = threadIdx.x / kPairs;
  const int pair = threadIdx.x % kPairs;
  if (part >= kZ) return;
  const ChunkInputs inputs(layer, chunk, in, part, head);
#pragma unroll 1
  for (int tap = 0; tap < kPast; ++tap) {
    reinterpret_cast<float2*>(to.history[part][tap])[pair] =
        inputs.pair(chunk.rows - kPast + tap, pair);
  }
}

__global__ void __launch_bounds__(kThreads, 3)
    finish_kernel(Layer layer, const __grid_constant__ Pass pass, RowsView in, OperandView out,
                  ByteView bytes) {
  const Chunk chunk = pass.chunks[blockIdx.y];
  const int head = blockIdx.x;
  const int row = min(threadIdx.x / 4, chunk.rows - 1);
  const bool real = threadIdx.x / 4 < chunk.rows;
  const int own = threadIdx.x % 4;
  const ValueChunk& values = pass.values[blockIdx.y * layer.shape.value_heads + head];
  const auto* z =
      reinterpret_cast<const float2*>(in.row(chunk.first_row + row) + layer.column(kZ, head));
  allow_next_kernel();
  await_previous_kernel();

  float2 y[kPairs / 4];
#pragma unroll
  for (int j = 0; j < kPairs / 4; ++j) y[j] = z[4 * j + own];
  const auto gate = [&](float x) { return silu_or_sigmoid(x, layer.shape.sigmoid_gate); };
  float squares = 0;
#pragma unroll
  for (int j = 0; j < kPairs / 4; ++j) {
    const uint2 quad = values.quads[j / 2][row][own];
    const float size = values.output_units[j / 2].size() * rsqrtf(kSize);
    const float2 stored = unpack(j % 2 == 0 ? quad.x : quad.y);
    const float2 o{stored.x * size, stored.y * size};
    const float2 gain = reinterpret_cast<const float2*>(layer.gain)[4 * j + own];
    squares = fmaf(o.x, o.x, fmaf(o.y, o.y, squares));
    y[j] = {o.x * gain.x * gate(y[j].x), o.y * gain.y * gate(y[j].y)};
  }
  squares += __shfl_xor_sync(kWholeWarp, squares, 1);
  squares += __shfl_xor_sync(kWholeWarp, squares, 2);
  const float scale = output_scale(squares, layer.epsilon);
  GroupShare share;
#pragma unroll
  for (int j = 0; j < kPairs / 4; ++j) {
    share[j] = {OperandView::narrow(y[j].x * scale), OperandView::narrow(y[j].y * scale)};
  }
  if (real) out.store_group(chunk.first_row + row, head, share);
  if (bytes) bytes.store_group(chunk.first_row + row, head, share, real);
  if (chunk.copies) save_history(layer, chunk, in, head, chunk.copies[head]);
  if (chunk.closes) save_history(layer, chunk, in, head, layer.memory(chunk.slot, head));
}

}  // namespace

void launch_finish(Context& context, const Layer& layer, const Pass& pass, RowsView in,
                   const OperandView& out) {
  const Grid grid{dim3(layer.shape.value_heads, pass.chunk_count), dim3(kThreads)};
  context.launch(finish_kernel, grid, layer, pass, in, out, bytes_to_fill(out, context.prompts()));
}

}  // namespace lockstep::cuda::gated_delta
