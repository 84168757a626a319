// A slot's state, as bytes that can be put aside and come back to any slot.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace lockstep {

// Bytes on the device. Outside a back end, only Store::copy() may touch them.
using Region = std::span<std::byte>;

// What carries a sequence from one step to the next, apart from its KV pages.
class SlotState {
 public:
  // Appends the slot's regions, whose sizes are the same for every slot. After a step that read a
  // chunk of a prompt, they are all that a lane needs to go on from there.
  virtual void list_regions(int slot, std::vector<Region>& regions) const = 0;

 protected:
  ~SlotState() = default;
};

// Asks a step for a copy of a slot's state as it passes a row of a prompt, so that the prompt need
// not be cut there. Each op writes its own regions. A slot that is later given the copy goes on as
// if its last chunk had ended at that row.
struct Snapshot {
  int rows = 0;                     // of the lane: a positive multiple of kPageTokens
  std::span<const Region> regions;  // all of the slot's
  std::byte* to = nullptr;          // in a Store, for one region after another

  // Where the copy of a region, or of a part of one, belongs.
  Region place_of(std::span<const std::byte> own) const {
    std::byte* place = to;
    for (const Region region : regions) {
      const auto offset =
          std::bit_cast<uintptr_t>(own.data()) - std::bit_cast<uintptr_t>(region.data());
      if (offset < region.size()) return {place + offset, own.size()};
      place += region.size();
    }
    return {};
  }
};

// Spare memory on the device.
class Store {
 public:
  virtual ~Store() = default;

  virtual Region region() const = 0;
  // Each side is in host memory or in any region of the device. It is done when it returns.
  // Any thread may call it, and during a step too, for bytes that the step does not touch.
  virtual void copy(std::span<std::byte> to, std::span<const std::byte> from) = 0;
};

}  // namespace lockstep
