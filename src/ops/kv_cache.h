// KV pages, as bytes that can leave the device and come back.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "ops/attention.h"

namespace lockstep {

// The bytes lie in host memory, in the cache's own layout, and may come back to any page of the
// same cache. A copy is done when its call returns.
class KvCache {
 public:
  virtual ~KvCache() = default;

  // Any thread may call it, and during a step too, for a page that the step does not write.
  virtual void save_page(int32_t page, std::span<std::byte> to) const = 0;
  // Between steps.
  virtual void restore_page(int32_t page, std::span<const std::byte> from) = 0;
};

// Every Attention that a back end makes is also a cache, with pages of
// AttentionShape::page_bytes().
inline KvCache& cache_of(Attention& attention) { return dynamic_cast<KvCache&>(attention); }

}  // namespace lockstep
