#include "ops/ngram_gatherer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>

#include "formats/codec.h"
#include "formats/ngram_table.h"

namespace lockstep {
namespace {

// A few rows are not worth waking threads for, and these keep a disk's queue full.
constexpr int kTaskRows = 8;

// Starts reading the pages that are not in memory. Where that fails, touching them reads them.
void request(const Tensor& part, int64_t row) {
  static const uintptr_t page_size = sysconf(_SC_PAGESIZE);
  const size_t size = part.bytes.size() / part.rows;  // as it is stored, if the part is widened
  const std::byte* first = &part.bytes[row * size];
  const size_t before = reinterpret_cast<uintptr_t>(first) % page_size;
  madvise(const_cast<std::byte*>(first) - before, before + size, MADV_WILLNEED);
}

}  // namespace

NgramGatherer::NgramGatherer(const NgramLookupSpec& spec, const Capacity& capacity)
    : spec_(spec),
      windows_(std::make_unique<Window[]>(capacity.slots * kMaxTreeRows)),
      rows_(capacity.rows),
      blocks_(divide_up(capacity.rows, kTaskRows) * spec.shape.head_size) {
  int64_t rows = 0;
  for (const Tensor& part : spec.table) {
    first_rows_.push_back(rows);
    rows += part.rows;
  }
}

void NgramGatherer::gather(const Step& step, ThreadPool& pool, float* out, size_t pitch) {
  for (const Lane& lane : step.lanes) advance(lane, step.tokens);
  const size_t size = spec_.shape.head_size;
  pool.for_each(divide_up(step.rows(), kTaskRows), [&](int task, int) {
    const auto for_each_head = [&](const auto& visit) {
      for (int row = task * kTaskRows; row < std::min((task + 1) * kTaskRows, step.rows()); ++row) {
        for (int head = 0; head < spec_.shape.all_heads(); ++head) {
          visit(find(rows_[row], head), out + row * pitch + head * size);
        }
      }
    };
    for_each_head([](TableRow found, float*) { request(found.part, found.index); });
    const auto blocks = std::as_writable_bytes(std::span(blocks_).subspan(task * size, size));
    for_each_head([&](TableRow found, float* values) {
      table_row(found.part, found.index, blocks.data());
      decode(found.part.type, blocks, {values, size});
    });
  });
}

void NgramGatherer::advance(const Lane& lane, std::span<const Token> tokens) {
  Window* const after = windows(lane.slot);
  if (lane.position == 0) {
    after[0].fill(spec_.separator);
  } else {
    after[0] = after[std::bit_width(lane.accepted | 1) - 1];
  }
  for (int row = 0; row < lane.rows; ++row) {
    const bool draft = lane.replying && row > 0;
    const Window& before = after[draft ? lane.tree.parent(row) : 0];
    Window window{tokens[lane.first_row + row], before[0]};
    for (size_t i = 2; i < window.size(); ++i) {
      window[i] = window[i - 1] == spec_.separator ? spec_.separator : before[i - 1];
    }
    rows_[lane.first_row + row] = after[draft ? row : 0] = window;
  }
}

NgramGatherer::TableRow NgramGatherer::find(const Window& window, int head) const {
  uint64_t hash = 0;
  for (int i = 0; i < 2 + head / spec_.shape.heads; ++i) {
    hash ^= static_cast<uint64_t>(window[i]) * static_cast<uint64_t>(spec_.multipliers[i]);
  }
  const int64_t remainder = static_cast<int64_t>(hash) % spec_.sizes[head];
  const int64_t row = spec_.offsets[head] + remainder + (remainder < 0 ? spec_.sizes[head] : 0);
  const auto first = std::ranges::upper_bound(first_rows_, row) - 1;
  return {spec_.table[first - first_rows_.begin()], row - *first};
}

}  // namespace lockstep
