#include "backends/cpu/matrix.h"

#include <algorithm>
#include <cstring>

namespace lockstep::cpu {
namespace {

template <Plain Block>
void put_block(const Block& block, int row, Tile<Block>& tile) {
  tile.values[tile.place(row)] = block.stored;
}

template <class Block>
void put_block(const Block& block, int row, Tile<Block>& tile) {
  using Layout = Tile<Block>;
  tile.header.put(block, row);
  constexpr int kToUnsigned = OneOf<Block, BlockQ8_0> ? Layout::kZero : 0;
#pragma GCC unroll 8
  for (int group = 0; group < Layout::kGroups; ++group) {
    uint8_t codes[kGroup];
#pragma GCC unroll 32
    for (int i = 0; i < kGroup; ++i) codes[i] = block.code(group * kGroup + i) + kToUnsigned;
    uint32_t quads[kQuads];
    std::memcpy(quads, codes, sizeof quads);
#pragma GCC unroll 8
    for (int quad = 0; quad < kQuads; ++quad) tile.groups[group].put(row, quad, quads[quad]);
  }
}

template <Plain Block>
float value_at(const Tile<Block>& tile, int row, int /*column*/) {
  return Block{tile.values[tile.place(row)]}.value(0);
}

template <class Block>
float value_at(const Tile<Block>& tile, int row, int column) {
  using Layout = Tile<Block>;
  const uint32_t quad = tile.groups[column / kGroup].get(row, column % kGroup / 4);
  const int level = Layout::level(quad >> 8 * (column % 4) & 0xFF);
  return tile.header.value(row, column / Block::kGroup, level - Layout::kZero);
}

template <class Block>
void pack_strip(const Tensor& tensor, int64_t strip, std::byte* packed) {
  const int64_t blocks = tensor.columns / Block::kValues;
  const int rows = std::min<int64_t>(kStrip, tensor.rows - strip * kStrip);
  const auto* source = reinterpret_cast<const Block*>(tensor.row(strip * kStrip).data());
  auto* tiles = reinterpret_cast<Tile<Block>*>(packed) + strip * blocks;
  // Runs are long enough to read as streams, and short enough for their tiles to stay cached.
  constexpr int64_t kRun = divide_up<int64_t>(512, sizeof(Block));
  for (int64_t first = 0; first < blocks; first += kRun) {
    const int64_t end = std::min(first + kRun, blocks);
    for (int row = 0; row < rows; ++row) {
      for (int64_t i = first; i < end; ++i) put_block(source[row * blocks + i], row, tiles[i]);
    }
  }
}

}  // namespace

Matrix::Matrix(const Tensor& tensor, HugeArena& arena, ThreadPool& pool)
    : info_(tensor), data_(arena.allocate<std::byte>(packed_bytes(tensor))) {
  visit_block(type(), [&]<class Block>(const Block*) {
    pool.for_each(strips(),
                  [&](int64_t strip, int) { pack_strip<Block>(tensor, strip, data_.get()); });
  });
}

size_t Matrix::packed_bytes(const TensorInfo& info) {
  return visit_block(info.type, [&]<class Block>(const Block*) {
    static_assert(sizeof(Tile<Block>) % 64 == 0, "vectors must not straddle cache lines");
    return divide_up<size_t>(info.rows, kStrip) * (info.columns / Block::kValues) *
           sizeof(Tile<Block>);
  });
}

void Matrix::decode_row(int row, float* values) const {
  visit_block(type(), [&]<class Block>(const Block*) {
    const Tile<Block>* strip = tiles<Block>(row / kStrip);
    // A run converts its scales once, which is slow for those that are subnormal in F16.
    constexpr int kRun = std::min(Block::kValues, kGroup);
    for (int first = 0; first < columns(); first += kRun) {
      const Tile<Block>& tile = strip[first / Block::kValues];
#pragma GCC unroll 32
      for (int i = 0; i < kRun; ++i) {
        values[first + i] = value_at(tile, row % kStrip, first % Block::kValues + i);
      }
    }
  });
}

}  // namespace lockstep::cpu
