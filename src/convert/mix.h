// Which type each tensor of a quantised file gets.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "formats/checkpoint.h"

namespace lockstep {

struct Mix {
  std::string_view name;
  DType type;                        // of most matrices
  std::optional<int64_t> file_type;  // GGUF's label; a mix without one goes into HFQM

  bool is_gguf() const { return file_type.has_value(); }
};

inline constexpr Mix kMixes[] = {{"q8_0", DType::kQ8_0, 7},
                                 {"iq4_xs", DType::kIQ4_XS, 30},
                                 {"q4_k_m", DType::kQ4_K, 15},
                                 {"q6_k", DType::kQ6_K, 18},
                                 {"mq4v2", DType::kMQ4V2, std::nullopt}};

struct MixedTypes {
  // Every tensor of the checkpoint, as it is to be stored.
  std::map<std::string, TensorInfo, std::less<>> tensors;
  // The matrices that have another type than the mix's, since its blocks do not fill their rows.
  int fallbacks = 0;
};

// The GGUF mixes choose as llama-quantize does, and MQ4V2 as hipfire's base product.
MixedTypes choose_types(const Checkpoint& checkpoint, const Mix& mix, bool calibrated);

}  // namespace lockstep
