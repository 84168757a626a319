// The n-gram embedding's table, which may be larger than memory. A Checkpoint gives it as a view of
// its files: never copied, widened or quantised, and with no page read that is not touched.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/checkpoint.h"
#include "formats/contents.h"

namespace lockstep {

inline constexpr std::string_view kNgramTable = "per_layer_token_embd.weight";

// A folder may hold the table in parts, which are per_layer_token_embd.N.weight from N = 0.
std::string ngram_part_name(size_t part);

// The whole table, or a part of it.
inline bool is_ngram_table(std::string_view name) {
  return name.starts_with("per_layer_token_embd.");
}

// The tensors whose rows, one after another, are the table. Empty for a model without one.
std::vector<std::string> ngram_table_parts(const Checkpoint& checkpoint);

// Turns off the system's read-ahead for the table. Fails if reading would have to widen it.
void keep_table_mapped(LazyTensors& tensors);

// Goes through a part that Checkpoint::open() gave, and lets each slice's pages go after its visit.
void for_each_table_slice(const Tensor& part, const std::function<void(const Tensor&)>& visit);

}  // namespace lockstep
