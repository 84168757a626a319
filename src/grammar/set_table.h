#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <span>
#include <vector>

namespace lockstep::grammar {

// Numbers sets from zero up, in the order in which they are first seen. A T is a struct of ints.
template <class T>
class SetTable {
 public:
  // Sorts the members and drops those that repeat.
  int add(std::vector<T>& members) {
    if (!std::ranges::is_sorted(members)) std::ranges::sort(members);
    members.erase(std::unique(members.begin(), members.end()), members.end());
    if (2 * starts_.size() > slots_.size()) grow();
    int& slot = find(members);
    if (slot == kFree) {
      slot = size();
      members_.insert(members_.end(), members.begin(), members.end());
      starts_.push_back(members_.size());
    }
    return slot;
  }

  // It lasts until the next add().
  std::span<const T> operator[](int set) const {
    return std::span(members_).subspan(starts_[set], starts_[set + 1] - starts_[set]);
  }
  int size() const { return starts_.size() - 1; }
  size_t bytes() const {
    return members_.size() * sizeof(T) + starts_.size() * sizeof(size_t) +
           slots_.size() * sizeof(int);
  }

 private:
  static constexpr int kFree = -1;

  int& find(std::span<const T> members) {
    uint64_t hash = 1;
    for (const T& member : members) {
      for (const uint32_t word : std::bit_cast<std::array<uint32_t, sizeof(T) / 4>>(member)) {
        hash = (std::rotl(hash, 23) ^ word) * 0x9E3779B97F4A7C15;
      }
    }
    for (size_t at = hash >> 32;; ++at) {
      int& slot = slots_[at & (slots_.size() - 1)];
      if (slot == kFree || std::ranges::equal((*this)[slot], members)) return slot;
    }
  }

  void grow() {
    slots_.assign(std::max<size_t>(256, 2 * slots_.size()), kFree);
    for (int set = 0; set < size(); ++set) find((*this)[set]) = set;
  }

  std::vector<T> members_;
  std::vector<size_t> starts_{0};
  std::vector<int> slots_;
};

}  // namespace lockstep::grammar
