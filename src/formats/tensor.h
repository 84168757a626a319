#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

namespace lockstep {

// The element types that Lockstep computes with. The values are GGUF's type ids, and 1000 more than
// HFQM's for the types that GGUF lacks.
enum class DType : uint32_t {
  kF32 = 0,
  kF16 = 1,
  kQ4_1 = 3,
  kQ5_1 = 7,
  kQ8_0 = 8,
  kQ2_K = 10,
  kQ4_K = 12,
  kQ5_K = 13,
  kQ6_K = 14,
  kIQ4_NL = 20,
  kIQ4_XS = 23,
  kBF16 = 30,
  kMQ4 = 1013,
  kMQ4V2 = 1044,
};

struct TypeTraits {
  DType type;
  std::string_view name;
  int block_values;
  int block_bytes;
  bool rotated = false;  // a block holds R w, where R is that of formats/hadamard.h
};

inline constexpr TypeTraits kTypes[] = {
    {DType::kF32, "F32", 1, 4},           {DType::kF16, "F16", 1, 2},
    {DType::kBF16, "BF16", 1, 2},         {DType::kQ8_0, "Q8_0", 32, 34},
    {DType::kQ4_K, "Q4_K", 256, 144},     {DType::kQ5_K, "Q5_K", 256, 176},
    {DType::kQ6_K, "Q6_K", 256, 210},     {DType::kIQ4_NL, "IQ4_NL", 32, 18},
    {DType::kIQ4_XS, "IQ4_XS", 256, 136}, {DType::kQ4_1, "Q4_1", 32, 20},
    {DType::kQ5_1, "Q5_1", 32, 24},       {DType::kQ2_K, "Q2_K", 256, 84},
    {DType::kMQ4, "MQ4", 256, 136, true}, {DType::kMQ4V2, "MQ4V2", 256, 136, true},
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
  const TypeTraits* widened_from = nullptr;  // the file's own type, where a reader changed it

  constexpr size_t row_bytes() const {
    return columns / traits(type).block_values * traits(type).block_bytes;
  }
  constexpr size_t size_bytes() const { return rows * row_bytes(); }
};

// Values in the file's block layout, in host memory. `bytes` may have any alignment.
struct Tensor : TensorInfo {
  std::span<const std::byte> bytes;
  std::shared_ptr<const void> owner;  // keeps `bytes` alive
  // AWQ's t, one for each column; only of a rotated type, and empty without. The blocks then hold
  // W diag(t), so a product divides its input by t and rotates it:  W x = blocks . R (x / t).
  std::vector<float> column_scales;

  std::span<const std::byte> row(int64_t index) const {
    return bytes.subspan(index * row_bytes(), row_bytes());
  }
};

}  // namespace lockstep
