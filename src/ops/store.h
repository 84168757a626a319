// A slot's state, as bytes that can be put aside and come back to any slot.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace lockstep {

// Bytes on the device. Only Store::copy() may touch them.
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
