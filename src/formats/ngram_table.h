// The n-gram embedding's table, which may be larger than memory. A Checkpoint gives it as a view of
// its files: never copied, widened or quantised, and with no page read that is not touched. So
// where a part has `widened_from`, its bytes are still the file's, and only table_row() reads them.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/checkpoint.h"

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

// The checkpoint's tensors, with the table's parts listed as one.
std::map<std::string, TensorInfo, std::less<>> with_whole_table(const Checkpoint& checkpoint);

// Copies a row, in blocks of part.type, to the part.row_bytes() bytes at `blocks`.
void table_row(const Tensor& part, int64_t row, std::byte* blocks);

// Of a part that is mapped from a file. A look-up then reads one page, and not those around it.
void turn_off_read_ahead(const Tensor& part);

// Goes through such a part, if it is not widened, and lets each slice's pages go after its visit.
void for_each_table_slice(const Tensor& part, const std::function<void(const Tensor&)>& visit);

}  // namespace lockstep
