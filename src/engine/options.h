#pragma once

#include <cstddef>

#include "ops/attention.h"

namespace lockstep {

struct EngineOptions {
  int lanes = 1;
  int context = 0;    // tokens in a sequence; zero is the model's own, or less if only that fits
  int step_rows = 0;  // a multiple of kPageTokens; zero is the device's choice
  size_t device_memory = 0;  // the most to use; zero is what is free
  KvFormat kv = KvFormat::kQ8;
  int tokens = 0;  // the tokenizer's size: later logits are padding. Zero is all of them
};

}  // namespace lockstep
