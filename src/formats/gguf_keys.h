// How a GGUF header stores its keys.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace lockstep {

inline constexpr uint32_t kGgufMagic = 0x46554747;  // "GGUF"

enum class GgufKind : uint32_t {
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kF32,
  kBool,
  kString,
  kList,
  kU64,
  kI64,
  kF64
};

// For each key, the bytes that follow its name: its kind, then its value.
using StoredKeys = std::map<std::string, std::string, std::less<>>;

}  // namespace lockstep
