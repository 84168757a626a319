// The C ABI between Lockstep and an attention sidecar, which exports the two functions at the end.
// Any change to a layout or a meaning here takes a new LOCKSTEP_SIDECAR_ABI.
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define LOCKSTEP_SIDECAR_ABI 1
// The limits of a session are multiples of this. A call's keys and values are followed by zeros up
// to the next multiple, so a kernel may read whole tiles.
#define LOCKSTEP_SIDECAR_TILE 256
// The room behind every `error`. A function that fails leaves a terminated text there.
#define LOCKSTEP_SIDECAR_ERROR_BYTES 1024

typedef struct LockstepSidecarShape {
  int32_t query_heads;
  int32_t kv_heads;
  int32_t head_size;
} LockstepSidecarShape;

typedef struct LockstepSidecarLimits {
  int32_t rows;
  int32_t keys;  // at least the rows
} LockstepSidecarLimits;

// Attention of some rows of one sequence over some of its keys. For row r and query head a, with
// b = a / (query_heads / kv_heads) and score_s = scale x (query_r,a . key_s,b):
//
//   log_sum_a,r = log of the sum over s of exp(score_s)
//   out_r,a     = sum over s of exp(score_s - log_sum_a,r) value_s,b
//
// where s runs over all keys, or with `causal` up to and including r + key_count - row_count.
//
// Pointers are to device memory, aligned to 256 bytes. The arrays are as large as the session's
// limits, and rows past row_count hold anything, before the call and after it.
typedef struct LockstepSidecarCall {
  int32_t row_count;
  int32_t key_count;  // with `causal`, at least row_count
  int32_t causal;
  float scale;
  const int32_t* device_row_count;  // the same counts, once the stream has come this far
  const int32_t* device_key_count;
  const uint16_t* queries;  // FP16 [row][query head][index]
  const uint16_t* keys;     // FP16 [key][KV head][index]
  const uint16_t* values;   // as the keys
  uint16_t* out;            // as the queries
  float* log_sums;          // [query head][row], with the limit's rows to a head
  void* workspace;          // of the advertised size; it keeps nothing between calls
  void* stream;             // a cudaStream_t
} LockstepSidecarCall;

// What a library advertises. It lasts as long as the process. No function may throw or exit.
typedef struct LockstepSidecar {
  const char* name;
  const LockstepSidecarShape* shapes;
  int32_t shape_count;
  uint64_t workspace_bytes;

  // Prepares for every call within the limits, on the current device. Returns a session, or null.
  void* (*open)(const LockstepSidecarShape* shape, const LockstepSidecarLimits* limits,
                char* error);
  // Puts the work on the call's stream, and neither waits nor allocates device memory. Returns zero
  // on success. One thread calls at a time, though not always the one that opened.
  int32_t (*attend)(void* session, const LockstepSidecarCall* call, char* error);
  void (*close)(void* session);
} LockstepSidecar;

// Returns LOCKSTEP_SIDECAR_ABI. It is called first, and is the same in every version.
__attribute__((visibility("default"))) int32_t lockstep_sidecar_abi(void);
// Must not touch the GPU.
__attribute__((visibility("default"))) const LockstepSidecar* lockstep_sidecar(void);

#ifdef __cplusplus
}
#endif
