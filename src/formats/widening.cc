#include "formats/widening.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <memory>

#include "base/thread_pool.h"
#include "formats/blocks.h"
#include "formats/iq3_grid.h"
#include "formats/model_file.h"
#include "formats/ngram_table.h"

namespace lockstep {
namespace {

// value = d x (code - 8)
struct [[gnu::packed]] BlockQ4_0 {  // NOLINT(readability-identifier-naming)
  uint16_t d;
  uint8_t codes[16];
};

// value = d x (code - 16)
struct [[gnu::packed]] BlockQ5_0 {  // NOLINT(readability-identifier-naming)
  uint16_t d;
  uint8_t high[4];
  uint8_t codes[16];
};

// value = d x scale(i / 16) x (code(i) - 4)
struct [[gnu::packed]] BlockQ3K {
  uint8_t high[32];
  uint8_t codes[64];
  uint8_t scales_low[8];
  uint8_t scales_high[4];
  uint16_t d;

  int scale(int j) const {
    return (nibble(scales_low, 8, j) | (scales_high[j % 4] >> 2 * (j / 4) & 3) << 4) - 32;
  }
};

// value = d x scale(i / 32) x sign(i) x byte i % 4 of the grid's entry(i / 4)
struct [[gnu::packed]] BlockIq3S {
  uint16_t d;
  uint8_t entries_low[64];
  uint8_t entries_high[8];
  uint8_t signs[32];  // a set bit is a minus
  uint8_t scales[4];

  int scale(int j) const { return 1 + 2 * (scales[j / 2] >> 4 * (j % 2) & 15); }
  int entry(int quad) const {
    return entries_low[quad] | (entries_high[quad / 8] >> quad % 8 & 1) << 8;
  }
};

// `factor` is a power of two, so the product is exact unless it overflows.
uint16_t times(uint16_t bits, float factor) { return float_to_f16(f16_to_float(bits) * factor); }
bool is_finite(uint16_t bits) { return (bits & 0x7C00) != 0x7C00; }

bool widen(const BlockQ4_0& from, BlockQ4_1& to) {
  to.d = from.d;
  to.m = times(from.d, -8);
  std::memcpy(to.codes, from.codes, sizeof to.codes);
  return is_finite(to.m);
}

bool widen(const BlockQ5_0& from, BlockQ5_1& to) {
  to.d = from.d;
  to.m = times(from.d, -16);
  std::memcpy(to.high, from.high, sizeof to.high);
  std::memcpy(to.codes, from.codes, sizeof to.codes);
  return is_finite(to.m);
}

bool widen(const BlockQ3K& from, BlockQ6K& to) {
  to.d = from.d;
  for (int j = 0; j < 16; ++j) to.scales[j] = static_cast<int8_t>(from.scale(j));
  // In both types, a byte of a half's planes has bits of four values that lie 32 apart.
#pragma GCC unroll 2
  for (int half = 0; half < 2; ++half) {
    for (int i = 0; i < 32; ++i) {
      const auto code = [&](int k) -> uint8_t {
        const int low = from.codes[32 * half + i] >> 2 * k & 3;
        return (low | (from.high[i] >> (4 * half + k) & 1) << 2) - 4 + 32;
      };
      const uint8_t a = code(0), b = code(1), c = code(2), d = code(3);
      to.codes[64 * half + i] = (a & 15) | c << 4;
      to.codes[64 * half + 32 + i] = (b & 15) | d << 4;
      to.high[32 * half + i] = a >> 4 | b >> 4 << 2 | c >> 4 << 4 | d >> 4 << 6;
    }
  }
  return true;
}

// The code is the signed level plus 16, which a minimum of 16 d x scale takes off again.
bool widen(const BlockIq3S& from, BlockQ5K& to) {
  to.d = from.d;
  to.dmin = times(from.d, 16);
  for (int j = 0; j < 4; ++j) {
    const int later = from.scale(j + 4);
    to.groups.bytes[j] = to.groups.bytes[j + 4] = from.scale(j) | later >> 4 << 6;
    to.groups.bytes[j + 8] = (later & 15) * 0x11;
  }
  // A word is a quad of values, one in each byte.
  constexpr uint32_t kOnes = 0x01010101;
  uint32_t low[4][8] = {};
  uint32_t high[8] = {};
  for (int quad = 0; quad < 64; ++quad) {
    const uint32_t levels = kIq3Grid[from.entry(quad)];
    const uint32_t signs = from.signs[quad / 2] >> 4 * (quad % 2) & 15;
    const uint32_t negative = (signs * 0x00204081 & kOnes) * 0xFF;  // bit k fills byte k
    const uint32_t codes = 16 * kOnes + (levels & ~negative) - (levels & negative);
    const int group = quad / 8;
    low[group / 2][quad % 8] |= (codes & 15 * kOnes) << 4 * (group % 2);
    high[quad % 8] |= (codes >> 4 & kOnes) << group;
  }
  std::memcpy(to.codes, low, sizeof low);
  std::memcpy(to.high, high, sizeof high);
  return is_finite(to.dmin);
}

template <class From, class To>
bool convert(const std::byte* from, std::byte* to, int64_t blocks) {
  bool exact = true;
  for (int64_t i = 0; i < blocks; ++i) {
    To block;  // overlaps no source, so the loops that fill it may use vectors
    exact &= widen(reinterpret_cast<const From*>(from)[i], block);
    reinterpret_cast<To*>(to)[i] = block;
  }
  return exact;
}

template <class From, class To>
constexpr Widening make_widening(uint32_t id, std::string_view name, DType to) {
  return {{DType{id}, name, To::kValues, sizeof(From)}, to, convert<From, To>};
}

constexpr std::array kWidenings{
    make_widening<BlockQ4_0, BlockQ4_1>(2, "Q4_0", DType::kQ4_1),
    make_widening<BlockQ5_0, BlockQ5_1>(6, "Q5_0", DType::kQ5_1),
    make_widening<BlockQ3K, BlockQ6K>(11, "Q3_K", DType::kQ6_K),
    make_widening<BlockIq3S, BlockQ5K>(21, "IQ3_S", DType::kQ5_K),
};

Tensor read_widened(const Widening& widening, std::string_view name, const TensorInfo& info,
                    std::span<const std::byte> stored) {
  constexpr int64_t kBatchValues = 1 << 20;  // worth starting a thread for
  const int64_t batch = kBatchValues / widening.from.block_values;
  const int64_t blocks = std::ssize(stored) / widening.from.block_bytes;
  const int64_t batches = divide_up(blocks, batch);
  // Left unset, so that the threads share the page faults too.
  const std::shared_ptr<std::byte[]> bytes =
      std::make_unique_for_overwrite<std::byte[]>(info.size_bytes());
  std::atomic<bool> exact = true;
  ThreadPool pool(static_cast<int>(std::min<int64_t>(batches, ThreadPool::usable_cores())));
  pool.for_each(batches, [&](int64_t index, int /*thread*/) {
    const int64_t first = index * batch;
    if (!widening.convert(&stored[first * widening.from.block_bytes],
                          &bytes[first * traits(widening.to).block_bytes],
                          std::min(batch, blocks - first))) {
      exact = false;
    }
  });
  if (!exact) {
    fail("tensor {} has a block of {} whose scale is NaN or too large: the file is corrupt",
         quote(name), widening.from.name);
  }
  return {info, {bytes.get(), info.size_bytes()}, bytes};
}

}  // namespace

std::span<const Widening> widenings() { return kWidenings; }

const Widening* find_widening(DType from) {
  for (const Widening& widening : kWidenings) {
    if (widening.from.type == from) return &widening;
  }
  return nullptr;
}

LazyTensor widened(const Widening& widening, const std::string& name, TensorInfo info,
                   std::span<const std::byte> stored, const std::shared_ptr<const void>& owner) {
  info.widened_from = &widening.from;
  if (is_ngram_table(name)) return unchanged({info, stored, owner});
  return {info, [&widening, name, info, stored, owner] {
            return read_widened(widening, name, info, stored);
          }};
}

}  // namespace lockstep
