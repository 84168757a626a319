#include "sidecar/session.h"

#include <algorithm>
#include <array>
#include <string>

#include "base/error.h"

namespace lockstep::sidecar {
namespace {

constexpr size_t kAlignment = 256;

// The last slab starts at a page, so it must have room for a page beside the rows.
LockstepSidecarLimits limits_for(const Capacity& capacity) {
  const int rows = round_up(capacity.rows, LOCKSTEP_SIDECAR_TILE);
  const int keys = round_up(std::min(capacity.context, kSlabKeys), LOCKSTEP_SIDECAR_TILE);
  return {rows, std::max(keys, rows + LOCKSTEP_SIDECAR_TILE)};
}

// The buffers in one block. Without a block it only counts.
class Layout {
 public:
  Layout(const LockstepSidecar& library, const Shape& shape, const Capacity& capacity,
         std::byte* block)
      : block_(block) {
    const LockstepSidecarLimits limits = limits_for(capacity);
    const size_t heads = static_cast<size_t>(limits.rows) * shape.query_heads;
    const size_t key_heads = static_cast<size_t>(limits.keys) * shape.kv_heads;
    place(buffers.row_count, 1);
    place(buffers.key_count, 1);
    // A call's queries may start at any row, and `out` then serves as the rest of their array.
    place(buffers.queries, heads * shape.head_size);
    place(buffers.out, heads * shape.head_size);
    place(buffers.keys, key_heads * shape.head_size);
    place(buffers.values, key_heads * shape.head_size);
    place(buffers.log_sums, heads);
    place(buffers.workspace, library.workspace_bytes);
    if (capacity.context <= limits.keys) return;
    place(buffers.merged_out, heads * shape.head_size);
    place(buffers.merged_log_sums, heads);
  }

  Buffers buffers{};
  size_t bytes = 0;

 private:
  template <class T>
  void place(T*& array, size_t count) {
    if (block_ != nullptr) array = reinterpret_cast<T*>(block_ + bytes);
    bytes += round_up(count * sizeof(T), kAlignment);
  }

  std::byte* block_;
};

// What a library says of its failure.
class Complaint {
 public:
  char* room() { return text_.data(); }

  std::string line() const {
    std::string line(text_.begin(), std::ranges::find(text_, '\0'));
    std::ranges::replace(line, '\n', ' ');
    line.erase(line.find_last_not_of(' ') + 1);
    return line.empty() ? "it gave no reason" : line;
  }

 private:
  std::array<char, LOCKSTEP_SIDECAR_ERROR_BYTES> text_{};
};

}  // namespace

Session::Session(const LockstepSidecar& library, const Shape& shape, const Capacity& capacity,
                 Memory& memory)
    : library_(library),
      shape_(shape),
      limits_(limits_for(capacity)),
      memory_(memory),
      block_(memory.allocate(bytes(library, shape, capacity))),
      buffers_(Layout(library, shape, capacity, block_.get()).buffers),
      handle_(nullptr, library.close) {
  Complaint complaint;
  handle_.reset(library.open(&shape_, &limits_, complaint.room()));
  if (!handle_) fail("it failed to start: {}", complaint.line());
}

size_t Session::bytes(const LockstepSidecar& library, const Shape& shape,
                      const Capacity& capacity) {
  return Layout(library, shape, capacity, nullptr).bytes;
}

Slab Session::slab_at(const Lane& lane, int first) const {
  const int left = lane.position + lane.rows - first;
  if (left <= limits_.keys) return {first, left, true};
  return {first, std::min(limits_.keys, lane.position / kPageTokens * kPageTokens - first), false};
}

void Session::attend(int first_row, int rows, int keys, bool causal, float scale) {
  const size_t width = static_cast<size_t>(shape_.query_heads) * shape_.head_size;
  const LockstepSidecarCall call{.row_count = rows,
                                 .key_count = keys,
                                 .causal = causal,
                                 .scale = scale,
                                 .device_row_count = buffers_.row_count,
                                 .device_key_count = buffers_.key_count,
                                 .queries = buffers_.queries + first_row * width,
                                 .keys = buffers_.keys,
                                 .values = buffers_.values,
                                 .out = buffers_.out,
                                 .log_sums = buffers_.log_sums,
                                 .workspace = buffers_.workspace,
                                 .stream = memory_.stream()};
  Complaint complaint;
  if (library_.attend(handle_.get(), &call, complaint.room()) != 0) {
    fail("a call of the attention sidecar failed: {}", complaint.line());
  }
}

}  // namespace lockstep::sidecar
