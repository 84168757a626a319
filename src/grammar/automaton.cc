#include "grammar/automaton.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace lockstep::grammar {
namespace {

using Kind = Part::Kind;

// Both are beyond the grammar's own size, so only recursion and ambiguity can reach them.
constexpr size_t kSpareDepth = 4096;    // frames in a stack
constexpr size_t kSpareWork = 1 << 14;  // items and frames for one byte

constexpr size_t kMaxRows = 8192;
constexpr size_t kSpareBytes = 4 << 20;  // of states that are no longer needed

}  // namespace

Automaton::Automaton(const Grammar& grammar) : grammar_(grammar) { clear(); }

void Automaton::clear() {
  states_ = {};
  stacks_ = {};
  depths_.clear();
  popped_in_.clear();
  rows_.clear();
  row_count_ = 0;
  items_.clear();
  state_of(items_);
  frames_.assign(1, Frame{});
  stack_of(frames_);
}

int Automaton::start() {
  begin_state();
  schedule({grammar_.root, 0, kBottom});
  if (grammar_.parts[grammar_.root].nullable) ended_.push_back(kBottom);
  return end_state();
}

int Automaton::state_of(std::vector<Item>& items) {
  const int state = states_.add(items);
  rows_.resize(states_.size());
  return state;
}

int Automaton::resume(int stack) {
  begin_state();
  ended_.push_back(stack);
  return end_state();
}

int Automaton::step(int state, uint8_t byte) {
  Row* const row = rows_[state].get();
  if (row && (*row)[byte] != kUnknown) return (*row)[byte];
  begin_state();
  Alike alike;
  for (const Item& item : items(state)) {
    if (item.part != kEnd) advance(item, byte, alike);
  }
  const int next = items_.empty() && ended_.empty() ? kDead : end_state();
  if (row) std::fill(row->begin() + alike.first, row->begin() + alike.last + 1, next);
  return next;
}

const int* Automaton::row(int state) {
  static constexpr Row kUnknownRow = [] {
    Row row;
    row.fill(kUnknown);
    return row;
  }();
  if (!rows_[state]) {
    if (row_count_ == kMaxRows) return kUnknownRow.data();
    rows_[state] = std::make_unique<Row>(kUnknownRow);
    ++row_count_;
  }
  return rows_[state]->data();
}

// Returns whether the edge takes the byte.
bool Automaton::Alike::narrow(int byte, int edge_first, int edge_last) {
  if (byte < edge_first) {
    last = std::min(last, edge_first - 1);
    return false;
  }
  if (byte > edge_last) {
    first = std::max(first, edge_last + 1);
    return false;
  }
  first = std::max(first, edge_first);
  last = std::min(last, edge_last);
  return true;
}

void Automaton::begin_state() {
  items_.clear();
  ended_.clear();
  pending_.clear();
  ++turn_;
  work_ = 0;
}

void Automaton::advance(const Item& item, uint8_t byte, Alike& alike) {
  const Part& part = grammar_.parts[item.part];
  if (part.kind == Kind::kLiteral) {
    const uint8_t expected = grammar_.text[item.at.state];
    if (!alike.narrow(byte, expected, expected)) return;
    if (item.at.state + 1 == part.end) {
      ended_.push_back(item.stack);
    } else {
      items_.push_back({item.part, {item.at.state + 1}, item.stack});
    }
    return;
  }
  const CountedMachine& machine = grammar_.machine(part);
  for (const Machine::Edge& edge : machine.edges(item.at.state)) {
    if (!alike.narrow(byte, edge.first, edge.last)) continue;
    if (const auto next = machine.follow(item.at, edge)) {
      if (machine.accepts(*next)) ended_.push_back(item.stack);
      if (!machine.edges(next->state).empty()) items_.push_back({item.part, *next, item.stack});
    }
    return;
  }
}

int Automaton::end_state() {
  pop_ended();
  enter_pending();
  spend(items_.size());
  return state_of(items_);
}

// A frame that may be empty is passed over here, so nothing ends while parts are entered.
void Automaton::pop_ended() {
  while (!ended_.empty()) {
    const int stack = ended_.back();
    ended_.pop_back();
    if (std::exchange(popped_in_[stack], turn_) == turn_) continue;
    for (const Frame& frame : stacks_[stack]) {
      if (frame.part == kEnd) {
        items_.emplace_back();
        continue;
      }
      schedule(frame);
      const Part& part = grammar_.parts[frame.part];
      if (part.kind == Kind::kRepeat ? frame.count >= part.least : part.nullable) {
        ended_.push_back(frame.below);
      }
    }
  }
}

// In the grammar's order, all who begin a part have been entered before it is.
void Automaton::enter_pending() {
  const auto take = [&] {
    std::ranges::pop_heap(pending_, std::greater());
    const Frame frame = pending_.back();
    pending_.pop_back();
    return frame;
  };
  const auto gather = [&](int stack) {
    spend(stacks_[stack].size());
    frames_.insert(frames_.end(), stacks_[stack].begin(), stacks_[stack].end());
  };
  while (!pending_.empty()) {
    Frame frame = take();
    frames_.clear();
    for (int last = frame.below;
         !pending_.empty() && pending_[0].part == frame.part && pending_[0].count == frame.count;) {
      const int other = take().below;
      if (std::exchange(last, other) != other) gather(other);
    }
    if (!frames_.empty()) {
      gather(frame.below);
      frame.below = stack_of(frames_);
    }
    enter(frame);
  }
}

void Automaton::enter(const Frame& frame) {
  const Part& part = grammar_.parts[frame.part];
  const std::span<const int> children = grammar_.children(part);
  switch (part.kind) {
    case Kind::kLiteral:
      if (part.begin < part.end) items_.push_back({frame.part, {part.begin}, frame.below});
      break;
    case Kind::kMachine:
      items_.push_back({frame.part, {}, frame.below});
      break;
    case Kind::kPair:
      schedule({children[0], 0, push({children[1], 0, frame.below})});
      if (grammar_.parts[children[0]].nullable) schedule({children[1], 0, frame.below});
      break;
    case Kind::kChoice:
      for (const int option : children) schedule({option, 0, frame.below});
      break;
    case Kind::kRepeat:
      if (frame.count < part.most) {
        const bool counts = part.most != kUnbounded || frame.count < part.least;
        schedule({children[0], 0, push({frame.part, frame.count + counts, frame.below})});
      }
  }
}

// A part is let in only if its shallowest string fits, so the limit on depth makes no dead end.
void Automaton::schedule(const Frame& frame) {
  const size_t depth = depths_[frame.below] + grammar_.parts[frame.part].height;
  if (depth > grammar_.parts.size() + kSpareDepth) return;
  spend(1);
  pending_.push_back(frame);
  std::ranges::push_heap(pending_, std::greater());
}

int Automaton::push(const Frame& frame) {
  frames_.assign(1, frame);
  return stack_of(frames_);
}

int Automaton::stack_of(std::vector<Frame>& frames) {
  const int stack = stacks_.add(frames);
  if (stack == std::ssize(depths_)) {
    int depth = 0;
    for (const Frame& frame : frames) {
      if (frame.part != kEnd) depth = std::max(depth, depths_[frame.below] + 1);
    }
    depths_.push_back(depth);
    popped_in_.push_back(0);
  }
  return stack;
}

void Automaton::spend(size_t work) {
  work_ += work;
  if (work_ > 4 * (grammar_.parts.size() + grammar_.links.size()) + kSpareWork) {
    throw TooComplex("the text can be read in too many ways at once");
  }
}

int Automaton::keep_only(int state) {
  if (bytes_held() < 2 * bytes_kept_ + kSpareBytes) return state;
  std::vector<Item> kept(items(state).begin(), items(state).end());
  const SetTable<Frame> old = std::move(stacks_);
  clear();

  std::vector<bool> needed(old.size());
  for (const Item& item : kept) needed[item.stack] = true;
  for (int stack = old.size() - 1; stack > kBottom; --stack) {
    if (!needed[stack]) continue;
    for (const Frame& frame : old[stack]) needed[frame.below] = true;
  }
  std::vector<int> renamed(old.size(), kBottom);
  for (int stack = kBottom + 1; stack < old.size(); ++stack) {
    if (!needed[stack]) continue;
    frames_.assign(old[stack].begin(), old[stack].end());
    for (Frame& frame : frames_) frame.below = renamed[frame.below];
    renamed[stack] = stack_of(frames_);
  }
  for (Item& item : kept) item.stack = renamed[item.stack];
  state = state_of(kept);
  bytes_kept_ = bytes_held();
  return state;
}

size_t Automaton::bytes_held() const {
  return states_.bytes() + stacks_.bytes() + row_count_ * sizeof(Row) +
         rows_.size() * sizeof(rows_[0]) + depths_.size() * (sizeof(int) + sizeof(uint64_t));
}

}  // namespace lockstep::grammar
