#pragma once

#include "formats/contents.h"
#include "formats/ngram_table.h"

namespace lockstep {

// Any tensor in the blocks of its listed type: the n-gram table is gathered as look-ups read it.
inline Tensor read_plain(const Checkpoint& checkpoint, std::string_view name) {
  Tensor tensor = checkpoint.read(name);
  if (!is_ngram_table(name)) return tensor;
  std::vector<std::byte> bytes(tensor.size_bytes());
  for (int64_t i = 0; i < tensor.rows; ++i) table_row(tensor, i, &bytes[i * tensor.row_bytes()]);
  return make_tensor(tensor, std::move(bytes));
}

}  // namespace lockstep
