#pragma once

#include <cstddef>

#include "ops/attention.h"

namespace lockstep {

inline constexpr int kMaxLanes = 256;

struct EngineOptions {
  int lanes = 1;
  int context = 0;  // tokens in a sequence; zero is the model's own, or what the KV pool holds
  // A multiple of kPageTokens; zero is the device's choice. It is raised where a step could not
  // hold a page of one prompt beside a token of every other lane.
  int step_rows = 0;
  size_t device_memory = 0;  // the most to use; zero is what is free
  size_t kv_memory = 0;      // the most for the KV pool, which the lanes share; zero is no cap
  size_t swap_memory = 0;    // the most host memory for pages that leave the pool; zero is none
  KvFormat kv = KvFormat::kQ8;
  int tokens = 0;  // the tokenizer's size: later logits are padding. Zero is all of them
};

}  // namespace lockstep
