#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "formats/checkpoint.h"
#include "ops/attention.h"

namespace lockstep {

inline constexpr int kMaxLanes = 256;

enum class DrafterKind {
  kOff,
  kLookup,  // text from the context alone
  kMtp,     // the target's own head
  kModel,   // DraftOptions::model
  kAuto,    // kMtp if the target has a head and memory allows, else kLookup
};

// None of these changes a token, except `forced`.
struct DraftOptions {
  DrafterKind kind = DrafterKind::kOff;
  const Checkpoint* model = nullptr;  // read while the engine is made
  // The rows of a chain, the anchor included, up to kMaxTreeRows. With zero the engine chooses each
  // lane's chain and branches, round by round.
  int width = 0;
  int branches = 0;    // with a width: further rows, for the likeliest branches
  bool lookup = true;  // text from the context may extend or stand beside another drafter's guess
  // For benchmarks on random weights: in each round the target's first so many draws are replaced
  // by the chain's drafts. The text is then not the model's.
  std::optional<int> forced;
};

// The prefix cache. None of these changes a token.
struct CacheOptions {
  bool on = false;
  // The most of the device for checkpoints, and for pages that no lane uses. Unset is a share of
  // the spare memory for checkpoints, and any page that is free.
  std::optional<size_t> device_bytes;
  size_t host_bytes = 0;
  std::string folder;  // of the disk tier; empty is none
  size_t disk_bytes = 0;
  // All that the bits on the disk depend on: model, build, device, drafter and numeric settings.
  std::string identity;
};

struct EngineOptions {
  int lanes = 1;
  int context = 0;  // tokens in a sequence; zero is the model's own, or what the KV pool holds
  // A multiple of kPageTokens; zero is the device's choice, as far as memory allows. It is raised
  // where a step could not hold a page of one prompt beside a token of every other lane.
  int step_rows = 0;
  // How long a step should take at most, while some lanes reply and others read. Zero is no limit.
  double pause_seconds = 0;
  size_t device_memory = 0;  // the most to use; zero is what is free
  size_t kv_memory = 0;      // the most for the KV pool, which the lanes share; zero is no cap
  size_t swap_memory = 0;    // the most host memory for pages that leave the pool; zero is none
  KvFormat kv = KvFormat::kQ8;
  int tokens = 0;  // the tokenizer's size: later logits are padding. Zero is all of them
  DraftOptions draft;
  CacheOptions cache;
};

}  // namespace lockstep
