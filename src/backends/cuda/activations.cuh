// Activations on the device.
#pragma once

#include <cuda_fp16.h>

#include <optional>

#include "backends/cuda/operand_bytes.cuh"
#include "backends/cuda/rotation/history.h"
#include "backends/cuda/runtime.h"
#include "ops/activations.h"

namespace lockstep::cuda {

// Row-major FP32.
struct RowsView {
  float* data;
  int width;

  __host__ __device__ float* row(int index) const { return data + size_t(index) * width; }
};

// FP16 values, laid out as the tensor cores read them.
//
// The columns come in groups of 128. In a group, column 32t + 4s + j meets its weight in thread t
// of a quad during MMA step s, so that a thread's 32 weights share one scale. Eight rows of eight
// such places form a core matrix; the 16 core matrices of eight rows follow one another, then
// come the next eight rows, and then the next group. Columns past the width stay zero.
//
// A normed operand holds gain x residual, and sums of the residual's squares. The projection that
// reads it divides its results by the root mean square.
struct OperandView {
  static constexpr int kGroup = 128;
  // Values are stored this much smaller, which moves FP16's range up to 10^6.
  static constexpr float kShrink = 1.0F / 16;

  half* data;
  float* squares;  // [group][row]
  int width;
  int row_capacity;  // a multiple of 128
  bool normed;
  float epsilon;
  OperandBytes* bytes;       // on the host; null unless prompts are multiplied from 8 bits
  OperandHistory* history;   // on the host
  float unit = 1 / kShrink;  // what a stored 1 stands for; a rotated copy has its own

  __host__ __device__ static constexpr int place_of(int column) {
    return (column & ~127) | (column >> 2 & 7) << 4 | (column >> 1 & 1) << 3 |
           (column >> 5 & 3) << 1 | (column & 1);
  }
  __host__ __device__ static constexpr int column_at(int place) {
    return (place & ~127) | (place >> 1 & 3) << 5 | (place >> 4 & 7) << 2 | (place >> 3 & 1) << 1 |
           (place & 1);
  }
  __host__ __device__ size_t offset(int row, int place) const {
    return (size_t(place / kGroup) * row_capacity + (row & ~7)) * kGroup + place % kGroup / 8 * 64 +
           row % 8 * 8 + place % 8;
  }
  // Clamps what is too large, but keeps NaN, so that corrupt weights end in an error and not in
  // noise.
  __host__ __device__ static half narrow(float value) {
    const float shrunk = value * kShrink;
    return __float2half(fabsf(shrunk) > 65504 ? copysignf(65504, shrunk) : shrunk);
  }
  __host__ __device__ void store(int row, int column, float value) const {
    data[offset(row, place_of(column))] = narrow(value);
  }
  // Two neighbours; `column` is even.
  __device__ void store(int row, int column, float first, float second) const {
    *reinterpret_cast<half2*>(data + offset(row, place_of(column))) = {narrow(first),
                                                                       narrow(second)};
  }
  // The threads of a quad store or load a whole group between them.
  __device__ void store_group(int row, int group, const GroupShare& share) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      *share_vector(row, group, j) = {as_bits(share[j]), as_bits(share[j + 4]),
                                      as_bits(share[j + 8]), as_bits(share[j + 12])};
    }
  }
  __device__ void load_group(int row, int group, GroupShare& share) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) set_share(share, j, *share_vector(row, group, j));
  }
  __device__ static void set_share(GroupShare& share, int j, uint4 vector) {
    share[j] = as_half2(vector.x);
    share[j + 4] = as_half2(vector.y);
    share[j + 8] = as_half2(vector.z);
    share[j + 12] = as_half2(vector.w);
  }
  // Pairs j, j + 4, j + 8 and j + 12 of a thread's share are one row of a core matrix.
  __device__ uint4* share_vector(int row, int group, int j) const {
    return reinterpret_cast<uint4*>(data + offset(row, group * kGroup)) +
           8 * (4 * j + threadIdx.x % 4);
  }

  __host__ __device__ int groups() const { return (width + kGroup - 1) / kGroup; }

  // What a row's stored values must be multiplied by.
  __host__ __device__ float scale(int row) const {
    if (!normed) return unit;
    float sum = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 20
#endif
    for (int group = 0; group < groups(); ++group) sum += squares[group * row_capacity + row];
    return unit / sqrtf(sum / width + epsilon);
  }
};

class DeviceRows final : public Rows {
 public:
  DeviceRows(int rows, int width);

  void write(std::span<const float> values) override;
  std::vector<float> read(int rows) const override;

  RowsView view() const { return {values_.data(), width_}; }

 private:
  int width_;
  DeviceArray<float> values_;
};

class DeviceOperand final : public Operand {
 public:
  DeviceOperand(int rows, int width, bool with_bytes = false);

  void write(std::span<const float> values) override;
  std::vector<float> read(int rows) const override;

  const OperandView& view() const { return view_; }
  // For the op that fills it: with an epsilon, as a normed operand.
  const OperandView& view_to_fill(std::optional<float> epsilon);

 private:
  DeviceArray<half> values_;
  DeviceArray<float> squares_;
  std::unique_ptr<OperandBytes> bytes_;
  OperandHistory history_;
  OperandView view_;
};

inline RowsView view(const Rows& rows) { return static_cast<const DeviceRows&>(rows).view(); }
inline OperandView view(const Operand& x) { return static_cast<const DeviceOperand&>(x).view(); }
inline OperandView view_to_fill(Operand& out, std::optional<float> epsilon = {}) {
  return static_cast<DeviceOperand&>(out).view_to_fill(epsilon);
}
// For the op that fills `out`, after its last view_to_fill(): a promise to store the bytes of every
// group of every prompt row as well, if the view is not null. Rotated weights have no use for them.
ByteView bytes_to_fill(const OperandView& out, const Prompts& prompts);

}  // namespace lockstep::cuda
