#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"
#include "formats/architectures.h"
#include "models/config.h"

namespace lockstep {

// Far above any real model's, and low enough that no product of sizes overflows.
inline constexpr int kMaxLayers = 1024;
inline constexpr int kMaxHeads = 1024;
inline constexpr int kMaxWidth = 1 << 18;
inline constexpr int kMaxContext = 1 << 24;  // positions are exact in FP32

// The keys of one architecture, each checked as it is read.
class Keys {
 public:
  Keys(const Metadata& metadata, std::string_view architecture)
      : metadata_(metadata), architecture_(architecture) {}

  const Metadata& metadata() const { return metadata_; }
  std::string name(std::string_view key) const { return fmt::format("{}.{}", architecture_, key); }

  int integer(std::string_view key, int least, int most, std::optional<int> fallback = {}) const {
    return static_cast<int>(within(key, metadata_.integer(name(key), fallback), least, most));
  }

  double number(std::string_view key, double least, double most,
                std::optional<double> fallback = {}) const {
    return within(key, metadata_.number(name(key), fallback), least, most);
  }

  // The key is absent, or has the only value that the ops implement.
  void require(std::string_view key, double supported) const {
    const double value = metadata_.number(name(key), supported);
    if (value != supported) {
      fail("the model's {} is {}, but Lockstep supports only {}", name(key), value, supported);
    }
  }

  void require_multiple(std::string_view key, int value, int divisor) const {
    if (value % divisor != 0) {
      fail("the model's {} is {}, but must be a multiple of {}", name(key), value, divisor);
    }
  }

 private:
  template <class Value, class Bound>
  Value within(std::string_view key, Value value, Bound least, Bound most) const {
    if (value >= least && value <= most) return value;
    fail("the model's {} is {}, but must be from {} to {}", name(key), value, least, most);
  }

  const Metadata& metadata_;
  std::string_view architecture_;
};

// What models and drafters have in common: the architecture, the widths, the epsilon, and the shape
// and rotation of attention.
ModelConfig read_layer_sizes(const Keys& keys, const Architecture& family);

}  // namespace lockstep
