#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace lockstep {

// A fast 64-bit hash, for comparing results. Pass an earlier digest as `seed` to chain.
uint64_t digest(std::span<const std::byte> bytes, uint64_t seed = 0);

}  // namespace lockstep
