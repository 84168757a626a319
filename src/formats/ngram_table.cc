#include "formats/ngram_table.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "base/error.h"
#include "base/numbers.h"
#include "formats/contents.h"
#include "formats/widening.h"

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

std::map<std::string, TensorInfo, std::less<>> with_whole_table(const Checkpoint& checkpoint) {
  auto tensors = checkpoint.tensors();
  for (const std::string& name : ngram_table_parts(checkpoint)) {
    const TensorInfo part = tensors.extract(name).mapped();
    TensorInfo& whole =
        tensors.emplace(kNgramTable, TensorInfo{part.type, 0, part.columns}).first->second;
    if (part.type != whole.type || part.columns != whole.columns) {
      fail("tensor {} differs in type or width from the table's first part", name);
    }
    whole.rows += part.rows;
  }
  return tensors;
}

void table_row(const Tensor& part, int64_t row, std::byte* blocks) {
  if (const TypeTraits* stored = part.widened_from) {
    const int64_t count = part.columns / stored->block_values;
    find_widening(stored->type)
        ->convert(&part.bytes[row * count * stored->block_bytes], blocks, count);
  } else {
    std::ranges::copy(part.row(row), blocks);
  }
}

void turn_off_read_ahead(const Tensor& part) { advise(part.bytes, MADV_RANDOM); }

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
