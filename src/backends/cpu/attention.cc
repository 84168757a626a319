#include <algorithm>

#include "backends/cpu/ops.h"
#include "ops/indexer.h"
#include "ops/kv_cache.h"

namespace lockstep::cpu {
namespace {

class HostAttention final : public HostOp<Attention>, public KvCache {
 public:
  HostAttention(Context& context, const AttentionSpec& spec)
      : HostOp(context),
        layer_{spec, map_zeros(context.capacity.pages * spec.shape.page_bytes()), nullptr} {
    check_attention(spec);
    const size_t log_bytes = spec.shape.log_bytes(context.capacity.drafts);
    if (log_bytes > 0) layer_.logs = map_zeros(context.capacity.slots * log_bytes);
  }

  void run(const Step& step, const Rows& in, Operand& out) override {
    cache_rows(step, in, &host(out));

    // Queries in one block share the reading of the cache, but every thread should have a block.
    const AttentionShape& shape = layer_.spec.shape;
    const int size = std::clamp(divide_up(step.rows() * shape.query_heads, pool().size()), 1,
                                QueryBlock::kMaxCount);
    int blocks = 0;
    for (const Lane& lane : step.lanes) blocks += divide_up(queries(lane), size);
    pool().for_each(blocks * shape.kv_heads, [&](int index, int) {
      const QueryBlock block = find_block(step, size, index / blocks, index % blocks);
      kernels().attend(layer_, block, host(in), host(out));
    });
  }

  void store(const Step& step, const Rows& in) override { cache_rows(step, in, nullptr); }

  void save_page(int32_t page, std::span<std::byte> to) const override {
    std::ranges::copy(bytes_of(page), to.begin());
  }
  void restore_page(int32_t page, std::span<const std::byte> from) override {
    std::ranges::copy(from, bytes_of(page).begin());
  }

 private:
  void cache_rows(const Step& step, const Rows& in, HostOperand* out) {
    for (const Lane& lane : step.lanes) {
      if (leaves_trunk(lane.accepted)) kernels().cache_accepted(layer_, lane);
    }
    pool().for_each(step.rows(), [&](int row, int) {
      const Lane& lane = lane_of(step, row);
      kernels().cache_row(layer_, lane, row, host(in), out);
    });
  }

  std::span<std::byte> bytes_of(int32_t page) const {
    const size_t size = layer_.spec.shape.page_bytes();
    return {layer_.pages.get() + page * size, size};
  }

  // Of one KV head.
  int queries(const Lane& lane) const {
    return lane.rows * (layer_.spec.shape.query_heads / layer_.spec.shape.kv_heads);
  }

  QueryBlock find_block(const Step& step, int size, int kv_head, int index) const {
    const Lane* lane = step.lanes.data();
    for (; index * size >= queries(*lane); ++lane) index -= divide_up(queries(*lane), size);
    return {lane, kv_head, index * size, std::min(size, queries(*lane) - index * size)};
  }

  AttentionLayer layer_;
};

}  // namespace

std::unique_ptr<Attention> make_attention(Context& context, const AttentionSpec& spec) {
  return std::make_unique<HostAttention>(context, spec);
}

}  // namespace lockstep::cpu
