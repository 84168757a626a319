// The stages of the GEMM for cards without a copy engine: all of a block's threads copy them, and
// meet once for each.
#pragma once

#include "backends/cuda/projection/gemm_arguments.cuh"
#include "backends/cuda/projection/gemm_pipeline.cuh"

namespace lockstep::cuda {

inline constexpr int kMostWarpTokens = 64;
// Every card from sm_80 on gives a block this much, and an A100 gives it to two.
inline constexpr int kWarpRingBytes = 80 << 10;

// Brings the units from `begin` to `end`, with N tokens' inputs, and multiplies them in order.
template <int N>
class WarpPipeline {
 public:
  // `weight_bytes` bounds the weights of any of these units' stages.
  __device__ WarpPipeline(const Gemm& gemm, char* memory, int first_token, int begin, int end,
                          int weight_bytes)
      : gemm_(gemm),
        memory_(memory),
        stage_bytes_(kInputBytes<N> + weight_bytes),
        stages_(min(kMostStages, kWarpRingBytes / stage_bytes_)),
        inputs_(reinterpret_cast<const char*>(gemm.x.data + gemm.x.offset(first_token, 0)) +
                own_byte()),
        group_bytes_(gemm.x.offset(0, OperandView::kGroup) * sizeof(half)),
        unit_(begin),
        end_(end),
        unit_in_tile_(begin % gemm.weights.tile_units) {
    const Segment& segment = gemm.weights.segment_of(begin / gemm.weights.tile_units);
    segment_ = &segment - gemm.weights.segments;
    weights_ = segment.data + own_byte() +
               size_t(begin - segment.first_tile * gemm.weights.tile_units) * segment.unit_bytes();
    held_ = stages_ - 1;
#pragma unroll 1
    for (int stage = 0; stage < held_; ++stage) request(stage);
  }

  // Adds the products of the next units, which lie in one tile.
  __device__ void multiply(Sums<N>& sums, DType type, int units) {
    visit_format(type, [&]<class Format>(Format) {
      static_assert(Format::kPartBytes >= kLeastWeightBytes &&
                    Format::kHeaderBytes + Format::kPartBytes <= kMostWeightBytes);
#pragma unroll 1
      for (int unit = 0; unit < units; ++unit) {
        Header header;
#pragma unroll
        for (int part = 0; part < Format::kParts; ++part) {
          const int vacated = advance();
          const char* weights = stage() + kInputBytes<N>;
          if (part == 0) header = Format::load_header(weights, threadIdx.x);
          const auto codes =
              Format::load_codes(weights + (part == 0 ? Format::kHeaderBytes : 0), threadIdx.x);
          request(vacated);
          multiply_by_warp<Format, N>(sums, codes, header, part, stage());
        }
      }
    });
  }

  // The one that was multiplied last. Nothing is copied to it before the next multiply().
  __device__ char* stage() const { return memory_ + held_ * stage_bytes_; }

 private:
  static constexpr int kMostStages = 4;
  static constexpr int kLeastWeightBytes = Q2KFormat::kPartBytes;
  static constexpr int kMostWeightBytes = Q8Format::kHeaderBytes + Q8Format::kPartBytes;
  static_assert(2 * (kInputBytes<N> + kMostWeightBytes) <= kWarpRingBytes);

  __device__ static int own_byte() { return 16 * threadIdx.x; }

  // Both addresses are the thread's own. The bounds on `bytes` save most of the comparisons.
  template <int kLeast, int kMost>
  __device__ static void copy(uint32_t to, const char* from, int bytes) {
    constexpr int kPass = 16 * kTileThreads;
#pragma unroll
    for (int first = 0; first < kMost; first += kPass) {
      if (first + kPass <= kLeast || own_byte() + first < bytes)
        start_copy(to + first, from + first);
    }
  }

  // Waits for the next stage. Returns the one before it, which no warp reads any more.
  __device__ int advance() {
    if (stages_ == kMostStages) {
      await_copies<kMostStages - 2>();
    } else if (stages_ == 3) {
      await_copies<1>();
    } else {
      await_copies<0>();
    }
    __syncthreads();
    const int vacated = held_;
    if (++held_ == stages_) held_ = 0;
    return vacated;
  }

  // Forms one group of copies, which is empty past the end. The segments lie back to back.
  __device__ void request(int stage) {
    if (unit_ < end_) {
      const Segment& segment = gemm_.weights.segments[segment_];
      const int bytes = segment.part_bytes + (part_ == 0 ? segment.header_bytes : 0);
      const unsigned group = 2 * unit_in_tile_ + (2 * part_ >= segment.parts);
      const uint32_t to = shared_address(memory_) + stage * stage_bytes_ + own_byte();
      copy<kLeastWeightBytes, kMostWeightBytes>(to + kInputBytes<N>, weights_, bytes);
      copy<kInputBytes<N>, kInputBytes<N>>(to, inputs_ + size_t{group} * group_bytes_,
                                           kInputBytes<N>);
      weights_ += bytes;
      if (++part_ == segment.parts) {
        part_ = 0;
        if (++unit_in_tile_ == gemm_.weights.tile_units) unit_in_tile_ = 0;
        if (++unit_ == segment.end_tile * gemm_.weights.tile_units) ++segment_;
      }
    }
    commit_copies();
  }

  const Gemm& gemm_;
  char* memory_;
  int stage_bytes_, stages_;
  int held_;
  const char* inputs_;
  unsigned group_bytes_;
  // What the next request takes.
  const char* weights_;
  int segment_, unit_, end_, unit_in_tile_;
  int part_ = 0;
};

}  // namespace lockstep::cuda
