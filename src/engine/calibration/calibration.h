// Runs a text through a model to learn what each weight matrix is given. docs/quantize.md has the
// method.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "formats/checkpoint.h"
#include "formats/statistics.h"
#include "ops/backend.h"

namespace lockstep {

inline constexpr int kMinCalibrationTokens = 64;
inline constexpr int kDefaultCalibrationTokens = 16384;
inline constexpr int kMaxCalibrationTokens = 262144;

struct CalibrationOptions {
  // The text is cut into windows of this many tokens, each read from an empty state. The last may
  // be shorter. All are, if `max_tokens` or the model's context is less.
  int window = 512;
  // Of a longer text, only as many evenly spaced windows as fit in this are read.
  int max_tokens = kDefaultCalibrationTokens;
  std::optional<Token> leading;  // takes the place of each window's first token
  // Called on the caller's thread as the work goes on. It may throw, to stop the work.
  std::function<void(int64_t done, int64_t total)> progress;
};

// Reads headers only. Fails, with the reason, unless the model can be calibrated.
void check_calibration(const Checkpoint& model);

// For every weight matrix of a model and of its MTP head, with the columns in the checkpoint's
// order. The embedding table has an entry only if it is also the head. The device holds one layer
// at a time, and the host 4 bytes for each token and unit of the model's width.
InputStatistics calibrate(const Checkpoint& model, std::span<const Token> tokens, Device& device,
                          const CalibrationOptions& options = {});

}  // namespace lockstep
