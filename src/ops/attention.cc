#include "ops/attention.h"

#include "base/error.h"
#include "ops/rotated_keys.h"

namespace lockstep {

void check_format(const AttentionShape& shape) {
  if (shape.format == KvFormat::kK3V8 && shape.head_size != rotated_keys::kSize) {
    fail("the KV format k3v8 needs attention heads of {}, and these have {}", rotated_keys::kSize,
         shape.head_size);
  }
}

}  // namespace lockstep
