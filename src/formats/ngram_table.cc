#include "formats/ngram_table.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "base/numbers.h"
#include "formats/model_file.h"

namespace lockstep {
namespace {

// For the pages that the bytes touch. It is only advice, so a failure changes nothing.
void advise(std::span<const std::byte> mapped, int advice) {
  const size_t before = reinterpret_cast<uintptr_t>(mapped.data()) % getpagesize();
  madvise(const_cast<std::byte*>(mapped.data()) - before, before + mapped.size(), advice);
}

}  // namespace

std::string ngram_part_name(size_t part) {
  return fmt::format("per_layer_token_embd.{}.weight", part);
}

std::vector<std::string> ngram_table_parts(const Checkpoint& checkpoint) {
  if (checkpoint.tensors().contains(kNgramTable)) return {std::string(kNgramTable)};
  std::vector<std::string> parts;
  while (checkpoint.tensors().contains(ngram_part_name(parts.size()))) {
    parts.push_back(ngram_part_name(parts.size()));
  }
  return parts;
}

void keep_table_mapped(LazyTensors& tensors) {
  for (const auto& [name, tensor] : tensors) {
    if (!is_ngram_table(name)) continue;
    if (const TypeTraits* stored = tensor.info.widened_from) {
      fail("the n-gram table {} has type {}, which cannot be read in place (IQ4_NL, Q4_1, Q5_1, "
           "Q8_0 and the 16- and 32-bit types can)",
           quote(name), stored->name);
    }
    advise(tensor.read().bytes, MADV_RANDOM);
  }
}

void for_each_table_slice(const Tensor& part, const std::function<void(const Tensor&)>& visit) {
  constexpr size_t kSliceBytes = 16 << 20;
  const auto rows = static_cast<int64_t>(divide_up(kSliceBytes, part.row_bytes()));
  advise(part.bytes, MADV_SEQUENTIAL);
  for (int64_t first = 0; first < part.rows; first += rows) {
    const Tensor slice = rows_of(part, first, std::min(rows, part.rows - first));
    visit(slice);
    advise(slice.bytes, MADV_DONTNEED);
  }
}

}  // namespace lockstep
