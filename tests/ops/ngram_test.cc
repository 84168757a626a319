#include <bit>
#include <map>

#include "backends/cpu/memory.h"
#include "ngram_reference.h"
#include "support/targets.h"
#include "support/values.h"

namespace lockstep::testing::ngram {
namespace {

using Values = std::vector<float>;

constexpr Capacity kCapacity{
    .rows = 256, .outputs = 64, .slots = 6, .context = 256, .pages = 4, .drafts = kMaxDrafts};
constexpr int32_t kPages[] = {0, 1, 2, 3};
constexpr Token kSeparator = 3;

struct Chunk {
  Lane lane;
  std::vector<Row> rows;
};

struct Result {
  Values embedding, streams;
};

// What a slot has read, and what that gave.
struct Sequence {
  std::vector<Row> rows;
  std::vector<Result> results;
};

class NgramTest : public DeviceTest {
 protected:
  // The table has parts of two types, and the hashes wrap.
  void make(NgramShape shape, StreamShape streams, DType type) {
    lookup_spec = {.shape = shape, .separator = kSeparator};
    for (int i = 0; i < shape.length; ++i) lookup_spec.multipliers.push_back(random());
    int rows = 0;
    for (int head = 0; head < shape.all_heads(); ++head) {
      lookup_spec.offsets.push_back(rows);
      rows += static_cast<int>(lookup_spec.sizes.emplace_back(11 + 2 * head));
    }
    lookup_spec.table = {random_tensor(random, DType::kF32, 5, shape.head_size),
                         random_tensor(random, type, rows - 5, shape.head_size)};
    const auto norm = [&] { return Norm{normal_values(random, streams.values(), 0.3F, 1), 1e-3F}; };
    injection_spec = {shape,  streams, norm(),
                      norm(), norm(),  normal_values(random, streams.values() * shape.kConvTaps)};
    open();
  }

  void open() {
    const StreamShape& streams = injection_spec.streams;
    if (!backend_) backend_ = device().open(kCapacity);
    lookup_ = backend_->make_ngram_lookup(lookup_spec);
    injection_ = backend_->make_ngram_injection(injection_spec);
    embedding_ = backend_->make_operand(lookup_spec.shape.width());
    in_ = backend_->make_rows(kCapacity.rows, streams.values() + streams.width);
    streams_ = backend_->make_rows(kCapacity.rows, streams.values());
    program_ = backend_->make_program([this](const Step& step) {
      injection_->run(step, *in_, *streams_);
      lookup_->run(step, *embedding_);
    });
    after_.clear();
  }

  std::vector<Row> random_rows(int count) {
    const StreamShape& streams = injection_spec.streams;
    std::vector<Row> rows(count);
    for (Row& row : rows) {
      row = {static_cast<Token>(random() % 6),
             normal_values(random, streams.values() + streams.width),
             normal_values(random, streams.values())};
    }
    return rows;
  }

  // The replies come first.
  std::vector<Result> run(const std::vector<Chunk>& chunks) {
    Step step;
    Values in;
    Values streams;
    for (const Chunk& chunk : chunks) {
      Lane& lane = step.lanes.emplace_back(chunk.lane);
      lane.first_row = step.rows();
      lane.pages = kPages;
      for (const Row& row : chunk.rows) {
        if (lane.replying)
          step.outputs.push_back({step.rows(), lane.slot, lane.position_of(lane.rows) + 1});
        ++lane.rows;
        step.tokens.push_back(row.token);
        in.insert(in.end(), row.in.begin(), row.in.end());
        streams.insert(streams.end(), row.streams.begin(), row.streams.end());
      }
    }
    in.resize(in.size() / step.rows() * kCapacity.rows, std::nanf(""));
    in_->write(in);
    streams_->write(streams);
    program_->run(step);
    const Values embeddings = embedding_->read(step.rows());
    streams = streams_->read(step.rows());
    std::vector<Result> results(step.rows());
    for (size_t row = 0; row < results.size(); ++row) {
      const auto row_of = [&](const Values& all) {
        const size_t width = all.size() / results.size();
        return Values(all.begin() + row * width, all.begin() + (row + 1) * width);
      };
      results[row] = {row_of(embeddings), row_of(streams)};
    }
    return results;
  }

  // Goes on from the slot's last step: a reply from any row of it, and a prompt from its first.
  Chunk follow(int slot, int rows, bool replying) {
    auto& [tree, sequences] = after_[slot];
    if (sequences.empty()) sequences.emplace_back();
    const int last = replying ? static_cast<int>(random() % sequences.size()) : 0;
    Lane lane{.slot = slot, .replying = replying, .accepted = tree.path(last)};
    sequences = {Sequence(sequences[last])};
    lane.position = static_cast<int>(sequences[0].rows.size());
    for (int row = 2; replying && row < rows; ++row) {
      if (random() % 6 == 0) lane.tree.set_parent(row, static_cast<int>(random() % row));
    }
    tree = lane.tree;
    return {lane, random_rows(rows)};
  }

  void check(const std::vector<Chunk>& chunks) {
    const std::vector<Result> results = run(chunks);
    auto result = results.begin();
    for (const auto& [lane, rows] : chunks) {
      std::vector<Sequence>& sequences = after_[lane.slot].sequences;
      for (int row = 0; row < std::ssize(rows); ++row, ++result) {
        if (lane.replying && row > 0) sequences.push_back(sequences[lane.tree.parent(row)]);
        Sequence& own = sequences.back();
        own.rows.push_back(rows[row]);
        own.results.push_back(*result);
        ASSERT_LT(relative_error(result->embedding, look_up(lookup_spec, own.rows)), 5e-4)
            << "row " << row << " from " << lane.position;
        ASSERT_LT(relative_error(result->streams, inject(injection_spec, own.rows)), 1e-5)
            << "row " << row << " from " << lane.position;
      }
    }
  }

  // Reads the slot's committed rows again as one prompt, and forgets them.
  void finish(int slot) {
    const Sequence own = after_.extract(slot).mapped().sequences[0];
    const std::vector<Result> again = run({{{.slot = slot}, own.rows}});
    for (size_t row = 0; row < again.size(); ++row) {
      ASSERT_TRUE(same_bits(own.results[row].embedding, again[row].embedding)) << row;
      ASSERT_TRUE(same_bits(own.results[row].streams, again[row].streams)) << row;
    }
  }

  void move(int from, int to) {
    std::vector<Region> source;
    std::vector<Region> target;
    for (const SlotState* op : std::initializer_list<SlotState*>{lookup_.get(), injection_.get()}) {
      op->list_regions(from, source);
      op->list_regions(to, target);
    }
    size_t bytes = 0;
    for (size_t i = 0; i < source.size(); ++i) {
      const auto store = backend_->make_store(source[i].size());
      store->copy(store->region(), source[i]);
      store->copy(target[i], store->region());
      bytes += source[i].size();
    }
    EXPECT_LE(bytes, lookup_spec.shape.slot_bytes(injection_spec.streams));
    after_[to] = after_[from];
  }

  Random random{1};
  NgramLookupSpec lookup_spec;
  NgramInjectionSpec injection_spec;

 private:
  struct Slot {
    Tree tree;
    std::vector<Sequence> sequences;  // after the last step's committed rows, and after each draft
  };

  std::unique_ptr<Backend> backend_;
  std::unique_ptr<NgramLookup> lookup_;
  std::unique_ptr<NgramInjection> injection_;
  std::unique_ptr<Operand> embedding_;
  std::unique_ptr<Rows> in_, streams_;
  std::unique_ptr<Program> program_;
  std::map<int, Slot> after_;
};

TEST_P(NgramTest, TrafficMatchesTheDefinitionAndTheBitsOfOnePrompt) {
  for (const NgramShape shape : {NgramShape{2, 1, 8}, {3, 2, 16}, {4, 3, 5}}) {
    make(shape, {shape.length, 32}, DType::kBF16);
    for (int round = 1; round <= 24 && !HasFatalFailure(); ++round) {
      std::vector<Chunk> chunks;
      for (const int slot : {5, 0, 2}) {
        if (slot != 5 && round % 8 != 0 && random() % 3 == 0) continue;
        const int rows = 1 + static_cast<int>(random() % (round % 2 == 0 ? 2 : kMaxTreeRows));
        const bool replying = random() % 5 != 0;
        chunks.insert(replying ? chunks.begin() : chunks.end(), follow(slot, rows, replying));
      }
      check(chunks);
      for (const Chunk& chunk : chunks) {
        if (round % 8 == 0) finish(chunk.lane.slot);
      }
    }
  }
}

TEST_P(NgramTest, RegionsCarryASequenceToAnotherSlot) {
  make({3, 2, 32}, {4, 96}, DType::kIQ4_NL);
  check({follow(1, 64, false), follow(4, 20, false)});
  move(1, 4);
  check({follow(4, 10, true), follow(1, 10, false)});
  finish(4);
}

TEST_P(NgramTest, AStartForgetsEvenAStateThatIsNotFinite) {
  make({3, 1, 8}, {2, 32}, DType::kF16);
  std::vector<Row> rows = random_rows(12);
  for (Row& row : rows) std::ranges::fill(row.in, std::nanf(""));
  run({{{.slot = 1}, rows}});
  for (int step = 0; step < 4; ++step) check({follow(1, 3, false)});
}

TEST_P(NgramTest, AKeyOfZerosOpensTheGateByHalf) {
  make({3, 1, 8}, {2, 32}, DType::kF16);
  Chunk chunk = follow(0, 1, false);
  std::fill_n(chunk.rows[0].in.begin(), 32, 0.0F);
  check({chunk});
}

TEST_P(NgramTest, LargeShapeMatchesTheDefinition) {
  make({3, 8, 160}, {4, 2560}, DType::kIQ4_NL);
  check({follow(0, 11, false)});
  check({follow(0, 3, true)});
}

// With the constants of Qwen3.8-Flash-Next. Its table is zeros, but for the rows that are expected.
TEST_P(NgramTest, FindsTheKnownRowsOfTheRealModel) {
  constexpr int64_t kRows = 320001536;
  constexpr int kHeads[] = {0, 7, 8, 15};
  constexpr int64_t kExpected[2][4] = {{19535898, 159481876, 169296599, 315261947},
                                       {7226134, 158087381, 179495640, 310036090}};
  make({3, 8, 1}, {1, 32}, DType::kF32);
  lookup_spec.separator = 248044;
  lookup_spec.multipliers = {23703573157769, 20109073645365, 8052911324071};
  lookup_spec.sizes = {3, 23, 33, 47, 59, 63, 69, 77, 81, 93, 107, 147, 153, 159, 161, 171};
  for (int64_t& size : lookup_spec.sizes) size += 20000000;
  std::exclusive_scan(lookup_spec.sizes.begin(), lookup_spec.sizes.end(),
                      lookup_spec.offsets.begin(), int64_t{0});
  const auto table = cpu::make_buffer<float>(kRows);
  for (int i = 0; i < 8; ++i) table[kExpected[i / 4][i % 4]] = static_cast<float>(i + 1);
  lookup_spec.table = {
      {{DType::kF32, kRows, 1}, std::as_bytes(std::span(table.get(), kRows)), table}};
  open();

  std::vector<Row> rows = random_rows(3);
  rows[0].token = 760;
  rows[1].token = 6511;
  rows[2].token = 314;
  const std::vector<Result> results = run({{{}, rows}});
  for (int i = 0; i < 8; ++i) EXPECT_EQ(results[i / 4 * 2].embedding[kHeads[i % 4]], i + 1);
}

LOCKSTEP_ON_EVERY_TARGET(NgramTest);

}  // namespace
}  // namespace lockstep::testing::ngram
