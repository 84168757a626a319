// The selector. One kernel finds the two largest logits of each tile. In the second, a block makes
// one level of one lane, and the lane's last block to finish walks.
#include "backends/cuda/handover.h"
#include "backends/cuda/ops.h"
#include "backends/cuda/overlap.cuh"
#include "backends/cuda/sampler/edges.cuh"

namespace lockstep::cuda {
namespace sampler {
namespace {

struct Selection : TiledRows {
  DeviceStep step;
  const Settings* settings;  // for each slot
  float scale, cap;
  CodebookViews books;
  RowsView hidden;
  bool single;              // a launch of choose_level()
  int first_level;          // of this launch
  int levels;               // of each lane, in this launch
  Leaders* leaders;         // [output][tile]
  int* likeliest;           // [output][p]: the likeliest candidate after each predecessor
  unsigned* arrivals;       // for each lane
  int* walked;              // for each lane, the candidate at which choose_level() left its walk
  Token* chosen;            // the handover's
  DraftLevel* host_levels;  // [lane][kMaxDrafts]
};

// One block for each tile (x) of each output (y).
__global__ void __launch_bounds__(kTileThreads) leaders_kernel(TiledRows rows, Leaders* leaders) {
  allow_next_kernel();
  await_previous_kernel();
  const Leaders found = TileShare(rows, rows.logits.row(blockIdx.y)).leaders();
  if (threadIdx.x == 0) leaders[blockIdx.y * rows.tile_count + blockIdx.x] = found;
}

__device__ Leaders leaders_of(const Selection& job, int output) {
  return threadIdx.x < job.tile_count ? job.leaders[output * job.tile_count + threadIdx.x]
                                      : Leaders{};
}

// Step 1. Gives each thread the key of the candidate threadIdx.x % kCandidates. In a vocabulary
// that is too small, the spare places hold token 0.
__device__ Key find_candidate(const Selection& job, int output, const Leaders& leaders, int count,
                              Workspace& space) {
  rank_largest({job, job.logits.row(output), {}, leaders}, count, space);
  const int c = threadIdx.x % kCandidates;
  return c < count ? space.ranked[c] : make_key(-kInfinity, 0);
}

// Step 2.
__device__ float soften(const Selection& job, float z) {
  const float scaled = job.scale * z;
  return job.cap == 0 || z == -kInfinity ? scaled : job.cap * tanhf(scaled / job.cap);
}

// The whole block calls it, once its own level's `likeliest` are written.
__device__ void walk(const Selection& job, int lane, int from, const Ends& ends) {
  __shared__ int likeliest[kMaxDrafts * kCandidates];
  if (!arrives_last(&job.arrivals[lane], job.levels)) return;
  if (const int size = job.levels * kCandidates; threadIdx.x < size) {
    const volatile int* stored = job.likeliest + lane * size;
    likeliest[threadIdx.x] = stored[threadIdx.x];
  }
  __syncthreads();
  if (threadIdx.x >= job.levels) return;
  for (int level = 0; level <= threadIdx.x; ++level) from = likeliest[level * kCandidates + from];
  job.host_levels[lane * kMaxDrafts + job.first_level + threadIdx.x].chosen = from;
  if (job.single) {
    job.walked[lane] = from;
    job.chosen[lane] = ends.after[from];
  }
}

// One block for each output. A block that needs the level before ranks that row too, and so waits
// for no other.
__global__ void __launch_bounds__(kDrawThreads, 1) level_kernel(Selection job) {
  __shared__ union {
    Workspace ranking;
    EdgeProducts products;
  } space;
  __shared__ EdgeChances chances;
  __shared__ Ends ends;
  __shared__ cub::Uninitialized<Settings> settings;
  allow_next_kernel();
  const int lane = blockIdx.x / job.levels, level = job.first_level + blockIdx.x % job.levels;
  const int p = threadIdx.x / kCandidates, c = threadIdx.x % kCandidates;
  const int count = min(kCandidates, job.shape.tokens);
  const Output output = job.step.outputs[blockIdx.x];
  if (threadIdx.x == 0) settings.Alias() = job.settings[output.slot];
  Token before = job.step.rows[job.step.lanes[lane].first_row].token;
  await_previous_kernel();

  const int from = job.first_level > 0 ? job.walked[lane] : 0;
  const Leaders leaders = leaders_of(job, blockIdx.x);
  if (job.books.rank > 0 && level > 0) {
    const int earlier = blockIdx.x - 1;
    before = token_of(find_candidate(job, earlier, leaders_of(job, earlier), count, space.ranking));
  }
  const Key candidate = find_candidate(job, blockIdx.x, leaders, count, space.ranking);
  const Token token = token_of(candidate);
  if (p == 0) {
    ends.before[c] = before;
    ends.after[c] = token;
  }
  __syncthreads();

  float score = soften(job, value_of(candidate));
  if (job.books.rank > 0) score += space.products.sum(job.books, ends, job.hidden.row(output.row));
  const auto [chance, likeliest] =
      chances.weigh(settings.Alias(), output.position, token, score, count);
  if (likeliest) job.likeliest[blockIdx.x * kCandidates + p] = c;
  walk(job, lane, from, ends);

  // These come last, so that no fence waits for the host's memory.
  DraftLevel& result = job.host_levels[lane * kMaxDrafts + level];
  const bool reached = job.single || level == 0 ? p == from : p < count;
  if (p == 0) result.tokens[c] = token;
  if (p < kCandidates) result.chances[p][c] = reached ? chance : 0;
}

class DeviceSelector final : public Selector {
 public:
  DeviceSelector(Context& context, const SlotSampler& sampler, const SelectorSpec& spec)
      : context_(context),
        sampler_(sampler),
        handover_(Handover::of(context)),
        tile_count_(count_tiles(sampler.shape())),
        scale_(spec.scale),
        cap_(spec.cap),
        leaders_(size_t(context.capacity().outputs) * tile_count_),
        likeliest_(size_t(context.capacity().outputs) * kCandidates),
        arrivals_(context.capacity().slots),
        walked_(context.capacity().slots),
        levels_(size_t(context.capacity().slots) * kMaxDrafts) {
    if (!spec.codebooks) return;
    const auto& [predecessors, successors] = *spec.codebooks;
    predecessors_ = DeviceArray<std::byte>(predecessors.bytes);
    successors_ = DeviceArray<std::byte>(successors.bytes);
    books_ = {{predecessors_.data(), predecessors.type},
              {successors_.data(), successors.type},
              static_cast<int>(predecessors.columns)};
  }

  std::string_view route() const override { return kPortableRoute; }

  void choose_block(const Step& /*step*/, const Rows& logits, const Rows* hidden) override {
    Selection job = selection(logits);
    job.levels = context_.bounds().lookahead;
    if (hidden != nullptr) {
      job.books = books_;
      job.hidden = view(*hidden);
    }
    launch(job);
  }

  void choose_level(const Step& /*step*/, int level, const Rows& logits) override {
    Selection job = selection(logits);
    job.single = true;
    job.first_level = level;
    job.levels = 1;
    launch(job);
  }

  std::span<const DraftLevel, kMaxDrafts> levels(int n) const override {
    return levels_.span().subspan(size_t(n) * kMaxDrafts).first<kMaxDrafts>();
  }

 private:
  Selection selection(const Rows& logits) const {
    Selection job{{sampler_.shape(), tile_count_, view(logits)}};
    job.step = context_.step();
    job.settings = sampler_.settings();
    job.scale = scale_;
    job.cap = cap_;
    job.leaders = leaders_.data();
    job.likeliest = likeliest_.data();
    job.arrivals = arrivals_.data();
    job.walked = walked_.data();
    job.chosen = handover_.chosen.data();
    job.host_levels = levels_.data();
    return job;
  }

  void launch(const Selection& job) {
    const int outputs = context_.bounds().lanes_ahead * job.levels;
    if (outputs == 0) return;
    context_.launch(leaders_kernel, {dim3(tile_count_, outputs), dim3(kTileThreads)}, job,
                    job.leaders);
    context_.launch(level_kernel, {dim3(outputs), dim3(kDrawThreads)}, job);
  }

  Context& context_;
  const SlotSampler& sampler_;
  Handover& handover_;
  int tile_count_;
  float scale_;
  float cap_;
  DeviceArray<std::byte> predecessors_;
  DeviceArray<std::byte> successors_;
  CodebookViews books_{};
  DeviceArray<Leaders> leaders_;
  DeviceArray<int> likeliest_;
  DeviceArray<unsigned> arrivals_;
  DeviceArray<int> walked_;
  PinnedArray<DraftLevel> levels_;
};

}  // namespace
}  // namespace sampler

std::unique_ptr<Selector> make_selector(Context& context, const Sampler& sampler,
                                        const SelectorSpec& spec) {
  return std::make_unique<sampler::DeviceSelector>(
      context, static_cast<const sampler::SlotSampler&>(sampler), spec);
}

}  // namespace lockstep::cuda
