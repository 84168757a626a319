// The rows of prompts, for which a back end may have a second arithmetic.
#include "gated_delta_fixture.h"

namespace lockstep::testing::gated_delta {
namespace {

class GatedDeltaPromptTest : public Fixture {
 protected:
  static constexpr int kSlot = 3;

  // Where a part begins in a row.
  int keys() const { return spec.shape.key_heads * kSize; }
  int values() const { return 2 * keys(); }
  int betas() const { return spec.shape.input_width() - spec.shape.value_heads; }

  std::span<float> columns(Values& rows, int row, int first, int end) const {
    return std::span(rows).subspan(row * spec.shape.input_width() + first, end - first);
  }
  void scale_values(Values& rows, int row, float factor) const {
    for (float& value : columns(rows, row, values(), spec.shape.conv_channels())) value *= factor;
  }

  void make_with_decay(float decay) {
    GatedDeltaSpec changed = random_spec(random, {2, 6});
    std::ranges::fill(changed.decay, decay);
    use(changed);
  }

  // The generated row shows the state and the history that the prompt has left.
  void check_prompt(const Values& rows) {
    const Chunk prompt{kSlot, 0, rows};
    check({prompt});
    check({decode(kSlot, rows_of(prompt))});
  }

  // The outputs of a sequence that is cut at `ends`, among `others` more lanes of up to
  // `other_rows` rows. Its last rows are generated, one in each step.
  Values run_cut(const Values& rows, const std::vector<int>& ends, int others = 0,
                 int other_rows = 1) {
    const int width = spec.shape.input_width();
    Values out;
    for (size_t step = 0, position = 0; position * width < rows.size(); ++step) {
      const bool replying = step >= ends.size();
      const size_t end = replying ? position + 1 : ends[step];
      std::vector<Chunk> chunks;
      chunks.reserve(others + 1);
      for (int slot = 0; slot < others; ++slot) {
        const int count = replying ? 1 : static_cast<int>(random() % other_rows) + 1;
        chunks.push_back(slot % 3 == 2 ? decode(slot, 0) : Chunk{slot, 0, random_rows(count)});
      }
      const int lane = static_cast<int>(random() % (others + 1));
      const auto own = std::span(rows).subspan(position * width, (end - position) * width);
      chunks.insert(chunks.begin() + lane,
                    {others, static_cast<int>(position), {own.begin(), own.end()}, replying});
      const Values result = layer->run(chunks)[lane];
      out.insert(out.end(), result.begin(), result.end());
      position = end;
    }
    return out;
  }
};

TEST_P(GatedDeltaPromptTest, EndsAnywhereInAChunk) {
  // An odd number of heads leaves rows unaligned, and five to a key head is more than usual.
  for (const GatedDeltaShape shape : {GatedDeltaShape{1, 1}, {1, 5}}) {
    make(shape);
    for (const int rows : {129, 1, 2, 3, 8, 17, 63, 64, 65}) check_prompt(random_rows(rows));
  }
}

TEST_P(GatedDeltaPromptTest, HoldsWithNoDecayAndWithAStrongOne) {
  for (const float decay : {0.0F, -1e3F}) {
    make_with_decay(decay);
    check_prompt(random_rows(200));
  }
}

// With beta at one, each row undoes the last, and the chunk's system is at its worst.
TEST_P(GatedDeltaPromptTest, SolvesForKeysThatRepeat) {
  make_with_decay(0);
  prompt_tolerance = 5e-3;
  for (const float b : {0.0F, 20.0F}) {
    Values rows = random_rows(200);
    for (int row = 1; row < 200; ++row) {
      std::ranges::copy(columns(rows, 0, keys(), values()),
                        columns(rows, row, keys(), values()).begin());
      std::ranges::fill(columns(rows, row, betas(), spec.shape.input_width()), b);
    }
    check_prompt(rows);
  }
}

TEST_P(GatedDeltaPromptTest, ValuesMayBeHugeOrTiny) {
  make_with_decay(-0.05F);
  for (const float factor : {1e7F, 1e-2F}) {
    Values rows = random_rows(150);
    for (int row = 0; row < 150; ++row) scale_values(rows, row, factor);
    check_prompt(rows);
  }
  // The state then dwarfs the next chunk's values.
  Values rows = random_rows(200);
  scale_values(rows, 90, 1e6F);
  check_prompt(rows);
}

TEST_P(GatedDeltaPromptTest, BitsDoNotDependOnCutsOrNeighbours) {
  make({1, 2});
  const Values rows = random_rows(220);
  const Values whole = run_cut(rows, {194});
  EXPECT_TRUE(same_bits(whole, run_cut(rows, {64, 128, 192, 194})));
  EXPECT_TRUE(same_bits(whole, run_cut(rows, {128, 194}, 3, 60)));
  EXPECT_TRUE(same_bits(whole, run_cut(rows, {64, 194}, 30, 3)));
  if (!layer->rounds_prompts()) {
    EXPECT_TRUE(same_bits(whole, run_cut(rows, {1, 3, 6, 11, 28, 29, 162, 194}, 2, 2)));
  }
}

// More chunks than a back end's scratch memory holds at once.
TEST_P(GatedDeltaPromptTest, LargeStepsGiveTheSameBits) {
  make({1, 2});
  layer = std::make_unique<Layer>(device(), spec, 0, 8192);
  const Values rows = random_rows(5010);
  const Values whole = run_cut(rows, {5000});
  check_definition({0, 0, rows}, whole);
  EXPECT_TRUE(same_bits(whole, run_cut(rows, {1024, 4096, 5000})));
  EXPECT_TRUE(same_bits(whole, run_cut(rows, {2560, 5000}, kSlots - 1, 140)));
}

// Races show only where the card is full.
TEST_P(GatedDeltaPromptTest, LargePromptsRepeatToTheBit) {
  const int count = GetParam().cuda ? 700 : 70;
  make({16, 48});
  layer = std::make_unique<Layer>(device(), spec, 0, count);
  const Values rows = random_rows(count);
  const Values whole = run_cut(rows, {count - 2});
  for (const int cut : {64, count / 64 * 64}) {
    EXPECT_TRUE(same_bits(whole, run_cut(rows, {cut, count - 2}))) << cut;
  }
}

TEST_P(GatedDeltaPromptTest, EitherRouteGoesOnFromTheOthersState) {
  make({2, 4});
  if (!layer->route().starts_with("fused-gdn")) GTEST_SKIP() << "this target has one route";
  EXPECT_EQ(layer->route(), "fused-gdn + chunked-gdn");
  for (const auto& [off, route] :
       {std::pair{"fused-gdn", "portable + chunked-gdn"}, {"chunked-gdn", "fused-gdn"}}) {
    const auto other = open_device({.routes_off = {off}});
    layer = std::make_unique<Layer>(*other, spec, 0);
    EXPECT_EQ(layer->route(), route);
    check({decode(0, 0), {1, 0, random_rows(70)}});
    check({{0, 1, random_rows(70)}, decode(1, 70)});
    check({decode(0, 71), {1, 71, random_rows(2)}});
    layer.reset();
  }
}

LOCKSTEP_ON_EVERY_TARGET(GatedDeltaPromptTest);

}  // namespace
}  // namespace lockstep::testing::gated_delta
