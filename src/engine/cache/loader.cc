#include "engine/cache/loader.h"

#include <algorithm>

namespace lockstep::cache {
namespace {

// What is copied to the device between two steps. The disk reads as much again meanwhile.
constexpr size_t kSliceBytes = size_t{128} << 20;
// Both lie outside every budget, so a slice is at most this share of the pool.
constexpr int kSliceShare = 8;

}  // namespace

Loader::Loader(Tiers& tiers, Archive* archive, int pool_pages)
    : tiers_(tiers),
      archive_(archive),
      slice_pages_(std::max<size_t>(
          std::min<size_t>(kSliceBytes / tiers.size_of(kPage), pool_pages / kSliceShare), 1)) {}

bool Loader::advance(std::span<Node* const> path, bool idle) {
  Node& target = *path.back();
  if (target.key != target_) start(target);
  return load_state(target, idle) && load_pages(path, idle);
}

void Loader::start(const Node& target) {
  target_ = target.key;
  slowest_ = CacheTier::kDevice;
  state_.reset();
  if (archive_ != nullptr) archive_->forget_requests();
}

bool Loader::load_state(Node& node, bool idle) {
  if (node.state().host) slowest_ = std::max(slowest_, CacheTier::kHost);
  if (node.state().in_memory() || state_) return true;
  slowest_ = CacheTier::kDisk;
  if (archive_->arrived({&node, kState}, idle)) state_ = archive_->take({&node, kState});
  return state_ != nullptr;
}

bool Loader::load_pages(std::span<Node* const> path, bool idle) {
  std::vector<Node*> missing;
  std::ranges::copy_if(path, std::back_inserter(missing),
                       [](Node* node) { return !node->page().on_device(); });
  const auto slice = std::span(missing).first(std::min(slice_pages_, missing.size()));
  for (Node* node : std::span(missing).first(std::min(2 * slice_pages_, missing.size()))) {
    if (!node->page().host) archive_->request({node, kPage});
  }
  std::vector<Bytes> contents;
  for (Node* node : slice) {
    Bytes read;
    if (!node->page().host) {
      if (!archive_->arrived({node, kPage}, idle)) break;
      read = archive_->take({node, kPage});
      if (!read) {
        // These are about to be read as a prompt, so they need not be found out one by one.
        for (Node* later : std::ranges::subrange(std::ranges::find(missing, node), missing.end())) {
          archive_->erase({later, kPage});
        }
        archive_->forget_requests();
        return false;
      }
    }
    slowest_ = std::max(slowest_, read ? CacheTier::kDisk : CacheTier::kHost);
    contents.push_back(std::move(read));
  }
  tiers_.promote(slice.first(contents.size()), contents, *path.back());
  return contents.size() == missing.size();
}

CacheTier Loader::restore(Node& node, int slot) {
  tiers_.restore(node, slot, state_.get());
  state_.reset();
  target_ = {};
  return slowest_;
}

}  // namespace lockstep::cache
