// The promise: nothing but a request's own tokens and seed decides its bits.
#include <cmath>
#include <cstdlib>
#include <limits>
#include <numeric>

#include "backends/cpu/device.h"
#include "backends/cuda/device.h"
#include "base/digest.h"
#include "engine/support.h"
#include "engine/wrappers.h"
#include "support/cards.h"
#include "support/targets.h"

namespace lockstep::testing {
namespace {

constexpr Capacity kCapacity{.rows = 128, .outputs = 33, .slots = 33, .context = 128, .pages = 66};

// Passes everything on, and remembers the activations so that it can spoil them.
class PoisoningBackend : public WrappedBackend {
 public:
  explicit PoisoningBackend(Device& device) : WrappedBackend(device.open(kCapacity)) {}

  void poison() {
    for (const auto& [activations, size] : made_) {
      activations->write(std::vector(size, std::numeric_limits<float>::quiet_NaN()));
    }
  }

  std::unique_ptr<Rows> make_rows(int rows, int width) override {
    return remember(WrappedBackend::make_rows(rows, width), rows, width);
  }
  std::unique_ptr<Operand> make_operand(int width) override {
    return remember(WrappedBackend::make_operand(width), kCapacity.rows, width);
  }

 private:
  template <class Kind>
  std::unique_ptr<Kind> remember(std::unique_ptr<Kind> activations, size_t rows, size_t width) {
    made_.emplace_back(activations.get(), rows * width);
    return activations;
  }

  std::vector<std::pair<Activations*, size_t>> made_;
};

// The next tokens of the sequence in a slot.
struct Feed {
  int slot = 0;
  std::vector<Token> tokens;
  bool replying = false;
};

// Drives a model without an engine.
class Rig {
 public:
  Rig(Device& device, const Checkpoint& checkpoint, KvFormat kv)
      : backend_(device),
        model_(backend_, kCapacity, checkpoint, kv),
        program_(backend_.make_program([this](const Step& step) { model_.forward(step); })),
        pages_(kCapacity.pages),
        positions_(kCapacity.slots) {
    std::iota(pages_.rbegin(), pages_.rend(), 0);
  }

  void restart(int slot) { positions_[slot] = 0; }
  void poison() { backend_.poison(); }

  // Those that reply come first.
  void run(std::span<const Feed> feeds) {
    Step step;
    for (const auto& [slot, tokens, replying] : feeds) {
      const int rows = static_cast<int>(tokens.size());
      step.lanes.push_back({slot, positions_[slot], step.rows(), rows,
                            std::span(pages_).subspan(2 * slot, 2), replying});
      step.tokens.insert(step.tokens.end(), tokens.begin(), tokens.end());
      positions_[slot] += rows;
      step.outputs.push_back({step.rows() - 1, slot, positions_[slot]});
    }
    program_->run(step);
  }

  // After the last token of each of the first lanes.
  std::vector<float> logits(int lanes) const { return model_.logits().read(lanes); }
  std::vector<float> logits_of(int lane) const {
    const std::vector<float> all = logits(lane + 1);
    return {all.end() - model_.config().vocabulary, all.end()};
  }

 private:
  PoisoningBackend backend_;
  Model model_;
  std::unique_ptr<Program> program_;
  std::vector<int32_t> pages_;
  std::vector<int> positions_;
};

bool all_finite(std::span<const float> values) {
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

// One token for each of the first slots. In a ragged step some read a prompt instead, so positions
// drift apart.
std::vector<Feed> random_feeds(Random& random, int lanes, bool ragged) {
  std::vector<Feed> feeds(lanes);
  for (int slot = 0; slot < lanes; ++slot) {
    const bool reads = ragged && random() % 4 == 0;
    feeds[slot] = {slot, random_tokens(random, reads ? 3 : 1), !reads};
  }
  std::ranges::partition(feeds, &Feed::replying);
  return feeds;
}

void check_lane_among_others(Rig& rig) {
  Random random(1);
  const std::vector own{random_tokens(random, 9), random_tokens(random, 1),
                        random_tokens(random, 1)};
  std::vector<std::vector<float>> alone;
  for (const std::vector<Token>& tokens : own) {
    rig.run(std::vector{Feed{0, tokens, tokens.size() == 1}});
    alone.push_back(rig.logits(1));
    ASSERT_TRUE(all_finite(alone.back()));
  }
  ASSERT_FALSE(same_bits(alone[1], alone[2]));
  rig.run(std::vector{Feed{0, random_tokens(random, 50)}});  // it will cross into its second page

  for (const int others : {2, 3, 7, 8, 15, 16, 31, 32}) {
    rig.restart(others);
    for (size_t step = 0; step < own.size(); ++step) {
      std::vector<Feed> feeds = random_feeds(random, others, step != 1);
      const auto replies = std::ranges::count(feeds, true, &Feed::replying);
      const int place = static_cast<int>(step == 0 ? replies + random() % (others - replies + 1)
                                                   : random() % (replies + 1));
      feeds.insert(feeds.begin() + place, {others, own[step], step > 0});
      rig.run(feeds);
      ASSERT_TRUE(same_bits(rig.logits_of(place), alone[step]))
          << "step " << step << ", as lane " << place << " among " << others << " others";
    }
  }
}

class ExactnessTest : public DeviceTest {};

TEST_P(ExactnessTest, ALanesLogitsAreTheSameAloneAndAmongOthers) {
  for (const auto open : {pocket_folder, pocket_gguf}) {
    for (const KvFormat kv : {KvFormat::kF16, KvFormat::kQ8, KvFormat::kK3V8}) {
      SCOPED_TRACE(fmt::format("{}, cache format {}", open == pocket_folder ? "folder" : "GGUF",
                               static_cast<int>(kv)));
      Rig rig(device(), *open(), kv);
      check_lane_among_others(rig);
    }
  }
}

// On CUDA, a step of replies is replayed from a graph.
TEST_P(ExactnessTest, StepsIntoPoisonedActivationsEqualEagerSteps) {
  const auto eager_device = open_device(
      GetParam().cuda ? DeviceOptions{.routes_off = {"graphs", "overlap"}} : DeviceOptions{});
  Rig eager(*eager_device, *pocket_gguf(), KvFormat::kQ8);
  Rig poisoned(device(), *pocket_gguf(), KvFormat::kQ8);
  Random random(2);
  for (const int lanes : {33, 1, 1, 1, 8, 7, 8, 5, 1, 20, 17, 33, 32, 32, 2, 1}) {
    const std::vector<Feed> feeds = random_feeds(random, lanes, lanes == 33);
    eager.run(feeds);
    poisoned.poison();
    poisoned.run(feeds);
    ASSERT_TRUE(all_finite(eager.logits(lanes)));
    ASSERT_TRUE(same_bits(poisoned.logits(lanes), eager.logits(lanes))) << lanes << " lanes";
  }
}

LOCKSTEP_ON_EVERY_TARGET(ExactnessTest);

// Prompts of several blocks of every kernel, cut in several ways and beside others' replies.
TEST(FullSize, APromptGivesOneResultHoweverItIsCut) {
  const char* path = std::getenv("TEST_MODEL");
  if (path == nullptr) GTEST_SKIP() << "TEST_MODEL names no GGUF file";
  const auto model = Checkpoint::open(path);
  Random random(5);
  std::vector<Request> requests;
  for (const int tokens : {4500, 700, 65}) {
    requests.push_back({random_tokens(random, tokens), {.temperature = 0}, 4});
  }
  for (const int bits : {16, 8}) {
    const DeviceOptions options{.prefill_activations = bits};
    const auto device =
        cuda::why_unavailable() ? cpu::open_device({}) : cuda::open_device(as_test_card(options));
    Heard alone;
    for (const auto& [rows, repeats] : {std::pair{4096, 5}, {320, 1}}) {
      Engine engine(*device, *model, {.lanes = 3, .context = 4608, .step_rows = rows});
      while (alone.size() < requests.size())
        alone.push_back(complete(engine, requests[alone.size()]));
      for (int repeat = 0; repeat < repeats; ++repeat) {
        SCOPED_TRACE(fmt::format("{} bits, {} rows, repeat {}", bits, rows, repeat));
        const auto heard = complete_all(engine, requests);
        for (size_t i = 0; i < heard.size(); ++i) expect_same(*heard[i], *alone[i]);
      }
    }
  }
}

// A race shows only now and then, and some only where a matrix keeps the whole device busy.
TEST(FullSize, RepeatsOfAStepGiveOneResultAtEveryLaneCount) {
  const char* path = std::getenv("TEST_MODEL");
  if (path == nullptr) GTEST_SKIP() << "TEST_MODEL names no GGUF file";
  const auto device =
      cuda::why_unavailable() ? cpu::open_device({}) : cuda::open_device(as_test_card({}));
  Rig rig(*device, *Checkpoint::open(path), KvFormat::kQ8);

  Random random(4);
  std::vector<Feed> prompts(32);
  std::vector<Feed> decodes(32);
  for (int slot = 0; slot < 32; ++slot) {
    prompts[slot] = {slot, random_tokens(random, 1 + (slot + 2) % 3)};
    decodes[slot] = {slot, random_tokens(random, 1), true};
  }
  const auto run = [&](int lanes) {
    for (int slot = 0; slot < lanes; ++slot) rig.restart(slot);
    rig.run(std::span(prompts).first(lanes));
    rig.run(std::span(decodes).first(lanes));
    const std::vector<float> logits = rig.logits(lanes);
    return digest(std::as_bytes(std::span(logits)));
  };

  run(1);
  const std::vector<float> alone = rig.logits(1);
  for (const int lanes : {1, 8, 32}) {
    const uint64_t first = run(lanes);
    ASSERT_TRUE(all_finite(rig.logits(lanes)));
    ASSERT_TRUE(lanes == 1 || !same_bits(rig.logits_of(1), alone)) << "tokens make no difference";
    EXPECT_TRUE(same_bits(rig.logits(1), alone)) << "lane 0 differs among " << lanes;
    for (int repeat = 1; repeat < 300; ++repeat) {
      ASSERT_EQ(run(lanes), first) << "repeat " << repeat << " of " << lanes << " lanes";
    }
    fmt::print("{}, {} lanes: {:016x}\n", device->name(), lanes, first);
  }
}

}  // namespace
}  // namespace lockstep::testing
