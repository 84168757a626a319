// A sidecar at work on one shape, with the memory that its calls use. Nothing here needs CUDA.
#pragma once

#include <cstddef>
#include <memory>

#include "ops/step.h"
#include "sidecar/library.h"

namespace lockstep::sidecar {

// A long sequence is staged in slabs of this many keys, so the memory does not grow with it.
inline constexpr int kSlabKeys = 16384;

// Where the sidecar computes.
class Memory {
 public:
  virtual ~Memory() = default;

  // Zeroed and aligned to 256 bytes. Fails if there is no room.
  virtual std::shared_ptr<std::byte> allocate(size_t bytes) = 0;
  // To or from the host, after the stream's work. Returns when it is done.
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
  virtual void* stream() = 0;
};

// As in LockstepSidecarCall.
struct Buffers {
  int32_t* row_count;
  int32_t* key_count;
  uint16_t* queries;  // of all of a step's prompts
  uint16_t* out;
  uint16_t* keys;
  uint16_t* values;
  float* log_sums;
  std::byte* workspace;
  // The same as `out` and `log_sums` for a lane's slabs so far, if a sequence can have several.
  float* merged_out;
  float* merged_log_sums;
};

// The keys of one call. Each row sees all of every slab but its lane's last, which holds the rows'
// own keys.
struct Slab {
  int first = 0;  // a page's start
  int keys = 0;
  bool last = false;
};

class Session {
 public:
  Session(const LockstepSidecar& library, const Shape& shape, const Capacity& capacity,
          Memory& memory);

  // What the constructor allocates.
  static size_t bytes(const LockstepSidecar& library, const Shape& shape, const Capacity& capacity);

  const char* name() const { return library_.name; }
  const Shape& shape() const { return shape_; }
  const LockstepSidecarLimits& limits() const { return limits_; }
  const Buffers& buffers() const { return buffers_; }

  // The slab that starts at `first`, which is zero or the end of the one before.
  Slab slab_at(const Lane& lane, int first) const;

  // Of the queries from `first_row` on. The stream must bring the same counts to the buffers.
  void attend(int first_row, int rows, int keys, bool causal, float scale);

 private:
  const LockstepSidecar& library_;
  Shape shape_;
  LockstepSidecarLimits limits_;
  Memory& memory_;
  std::shared_ptr<std::byte> block_;
  Buffers buffers_;
  std::unique_ptr<void, void (*)(void*)> handle_;
};

}  // namespace lockstep::sidecar
