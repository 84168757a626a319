// A grammar as a deterministic automaton over bytes, whose states are made as they are reached.
//
// A state is a set of items: places in literals and machines, each with the stack of what follows.
// A stack is a set of frames, each with a stack below it. A part that several readings of the text
// begin at one byte is entered once, on the union of their stacks, so readings do not multiply with
// depth. Equal sets have one number: what a call does never depends on what was made before.
#pragma once

#include <compare>
#include <span>
#include <vector>

#include "grammar/parts.h"
#include "grammar/set_table.h"

namespace lockstep::grammar {

class Automaton {
 public:
  static constexpr int kDead = 0;    // the state without items
  static constexpr int kBottom = 0;  // the stack on which the text may end
  static constexpr int kEnd = -1;    // as a part: the end of the text
  static constexpr int kUnknown = -1;

  struct Item {
    int part = kEnd;
    CountedMachine::Position at;  // in a literal, `state` is an offset in the grammar's text
    int stack = kBottom;

    auto operator<=>(const Item&) const = default;
  };

  explicit Automaton(const Grammar& grammar);

  int start();
  int state_of(std::vector<Item>& items);
  // Where the text is once an item on this stack has ended.
  int resume(int stack);
  int step(int state, uint8_t byte);
  // For a state that takes many steps: the result of each byte, or kUnknown until step() has found
  // it. Once too many rows are kept, the others stay unknown.
  const int* row(int state);

  // It lasts until the next state is made.
  std::span<const Item> items(int state) const { return states_[state]; }
  bool accepts(int state) const { return state != kDead && items(state)[0].part == kEnd; }

  // May forget all other states. Returns this one's new number.
  int keep_only(int state);
  size_t bytes_held() const;

 private:
  using Row = std::array<int, 256>;

  // A part that is to come, of which `count` repeats are done.
  struct Frame {
    int part = kEnd;
    int count = 0;
    int below = kBottom;

    auto operator<=>(const Frame&) const = default;
  };

  // The bytes that every item takes as it does the one in hand.
  struct Alike {
    int first = 0;
    int last = 255;

    bool narrow(int byte, int edge_first, int edge_last);
  };

  void clear();
  void begin_state();
  void advance(const Item& item, uint8_t byte, Alike& alike);
  int end_state();
  void pop_ended();
  void enter_pending();
  void enter(const Frame& frame);
  void schedule(const Frame& frame);
  int push(const Frame& frame);
  int stack_of(std::vector<Frame>& frames);
  void spend(size_t work);

  const Grammar& grammar_;
  SetTable<Item> states_;
  SetTable<Frame> stacks_;                  // each has a higher number than those below it
  std::vector<int> depths_;                 // by stack
  std::vector<std::unique_ptr<Row>> rows_;  // by state
  size_t row_count_ = 0;
  size_t bytes_kept_ = 0;  // by the last keep_only() that forgot

  // The state being made.
  std::vector<Item> items_;
  std::vector<int> ended_;      // stacks
  std::vector<Frame> pending_;  // a heap, the first part on top
  std::vector<Frame> frames_;
  std::vector<uint64_t> popped_in_;  // by stack: the last turn in which it was popped
  uint64_t turn_ = 0;
  size_t work_ = 0;
};

}  // namespace lockstep::grammar
