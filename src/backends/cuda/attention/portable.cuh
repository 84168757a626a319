// The parts of attention for any shape on any card, which the dense and the sparse op share.
#pragma once

#include "backends/cuda/attention/layer.cuh"
#include "ops/rotated_keys.h"

namespace lockstep::cuda::attention {

// A thread has one value of a head, or one key of a run of this many.
constexpr int kPortableThreads = kMaxHeadSize;

// The keys or the values of one KV head in one page: the numbers or codes, then the scales.
// Keys lie token by token within an index and values the other way, as neighbouring threads read.
// Rotated keys have a word for each bit of a group's codes, and then the gammas.
class Plane {
 public:
  __device__ Plane(const LayerView& layer, const Place& place, bool values)
      : data_(place.page + (values ? key_bytes(layer) : 0)),
        token_(place.token),
        size_(layer.shape.head_size),
        values_(values),
        rotated_(layer.shape.format == KvFormat::kK3V8 && !values),
        q8_(layer.shape.format != KvFormat::kF16) {}

  __device__ float read(int index) const {
    if (rotated_) return gamma() * rotated_keys::level(rotated_code(index));
    return q8_ ? code(index) * __half2float(scale(index)) : __half2float(number(index));
  }

  __device__ void write(const float* head, int index) const {
    if (rotated_) return write_rotated(head, index);
    if (!q8_) {
      number(index) = clamped_half(head[index]);
      return;
    }
    const int first = index / kKvGroup * kKvGroup;
    float largest = 0;
    for (int i = first; i < first + kKvGroup; ++i) largest = fmaxf(largest, fabsf(head[i]));
    code(index) = int8_t(q8_code(head[index], q8_scale(largest)));
    if (index == first) scale(index) = q8_scale(largest);
  }

  __device__ void copy(const Plane& from, int index) const {
    if (rotated_) {
      if (index < kWords) word(index) = from.word(index);
      if (index == kWords) gamma() = from.gamma();
      return;
    }
    if (!q8_) {
      number(index) = from.number(index);
      return;
    }
    code(index) = from.code(index);
    if (index % kKvGroup == 0) scale(index) = from.scale(index);
  }

 private:
  static constexpr int kCodeBits = rotated_keys::kCodeBits;
  static constexpr int kWords = rotated_keys::kCodeBytes / sizeof(uint32_t);

  __device__ static int key_bytes(const LayerView& layer) {
    return layer.shape.format == KvFormat::kK3V8 ? kPageTokens * kRotatedKeyBytes
                                                 : layer.head_bytes / 2;
  }

  __device__ int rotated_code(int index) const {
    int code = 0;
    for (int bit = 0; bit < kCodeBits; ++bit) {
      code |= (word(index / kKvGroup * kCodeBits + bit) >> index % kKvGroup & 1) << bit;
    }
    return code;
  }

  __device__ void write_rotated(const float* head, int index) const {
    if (index > kWords) return;
    float squares = 0;
    for (int i = 0; i < size_; ++i) squares += head[i] * head[i];
    const float length = sqrtf(squares);
    if (index < kWords) {
      uint32_t bits = 0;
      for (int i = 0; i < kKvGroup; ++i) {
        const uint32_t code = rotated_keys::code_of(head[index / kCodeBits * kKvGroup + i], length);
        bits |= (code >> index % kCodeBits & 1) << i;
      }
      word(index) = bits;
      return;
    }
    float level_squares = 0;
    for (int i = 0; i < size_; ++i) {
      const float level = rotated_keys::level(rotated_keys::code_of(head[i], length));
      level_squares += level * level;
    }
    gamma() = rotated_keys::gamma_of(length, sqrtf(level_squares));
  }

  __device__ uint32_t& word(int index) const {
    return reinterpret_cast<uint32_t*>(data_)[place(index)];
  }
  __device__ float& gamma() const { return reinterpret_cast<float*>(data_)[place(kWords)]; }
  __device__ int place(int index) const {
    return values_ ? token_ * size_ + index : index * kPageTokens + token_;
  }
  __device__ half& number(int index) const { return reinterpret_cast<half*>(data_)[place(index)]; }
  __device__ int8_t& code(int index) const {
    return reinterpret_cast<int8_t*>(data_)[place(index)];
  }
  __device__ half& scale(int index) const {
    auto* scales = reinterpret_cast<half*>(data_ + kPageTokens * size_);
    return scales[index / kKvGroup * kPageTokens + token_];
  }

  std::byte* data_;
  int token_;
  int size_;
  bool values_;
  bool rotated_;
  bool q8_;
};

// The whole block calls this, with a thread for each value.
__device__ inline void rotate_in_block(float* head) {
  constexpr hadamard::Signs kInput = hadamard::kInputSigns;
  constexpr hadamard::Signs kOutput = hadamard::kOutputSigns;
  const int index = threadIdx.x;
  float own = head[index] * kInput[index];
  for (int distance = 1; distance < hadamard::kSize; distance *= 2) {
    head[index] = own;
    __syncthreads();
    own = head[index ^ distance] + ((index & distance) == 0 ? own : -own);
    __syncthreads();
  }
  head[index] = own * kOutput[index] * hadamard::kFactor;
}

// The whole block calls this. It leaves the transformed head in shared memory.
__device__ inline void prepare_head(const Transform& transform, const float* x, int size,
                                    int position, float* head) {
  const int index = threadIdx.x;
  if (index < size) {
    float squares = 0;
    for (int i = 0; i < size; ++i) squares += x[i] * x[i];
    const float partner = transform.turns(index) ? x[transform.partner(index)] : 0;
    const float2 weights = transform.weights(index, transform.constants(index), position);
    head[index] = transformed(x[index], partner, weights, transform.norm_factor(squares, size));
  }
  if (transform.hadamard) rotate_in_block(head);
  __syncthreads();
}

// The path of a lane's row if it lies off the trunk, and otherwise none.
__device__ inline RowSet logged_path(const DeviceLane& lane, int index) {
  return index < lane.tree.trunk(lane.rows) ? 0 : lane.tree.path(index);
}

// Where a row whose ancestors are `path` finds a position.
__device__ inline Place place_on(const LayerView& layer, const DeviceLane& lane, RowSet path,
                                 int position, int kv_head) {
  const int depth = position - lane.position;
  if (path == 0 || depth <= 0) return layer.cached(lane.first_page, position, kv_head);
  for (int i = 1; i < depth; ++i) path &= path - 1;
  return layer.destination(lane, __ffs(path) - 1, kv_head);
}

// The whole block walks `keys` keys for one head of row `index`. Key i lies at position_of(i).
template <class PositionOf>
__device__ void attend_head(const LayerView& layer, const OperandView& out, int index, int head,
                            int keys, const PositionOf& position_of) {
  __shared__ float query[kMaxHeadSize];
  __shared__ float scores[kPortableThreads];
  __shared__ float weights[kPortableThreads];
  const DeviceRow row = layer.step.rows[index];
  const int thread = threadIdx.x;
  const int kv_head = head / (layer.shape.query_heads / layer.shape.kv_heads);
  const int size = layer.shape.head_size;
  prepare_head(layer.query_transform, layer.query(index, head), size, row.position, query);
  const DeviceLane lane = layer.step.lanes[row.lane];
  const RowSet path = logged_path(lane, index - lane.first_row);
  const auto plane = [&](int key, bool values) {
    return Plane(layer, place_on(layer, lane, path, position_of(key), kv_head), values);
  };

  float top = -INFINITY;
  float total = 0;
  float sum = 0;
  for (int first = 0; first < keys; first += kPortableThreads) {
    const int count = min(kPortableThreads, keys - first);
    if (thread < count) {
      const Plane key = plane(first + thread, false);
      float dot = 0;
      for (int i = 0; i < size; ++i) dot += query[i] * key.read(i);
      scores[thread] = dot / sqrtf(float(size));
    }
    __syncthreads();
    const float earlier_top = top;
    for (int i = 0; i < count; ++i) top = fmaxf(top, scores[i]);
    if (thread < count) weights[thread] = expf(scores[thread] - top);
    __syncthreads();
    total *= expf(earlier_top - top);
    sum *= expf(earlier_top - top);
    for (int i = 0; i < count && thread < size; ++i) {
      total += weights[i];
      sum += weights[i] * plane(first + i, true).read(thread);
    }
  }
  if (thread >= size) return;
  const float gate = layer.shape.gated ? sigmoid(layer.gate(index, head)[thread]) : 1;
  out.store(index, head * size + thread, sum / total * gate);
}

// Launches the kernel that commits accepted drafts and puts the step's rows into Planes.
void store_rows_portably(Context& context, const LayerView& layer);

}  // namespace lockstep::cuda::attention
