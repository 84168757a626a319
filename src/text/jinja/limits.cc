#include "text/jinja/limits.h"

#include "base/error.h"
#include "base/units.h"

namespace lockstep::jinja {
namespace {

thread_local size_t steps_left = 0;
thread_local size_t bytes_left = 0;

}  // namespace

void renew_budget() {
  steps_left = kMaxSteps;
  bytes_left = kMaxAllocatedBytes;
}

void spend_steps(size_t steps) {
  if (steps > steps_left) fail("rendering takes more than {} steps", kMaxSteps);
  steps_left -= steps;
}

void spend_memory(size_t bytes) {
  if (bytes > bytes_left) {
    fail("rendering allocates more than {}", format_bytes(kMaxAllocatedBytes));
  }
  bytes_left -= bytes;
}

void check_depth(int depth, int limit) {
  if (depth > limit) fail("nesting is deeper than {} levels", limit);
}

Level::Level(int& depth, int limit) : depth_(depth) {
  check_depth(depth + 1, limit);
  ++depth_;
}

}  // namespace lockstep::jinja
