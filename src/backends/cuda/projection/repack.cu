#include <algorithm>
#include <type_traits>

#include "backends/cuda/projection/packed_formats.cuh"
#include "backends/cuda/projection/repack.h"
#include "backends/cuda/runtime.h"

namespace lockstep::cuda {
namespace {

constexpr size_t kStagingBytes = size_t{64} << 20;

// Rows as the file has them. If they are interleaved, the second part's lie after the first's.
template <class Block>
struct Source {
  const Block* blocks;
  int rows, columns;
  bool interleaved;

  __device__ int row_blocks() const { return columns / Block::kValues; }
  __device__ const Block* row(int index) const {
    return blocks + size_t(interleaved ? index % 2 * (rows / 2) + index / 2 : index) * row_blocks();
  }
};

// A warp finds a row's gain, which brings its magnitude into [2^14, 2^15), and stores the inverse.
template <class Format, class Block>
__global__ void find_row_scales(Source<Block> source, float* row_scales) {
  const int row = blockIdx.x;
  float largest = 0;
#pragma unroll 1
  for (int i = threadIdx.x; row < source.rows && i < source.row_blocks(); i += kWarpSize) {
    largest = fmaxf(largest, Format::magnitude(source.row(row)[i]));
  }
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, distance));
  }
  const int exponent = ilogbf(fminf(fmaxf(largest, 0x1p-64F), 0x1p64F));
  if (threadIdx.x == 0) row_scales[row] = ldexpf(1 / Format::kUnit, exponent - 14);
}

// A block packs one unit. The upload takes far longer, so only the innermost loops are unrolled.
template <class Format, class Block>
__global__ void pack_units(Source<Block> source, const float* row_scales, char* packed) {
  char* unit = packed + (size_t(blockIdx.y) * gridDim.x + blockIdx.x) * Format::kUnitBytes;
  constexpr int kRun = 4 * Format::kSteps;
  Header header{};
#pragma unroll 1
  for (int part = 0; part < Format::kParts; ++part) {
    const int first = blockIdx.x * kUnitColumns + part * kRun / 32 * 128 + threadIdx.x % 4 * 32 +
                      part * kRun % 32;
    typename Format::Codes codes{};
#pragma unroll 1
    for (int which = 0; which < 2; ++which) {
      const int row = blockIdx.y * kTileRows + threadIdx.x / 4 * 2 + which;
      if (row >= source.rows || first >= source.columns) continue;
      const float gain = 1 / Format::kUnit / row_scales[row];
      const Block* block = source.row(row) + first / Block::kValues;
      uint32_t words[Format::kRowWords] = {};
      if constexpr (std::is_same_v<Format, HalfFormat>) {
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          const float value = first + i < source.columns ? block[i].value(0) : 0;
          put_half(words[i / 2], i % 2, value * gain);
        }
      } else {
        const int start = first & (Block::kValues - kRun);  // visibly a multiple of kRun
        Format::pack_scales(header, *block, start, part, which, gain);
#pragma unroll
        for (int i = 0; i < kRun; ++i) Format::pack_code(words, i, block->code(start + i));
      }
      memcpy(codes.rows[which], words, sizeof words);
    }
    Format::store_codes(codes, unit + Format::kHeaderBytes + part * Format::kPartBytes,
                        threadIdx.x);
  }
  Format::store_header(header, unit, threadIdx.x);
}

// Copies rows `first` to `end` of the parts taken together.
void stage(std::span<const Tensor> parts, int64_t first, int64_t end, std::byte* to) {
  for (const Tensor& part : parts) {
    const int64_t from = std::max<int64_t>(first, 0);
    const int64_t count = std::min(end, part.rows) - from;
    if (count > 0) {
      copy(to, part.row(from).data(), count * part.row_bytes());
      to += count * part.row_bytes();
    }
    first -= part.rows;
    end -= part.rows;
  }
}

template <class Format, class Block>
void repack_as(std::span<const Tensor> parts, bool interleaved, char* packed, float* row_scales) {
  const size_t row_bytes = parts[0].row_bytes();
  const int columns = parts[0].columns;
  const int tile_units = divide_up(columns, kUnitColumns);
  int rows = 0;
  for (const Tensor& part : parts) rows += part.rows;
  const int most = std::max<int>(kStagingBytes / row_bytes / kTileRows, 1) * kTileRows;
  const DeviceArray<std::byte> staging(std::min(rows, most) * row_bytes);

  for (int first = 0; first < rows; first += most) {
    const int count = std::min(most, rows - first);
    if (interleaved) {
      stage(parts.first(1), first / 2, (first + count) / 2, staging.data());
      stage(parts.last(1), first / 2, (first + count) / 2, staging.data() + count / 2 * row_bytes);
    } else {
      stage(parts, first, first + count, staging.data());
    }
    const Source<Block> source{reinterpret_cast<const Block*>(staging.data()), count, columns,
                               interleaved};
    const int tiles = divide_up(count, kTileRows);
    find_row_scales<Format>
        <<<tiles * kTileRows, kWarpSize, 0, stream()>>>(source, row_scales + first);
    pack_units<Format><<<dim3(tile_units, tiles), kTileThreads, 0, stream()>>>(
        source, row_scales + first,
        packed + size_t(first / kTileRows) * tile_units * Format::kUnitBytes);
    check(cudaGetLastError(), "repack weights");
  }
  synchronize();
}

}  // namespace

void repack(std::span<const Tensor> parts, bool interleaved, char* packed, float* row_scales) {
  visit_block(parts[0].type, [&]<class Block>(const Block*) {
    visit_format(parts[0].type, [&]<class Format>(Format) {
      if constexpr (Format::template kPacks<Block>) {
        repack_as<Format, Block>(parts, interleaved, packed, row_scales);
      }
    });
  });
}

}  // namespace lockstep::cuda
