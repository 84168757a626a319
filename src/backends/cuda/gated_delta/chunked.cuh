// The route "chunked-gdn": a step's prompts, a bounded number of chunks at a time.
#pragma once

#include <algorithm>

#include "backends/cuda/gated_delta/chunk.cuh"

namespace lockstep::cuda::gated_delta {

// All layers share one, for its scratch memory.
class ChunkedPrompts {
 public:
  void reserve(const GatedDeltaShape& shape, const Capacity& capacity) {
    const size_t chunks = std::min(Pass::kMostChunks, capacity.rows / kChunkRows + capacity.slots);
    grow(keys_, chunks * shape.key_heads);
    grow(values_, chunks * shape.value_heads);
  }

  // A lane's chunks count from its first row, so they lie on the grid if that does.
  void run(Context& context, const Layer& layer, RowsView in, const OperandView& out) const {
    Pass pass{.keys = keys_.data(), .values = values_.data()};
    const auto launch = [&] {
      launch_prepare(context, layer, pass, in);
      launch_scan(context, layer, pass);
      launch_finish(context, layer, pass, in, out);
      pass.chunk_count = pass.run_count = 0;
    };
    for (const Lane& lane : context.prompts().lanes) {
      const auto copies_after = [&](int rows) -> HeadMemory* {
        const auto due = std::ranges::find(lane.snapshots, rows, &Snapshot::rows);
        if (due == lane.snapshots.end()) return nullptr;
        return reinterpret_cast<HeadMemory*>(due->place_of(layer.region(lane.slot)).data());
      };
      for (int done = 0; done < lane.rows; done += kChunkRows) {
        if (done == 0 || pass.chunk_count == 0) ++pass.run_count;
        pass.chunks[pass.chunk_count++] = {
            .slot = lane.slot,
            .first_row = lane.first_row + done,
            .rows = static_cast<uint8_t>(std::min(kChunkRows, lane.rows - done)),
            .fresh = lane.position + done == 0,
            .opens = done == 0,
            .closes = done + kChunkRows >= lane.rows,
            .copies = copies_after(done + kChunkRows)};
        pass.run_bounds[pass.run_count] = pass.chunk_count;
        if (pass.chunk_count == Pass::kMostChunks) launch();
      }
    }
    if (pass.chunk_count > 0) launch();
  }

 private:
  template <class T>
  static void grow(DeviceArray<T>& array, size_t size) {
    if (array.size() < size) array = DeviceArray<T>(size);
  }

  DeviceArray<KeyChunk> keys_;
  DeviceArray<ValueChunk> values_;
};

}  // namespace lockstep::cuda::gated_delta
