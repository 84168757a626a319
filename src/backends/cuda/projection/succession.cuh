// Tells a launch of the GEMM which weights the next one will read. Steps repeat their order, so
// each launch names itself to the one before it, for the step to come.
#pragma once

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "backends/cuda/projection/gemm_arguments.cuh"

namespace lockstep::cuda {

// One for each matrix.
class Succession {
 public:
  Succession(Context& context, const PackedView& weights) : Succession(context, runs_of(weights)) {}

  // For a launch whose blocks fetch their first `skipped` bytes unasked. What it returns is used
  // up, so that a graph holds only what its own step has named.
  Upcoming note_launch(int skipped) const {
    const Follower next = std::exchange(*follower_, {});
    const auto before = last_.follower.lock();
    if (before && last_.step == context_.steps() && skipped < mean_run_bytes_) {
      *before = {follower_, {runs_.data(), static_cast<int>(runs_.size()) - 1, skipped, kBytes}};
    }
    last_ = {context_.steps(), follower_};
    return next.owner.expired() ? Upcoming{} : next.upcoming;
  }

 private:
  // Two microseconds of an H100's memory. More gains nothing.
  static constexpr int kBytes = 48 << 10;

  struct Follower {
    std::weak_ptr<const void> owner;  // lasts as long as the weights
    Upcoming upcoming{};
  };

  struct LastLaunch {
    uint64_t step = 0;
    std::weak_ptr<Follower> follower;
  };

  Succession(Context& context, const std::vector<const char*>& runs)
      : context_(context),
        last_(context.shared<LastLaunch>()),
        runs_(runs),
        mean_run_bytes_((runs.back() - runs.front()) / (std::ssize(runs) - 1)) {}

  static std::vector<const char*> runs_of(const PackedView& weights) {
    std::vector<const char*> runs;
    const Segment* segment = weights.segments;
    for (const int cut : std::span(weights.cuts, weights.blocks + 1)) {
      while (cut > segment->end_tile * weights.tile_units) ++segment;
      const size_t units = cut - segment->first_tile * weights.tile_units;
      runs.push_back(segment->data + units * segment->unit_bytes());
    }
    return runs;
  }

  Context& context_;
  LastLaunch& last_;
  DeviceArray<const char*> runs_;
  ptrdiff_t mean_run_bytes_;
  std::shared_ptr<Follower> follower_ = std::make_shared<Follower>();
};

}  // namespace lockstep::cuda
