#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "base/worker.h"
#include "engine/pool.h"

namespace lockstep {

// The KV pages on the device. Sequences may share one, and the prefix cache may keep it too.
//
// available() counts as if nothing were shared or kept. That many can always be taken, since the
// cache gives up on demand what no sequence holds. It may then still be copying the page, so
// await_reader() comes before any write.
class PagePool {
 public:
  explicit PagePool(int count) : free_(count), pages_(count) {}

  int size() const { return free_.size(); }
  int lent() const { return holds_; }
  int available() const { return size() - holds_; }
  bool empty() const { return available() == 0; }

  // It must bring free() up to the count that it is given.
  void on_shortage(std::function<void(int)> reclaim) { reclaim_ = std::move(reclaim); }
  void await_reader(int32_t page) { settle(pages_[page].reader); }

  // For sequences. `wanted` counts this page and those that follow at once, so that the cache gives
  // them up together.
  int32_t take(int wanted = 1) {
    if (free_.empty()) reclaim_(wanted);
    const int32_t page = free_.take();
    pages_[page].holders = 1;
    ++holds_;
    return page;
  }
  void share(int32_t page) {
    if (pages_[page].holders++ == 0) --idle_;
    ++holds_;
  }
  void give_back(int32_t page) {
    --holds_;
    if (--pages_[page].holders > 0) return;
    if (pages_[page].kept) {
      ++idle_;
    } else {
      free_.give_back(page);
    }
  }

  // For the cache. An idle page is one that it alone has.
  int free() const { return free_.available(); }
  int idle() const { return idle_; }
  bool is_idle(int32_t page) const { return pages_[page].holders == 0; }
  // Of a page that a sequence holds.
  void keep(int32_t page) { pages_[page].kept = true; }
  int32_t take_to_keep() {
    const int32_t page = free_.take();
    pages_[page].kept = true;
    ++idle_;
    return page;
  }
  void forget(int32_t page, Pending reader) {
    pages_[page].reader = std::move(reader);
    pages_[page].kept = false;
    if (!is_idle(page)) return;
    --idle_;
    free_.give_back(page);
  }

 private:
  struct Page {
    int holders = 0;
    bool kept = false;
    Pending reader;
  };

  Pool free_;
  std::vector<Page> pages_;
  int holds_ = 0;
  int idle_ = 0;
  std::function<void(int)> reclaim_;
};

}  // namespace lockstep
