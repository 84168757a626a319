#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

namespace lockstep {

// Lends out the numbers below a count: KV pages, or slots. The last one back is the first one out,
// so memory that has never been needed stays untouched.
class Pool {
 public:
  explicit Pool(int count) : count_(count), free_(count) {
    std::iota(free_.rbegin(), free_.rend(), 0);
  }

  int size() const { return count_; }
  int available() const { return static_cast<int>(free_.size()); }
  int lent() const { return size() - available(); }
  bool empty() const { return free_.empty(); }

  // The pool must not be empty.
  int32_t take() {
    const int32_t number = free_.back();
    free_.pop_back();
    return number;
  }

  void give_back(int32_t number) { free_.push_back(number); }

 private:
  int count_;
  std::vector<int32_t> free_;
};

}  // namespace lockstep
