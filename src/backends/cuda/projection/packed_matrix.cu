#include <algorithm>
#include <cmath>
#include <utility>

#include "backends/cuda/projection/gemm_arguments.cuh"
#include "backends/cuda/projection/packed_formats.cuh"
#include "backends/cuda/projection/packed_matrix.cuh"
#include "backends/cuda/projection/repack.h"

namespace lockstep::cuda {
namespace {

Segment layout_of(DType type) {
  return visit_format(type, [&]<class Format>(Format) {
    return Segment{.type = type,
                   .parts = Format::kParts,
                   .header_bytes = Format::kHeaderBytes,
                   .part_bytes = Format::kPartBytes};
  });
}

// Up to five bits a weight, a unit's time is that of its arithmetic; from there on, of its bytes.
int64_t unit_cost(const Segment& segment) {
  return std::max(segment.unit_bytes(), Q5KFormat::kUnitBytes);
}

// One block adds a tile's partial sums, one after another. So a small matrix leaves multiprocessors
// idle, where more blocks to a tile would cost more in additions than they save in units.
int most_blocks_to_a_tile(int tile_units) {
  return std::clamp(static_cast<int>(std::sqrt(tile_units)), std::min(5, tile_units), tile_units);
}

// Deals the units to the blocks in runs of equal cost. Nothing here knows the batch, so a row's
// sums have one order.
void cut(std::span<const Segment> segments, int multiprocessors, PackedView& view) {
  const auto units_of = [&](const Segment& segment) {
    return (segment.end_tile - segment.first_tile) * view.tile_units;
  };
  const int units = segments.back().end_tile * view.tile_units;
  int64_t total = 0;
  for (const Segment& segment : segments) total += units_of(segment) * unit_cost(segment);

  view.blocks = std::min({segments.back().end_tile * most_blocks_to_a_tile(view.tile_units),
                          multiprocessors, PackedView::kMaxBlocks});
  for (int block = 1; block <= view.blocks; ++block) {
    int64_t left = total * block / view.blocks;
    int unit = 0;
    for (const Segment& segment : segments) {
      unit += std::clamp<int64_t>(left / unit_cost(segment), 0, units_of(segment));
      left -= units_of(segment) * unit_cost(segment);
    }
    view.cuts[block] = std::clamp(unit, view.cuts[block - 1] + 1, units - (view.blocks - block));
  }
}

void size_stages(std::span<const Segment> segments, PackedView& view) {
  for (int block = 0; block < view.blocks; ++block) {
    uint16_t& largest = view.largest_stage_bytes[block];
    for (const Segment& segment : segments) {
      if (segment.first_tile * view.tile_units < view.cuts[block + 1] &&
          segment.end_tile * view.tile_units > view.cuts[block]) {
        largest = std::max<int>(largest, segment.header_bytes + segment.part_bytes);
      }
    }
  }
}

std::unique_ptr<Multiplier> choose_multiplier(Context& context, const PackedView& weights,
                                              const TensorInfo& shape, Arithmetic arithmetic) {
  const Routes& routes = context.routes();
  if (!routes.admits(Route::kTensorGemm, shape)) return make_warp_multiplier(context, weights);
  auto chosen = make_stream_multiplier(context, weights, routes.admits(Route::kFixedKGemm, shape));
  if (routes.admits(Route::kPrefillGemm, shape)) {
    chosen = make_prefill_multiplier(context, weights, std::move(chosen));
  }
  if (arithmetic == Arithmetic::kAny && prompts_take_bytes(routes)) {
    chosen = make_byte_multiplier(context, weights, std::move(chosen));
  }
  return chosen;
}

template <class Format>
struct PackedRows {
  const char* data;
  const float* row_scales;
  int tile_units;

  __device__ float value(int row, int column) const {
    const char* unit =
        data + (size_t(row / kTileRows) * tile_units + column / kUnitColumns) * Format::kUnitBytes;
    const int thread = row % kTileRows / 2 * 4 + column % 128 / 32;
    const int wanted = column % kUnitColumns / 128 * 16 + column % 32 / 2;
    const Header header = Format::load_header(unit, thread);
    uint32_t found = 0;
    // Unrolled, since registers cannot be indexed.
#pragma unroll
    for (int part = 0; part < Format::kParts; ++part) {
      const auto codes =
          Format::load_codes(unit + Format::kHeaderBytes + part * Format::kPartBytes, thread);
      const auto scales = Format::scales(header, part);
#pragma unroll
      for (int i = 0; i < 4 * Format::kSteps; ++i) {
        const uint32_t pair = Format::pair(codes.rows[i % 2], scales, i % 2, i / 2);
        if (2 * wanted + row % 2 == 4 * Format::kSteps * part + i) found = pair;
      }
    }
    return __half2float(__ushort_as_half(found >> column % 2 * 16)) * row_scales[row];
  }
};

}  // namespace

PackedMatrix::PackedMatrix(Context& context, std::span<const Tensor> parts, Order order,
                           Arithmetic arithmetic, int first_output)
    : context_(context) {
  view_.tile_units = divide_up<int>(parts[0].columns, kUnitColumns);
  const auto bytes_of = [&](const Segment& segment) {
    return size_t(segment.end_tile - segment.first_tile) * view_.tile_units * segment.unit_bytes();
  };

  std::vector<std::span<const Tensor>> runs;
  size_t bytes = 0;
  int tiles = 0;
  int outputs = first_output;
  for (auto first = parts.begin(); first != parts.end(); first += runs.back().size()) {
    Segment& segment = view_.segments[runs.size()] = layout_of(first->type);
    runs.emplace_back(first, std::find_if(first, parts.end(), [&](const Tensor& part) {
                        return part.type != first->type;
                      }));
    for (const Tensor& part : runs.back()) segment.outputs += part.rows;
    segment.first_output = std::exchange(outputs, outputs + segment.outputs);
    segment.first_tile = tiles;
    segment.end_tile = tiles += divide_up(segment.outputs, kTileRows);
    bytes += bytes_of(segment);
  }
  cut({view_.segments, runs.size()}, context.card().multiprocessors, view_);
  size_stages({view_.segments, runs.size()}, view_);

  data_ = DeviceArray<char>(bytes);
  row_scales_ = DeviceArray<float>(size_t(tiles) * kTileRows);
  view_.row_scales = row_scales_.data();
  char* next = data_.data();
  for (size_t i = 0; i < runs.size(); ++i) {
    Segment& segment = view_.segments[i];
    repack(runs[i], order == Order::kInterleaved, next,
           row_scales_.data() + segment.first_tile * kTileRows);
    segment.data = std::exchange(next, next + bytes_of(segment));
  }
  multiplier_ = choose_multiplier(context, view_, parts[0], arithmetic);
}

size_t PackedMatrix::bytes(const TensorInfo& part) {
  const size_t units = divide_up<size_t>(part.columns, kUnitColumns);
  return divide_up<size_t>(part.rows, kTileRows) *
         (units * layout_of(part.type).unit_bytes() + kTileRows * sizeof(float));
}

std::string_view PackedMatrix::route() const { return multiplier_->route(); }

void PackedMatrix::multiply(const OperandView& x, RowCount count, const float* bias,
                            const RowsView& out) const {
  multiplier_->multiply(x, count, {Epilogue::Kind::kStore, bias, out, {}});
}

void PackedMatrix::multiply_gated(const OperandView& x, const OperandView& out) const {
  multiplier_->multiply(x, RowCount::rows(context_), {Epilogue::Kind::kGated, nullptr, {}, out});
}

void PackedMatrix::multiply_add(const OperandView& x, const ResidualTarget& target) const {
  multiplier_->multiply(x, RowCount::rows(context_),
                        {Epilogue::Kind::kResidual, target.gain, target.residual, target.normed});
}

void PackedMatrix::embed(const ResidualTarget& target) const {
  visit_format(view_.segments[0].type, [&]<class Format>(Format) {
    if constexpr (!std::is_same_v<Format, Mq4Format>) {  // an embedding is never rotated
      const PackedRows<Format> table{data_.data(), row_scales_.data(), view_.tile_units};
      set_residual(context_, TokenRows<PackedRows<Format>>{table, context_.step().rows}, target);
    }
  });
}

}  // namespace lockstep::cuda
