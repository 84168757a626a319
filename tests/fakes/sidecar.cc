// A sidecar that computes in host memory, built once for each FAULT. With "idle" it touches no
// memory, so that one can be given a GPU's.
#include <cmath>
#include <cstdio>
#include <string_view>
#include <vector>

#include "base/numbers.h"
#include "sidecar/abi.h"

namespace {

using lockstep::f16_to_float;

constexpr std::string_view kFault = FAULT;
constexpr LockstepSidecarShape kShapes[] = {{2, 1, 32}, {4, 2, 64}};

struct Session {
  LockstepSidecarShape shape;
  LockstepSidecarLimits limits;
};

void* open(const LockstepSidecarShape* shape, const LockstepSidecarLimits* limits, char* error) {
  if (kFault != "refusing") return new Session{*shape, *limits};
  std::snprintf(error, LOCKSTEP_SIDECAR_ERROR_BYTES, "no engine\nfor this card\n");
  return nullptr;
}

void attend_head(const Session& session, const LockstepSidecarCall& call, int row, int head) {
  const auto [query_heads, kv_heads, size] = session.shape;
  const int prefix = kFault == "top_left" ? 0 : call.key_count - call.row_count;
  const int own = (row * query_heads + head) * size;
  float total = 0;
  std::vector<float> sums(size);
  for (int key = 0; key < (call.causal ? prefix + row + 1 : call.key_count); ++key) {
    const int other = (key * kv_heads + head * kv_heads / query_heads) * size;
    float score = 0;
    for (int i = 0; i < size; ++i) {
      score += f16_to_float(call.queries[own + i]) * f16_to_float(call.keys[other + i]);
    }
    const float weight = std::exp(call.scale * score);
    total += weight;
    for (int i = 0; i < size; ++i) sums[i] += weight * f16_to_float(call.values[other + i]);
  }
  for (int i = 0; i < size; ++i) call.out[own + i] = lockstep::float_to_f16(sums[i] / total);
  call.log_sums[head * session.limits.rows + row] =
      kFault == "log2" ? std::log2(total) : std::log(total);
}

int32_t attend(void* opened, const LockstepSidecarCall* call, char* /*error*/) {
  if (kFault == "failing") return 1;
  if (kFault == "idle") return 0;
  const auto& session = *static_cast<Session*>(opened);
  for (int row = 0; row < *call->device_row_count; ++row) {
    for (int head = 0; head < session.shape.query_heads; ++head) {
      attend_head(session, *call, row, head);
    }
  }
  return 0;
}

void close(void* session) { delete static_cast<Session*>(session); }

[[maybe_unused]] constexpr LockstepSidecar kSidecar{
    "fake", kShapes, 2, 1000, open, kFault == "null_function" ? nullptr : attend, close};

}  // namespace

int32_t lockstep_sidecar_abi() { return LOCKSTEP_SIDECAR_ABI + (kFault == "other_abi" ? 1 : 0); }

#ifndef FAULT_no_table
const LockstepSidecar* lockstep_sidecar() { return &kSidecar; }
#endif
