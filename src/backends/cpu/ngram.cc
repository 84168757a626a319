#include <algorithm>
#include <cmath>

#include "backends/cpu/ops.h"
#include "ops/ngram_gatherer.h"
#include "ops/ngram_history.h"

namespace lockstep::cpu {
namespace {

class HostNgramLookup final : public HostOp<NgramLookup> {
 public:
  HostNgramLookup(Context& context, const NgramLookupSpec& spec)
      : HostOp(context), gatherer_(spec, context.capacity) {}

  void run(const Step& step, Operand& out) override {
    HostOperand& x = host(out);
    gatherer_.gather(step, pool(), x.floats().row(0), x.floats().pitch());
    pool().for_each(step.rows(), [&](int row, int) { kernels().quantize(x, row, 0, x.groups()); });
    for (const Lane& lane : step.lanes) {
      for (const Snapshot& snapshot : lane.snapshots) {
        std::ranges::copy(gatherer_.region_after(lane.first_row + snapshot.rows - 1),
                          snapshot.place_of(gatherer_.region(lane.slot)).begin());
      }
    }
  }

  void list_regions(int slot, std::vector<Region>& regions) const override {
    regions.push_back(gatherer_.region(slot));
  }

 private:
  NgramGatherer gatherer_;
};

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// A task is one stream of one row. U_s and Z_s are multiples of v and of gain x v, so a row leaves
// two numbers for each stream, and later rows of the step make its Z again from those.
class HostNgramInjection final : public HostOp<NgramInjection> {
 public:
  HostNgramInjection(Context& context, const NgramInjectionSpec& spec)
      : HostOp(context),
        spec_(spec),
        history_(spec.shape, spec.streams, context.capacity.drafts),
        memory_(context.arena.allocate<float>(history_.size(context.capacity.slots))),
        factors_(context.capacity.rows) {
    history_.place_at(memory_.get());
  }

  void run(const Step& step, const Rows& in, Rows& streams) override {
    const int count = spec_.streams.count;
    const auto for_each_task = [&](void (Task::*stage)() const) {
      pool().for_each(step.rows() * count, [&](int index, int) {
        const int row = index / count;
        const Task task{*this, lane_of(step, row), row, index % count, host(in), host(streams)};
        (task.*stage)();
      });
    };
    for_each_task(&Task::measure);
    for_each_task(&Task::add);
    for (const Lane& lane : step.lanes) {
      for (const Snapshot& snapshot : lane.snapshots) {
        Lane cut = lane;
        cut.rows = snapshot.rows;
        pool().for_each(cut.rows * count, [&](int index, int) {
          Task{*this, cut, cut.first_row + index / count, index % count, host(in), host(streams)}
              .store();
        });
        keep_copy(snapshot, history_.region(lane.slot));
      }
    }
    for_each_task(&Task::store);
  }

  void list_regions(int slot, std::vector<Region>& regions) const override {
    regions.push_back(history_.region(slot));
  }

 private:
  struct Factors {
    float u, z;
  };

  struct Task {
    HostNgramInjection& op;
    const Lane& lane;
    int row, stream;
    const HostRows& in;
    HostRows& streams;
    const NgramInjectionSpec& spec = op.spec_;
    int width = spec.streams.width;
    int first = stream * width;

    void measure() const {
      if (row == lane.first_row) op.history_.commit(lane, first, first + width, 1);
      float product = 0;
      float keys = 0;
      float queries = 0;
      float values = 0;
      for (int c = first; c < first + width; ++c) {
        const float key = in.row(row)[c];
        const float query = streams.row(row)[c];
        product += key * spec.key_norm.gain[c] * query * spec.query_norm.gain[c];
        keys += key * key;
        queries += query * query;
        values += value(row, c) * value(row, c);
      }
      const float d = product / root(keys, spec.key_norm) / root(queries, spec.query_norm) /
                      std::sqrt(static_cast<float>(width));
      const float size = d == 0 ? 0 : std::sqrt(std::max(std::abs(d), 1e-6F));
      const float u = sigmoid(std::copysign(size, d));
      op.factors_[row][stream] = {u, u / root(u * u * values, spec.conv_norm)};
    }

    void add() const {
      constexpr int kTaps = NgramShape::kConvTaps;
      int sources[kTaps];
      for (int tap = 0; tap < kTaps; ++tap) {
        sources[tap] = NgramHistory::row_before(lane, row - lane.first_row,
                                                (kTaps - 1 - tap) * spec.shape.length);
      }
      for (int c = first; c < first + width; ++c) {
        float sum = 0;
        for (int tap = 0; tap < kTaps; ++tap)
          sum += spec.conv[c * kTaps + tap] * z(sources[tap], c);
        streams.row(row)[c] += op.factors_[row][stream].u * value(row, c) + sum * sigmoid(sum);
      }
    }

    void store() const {
      float* to = op.history_.place_of(lane, row - lane.first_row);
      for (int c = first; to != nullptr && c < first + width; ++c)
        to[c] = z(row - lane.first_row, c);
    }

    float root(float squares, const Norm& norm) const {
      return std::sqrt(squares / width + norm.epsilon);
    }
    float value(int of_row, int c) const {
      return in.row(of_row)[spec.streams.values() + c - first];
    }
    // Of a row as NgramHistory::row_before() gives it.
    float z(int source, int c) const {
      if (lane.position + source < 0) return 0;
      if (source < 0) return op.history_.kept(lane.slot, lane.position + source)[c];
      const int of_row = lane.first_row + source;
      return op.factors_[of_row][stream].z * value(of_row, c) * spec.conv_norm.gain[c];
    }
  };

  NgramInjectionSpec spec_;
  NgramHistory history_;
  std::shared_ptr<float[]> memory_;
  std::vector<std::array<Factors, StreamShape::kMaxStreams>> factors_;  // for each row
};

}  // namespace

std::unique_ptr<NgramLookup> make_ngram_lookup(Context& context, const NgramLookupSpec& spec) {
  return std::make_unique<HostNgramLookup>(context, spec);
}

std::unique_ptr<NgramInjection> make_ngram_injection(Context& context,
                                                     const NgramInjectionSpec& spec) {
  return std::make_unique<HostNgramInjection>(context, spec);
}

}  // namespace lockstep::cpu
