#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

namespace lockstep {

// The element types that Lockstep computes with. The values are GGUF's type ids.
enum class DType : uint32_t {
  kF32 = 0,
  kF16 = 1,
  kQ8_0 = 8,
  kQ4_K = 12,
  kQ5_K = 13,
  kQ6_K = 14,
  kIQ4_NL = 20,
  kIQ4_XS = 23,
  kBF16 = 30,
};

struct TypeTraits {
  DType type;
  std::string_view name;
  int block_values;
  int block_bytes;
};

inline constexpr TypeTraits kTypes[] = {
    {DType::kF32, "F32", 1, 4},           {DType::kF16, "F16", 1, 2},
    {DType::kBF16, "BF16", 1, 2},         {DType::kQ8_0, "Q8_0", 32, 34},
    {DType::kQ4_K, "Q4_K", 256, 144},     {DType::kQ5_K, "Q5_K", 256, 176},
    {DType::kQ6_K, "Q6_K", 256, 210},     {DType::kIQ4_NL, "IQ4_NL", 32, 18},
    {DType::kIQ4_XS, "IQ4_XS", 256, 136},
};

constexpr const TypeTraits& traits(DType type) {
  const TypeTraits* found = kTypes;
  while (found->type != type) ++found;
  return *found;
}

// A row-major matrix [out, in]; a vector is one row. Blocks run along a row, and fill it.
struct TensorInfo {
  DType type = DType::kF32;
  int64_t rows = 0;
  int64_t columns = 0;

  constexpr size_t row_bytes() const {
    return columns / traits(type).block_values * traits(type).block_bytes;
  }
  constexpr size_t size_bytes() const { return rows * row_bytes(); }
};

// Values in the file's block layout, in host memory. `bytes` may have any alignment.
struct Tensor : TensorInfo {
  std::span<const std::byte> bytes;
  std::shared_ptr<const void> owner;  // keeps `bytes` alive

  std::span<const std::byte> row(int64_t index) const {
    return bytes.subspan(index * row_bytes(), row_bytes());
  }
};

}  // namespace lockstep
