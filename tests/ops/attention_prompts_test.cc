// Attention for prompts, whose routes cut rows into tiles and keys into segments and slabs.
#include <limits>

#include "ops/attention_reference.h"
#include "support/targets.h"

namespace lockstep::testing {
namespace {

constexpr int kPoolPages = 12;
constexpr int kSegment = 4096;  // of flash-attention

struct Prompt {
  int start;  // the position of its first row
  std::vector<int32_t> pages;
  std::vector<float> inputs;
  std::vector<float> outputs;  // so far
};

struct Cut {
  Prompt* prompt;
  int rows;
  bool replying = false;
};

// A layer whose prompts have a past of any length, drawn from a few pages.
class PromptLayer {
 public:
  PromptLayer(Device& device, const AttentionSpec& spec, int rows, int context)
      : shape_(spec.shape),
        pages_(kPoolPages + 64 + 2 * rows / kPageTokens),
        reference_(spec, pages_),
        backend_(device.open({.rows = rows,
                              .outputs = 1,
                              .slots = 48,
                              .context = context,
                              .pages = pages_,
                              .drafts = 2})),
        attention_(backend_->make_attention(spec)),
        in_(backend_->make_rows(rows, shape_.input_width())),
        out_(backend_->make_operand(shape_.output_width())) {
    for (int32_t page = 0; page < kPoolPages; ++page) {
      std::vector<float> inputs = attention_rows(random_, shape_, kPageTokens);
      remember(inputs, 0, {&page, 1});
      store(inputs, page);
    }
  }

  // `start` is a multiple of a page. The nth prompt of any layer of one spec is the same.
  Prompt prompt(int start, int rows) {
    Prompt made{start, {}, attention_rows(random_, shape_, rows), {}};
    for (int position = 0; position < start + rows; position += kPageTokens) {
      made.pages.push_back(position < start ? static_cast<int>(random_() % kPoolPages) : --pages_);
    }
    EXPECT_GE(pages_, kPoolPages);
    remember(made.inputs, start, made.pages);
    return made;
  }

  // A copy that has not begun, whose own pages are others, and full of NaN.
  Prompt again(const Prompt& prompt) {
    const std::vector<float> poison(kPageTokens * in_width(),
                                    std::numeric_limits<float>::quiet_NaN());
    Prompt made{prompt.start, prompt.pages, prompt.inputs, {}};
    for (int32_t& page : std::span(made.pages).subspan(prompt.start / kPageTokens)) {
      store(poison, page = --pages_);
    }
    EXPECT_GE(pages_, kPoolPages);
    return made;
  }

  void step(const std::vector<Cut>& cuts) {
    Step step;
    std::vector<float> inputs;
    for (const auto& [prompt, rows, replying] : cuts) {
      const int done = static_cast<int>(prompt->outputs.size() / out_width());
      step.lanes.push_back({.slot = static_cast<int>(step.lanes.size()),
                            .position = prompt->start + done,
                            .first_row = step.rows(),
                            .rows = rows,
                            .pages = prompt->pages,
                            .replying = replying});
      step.tokens.resize(step.rows() + rows);
      const auto own = std::span(prompt->inputs).subspan(done * in_width(), rows * in_width());
      inputs.insert(inputs.end(), own.begin(), own.end());
    }
    in_->write(inputs);
    backend_->make_program([&](const Step& each) { attention_->run(each, *in_, *out_); })
        ->run(step);
    const std::vector<float> outputs = out_->read(step.rows());
    for (const Lane& lane : step.lanes) {
      const auto own =
          std::span(outputs).subspan(lane.first_row * out_width(), lane.rows * out_width());
      std::vector<float>& so_far = cuts[lane.slot].prompt->outputs;
      so_far.insert(so_far.end(), own.begin(), own.end());
    }
  }

  // Checks the last row and every `stride`th before it. Without `causal`, they were one chunk.
  void expect_right(const Prompt& prompt, int stride) {
    const int last = static_cast<int>(prompt.outputs.size() / out_width()) - 1;
    for (int row = last; row >= 0; row -= stride) {
      const std::vector<double> expected =
          reference_.attend(&prompt.inputs[row * in_width()], prompt.start + row, prompt.pages,
                            prompt.start + (shape_.causal ? row : last));
      const auto got = std::span(prompt.outputs).subspan(row * out_width(), out_width());
      ASSERT_LT(relative_error(got, expected),
                kAttentionTolerance + operand_allowance(*out_, expected))
          << "row " << row << " of a prompt from " << prompt.start;
    }
  }

 private:
  size_t in_width() const { return shape_.input_width(); }
  size_t out_width() const { return shape_.output_width(); }

  void remember(std::vector<float>& inputs, int position, std::span<const int32_t> pages) {
    for (size_t first = 0; first < inputs.size(); first += in_width(), ++position) {
      reference_.avoid_ties(&inputs[first], position);
      reference_.store(&inputs[first], position, pages);
    }
  }

  void store(const std::vector<float>& inputs, int32_t page) {
    in_->write(inputs);
    backend_->make_program([&](const Step& step) { attention_->store(step, *in_); })
        ->run({.tokens = std::vector<Token>(kPageTokens),
               .lanes = {{.rows = kPageTokens, .pages = {&page, 1}}}});
  }

  AttentionShape shape_;
  int pages_;  // those from here on are taken
  Random random_{11};
  AttentionReference reference_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Attention> attention_;
  std::unique_ptr<Rows> in_;
  std::unique_ptr<Operand> out_;
};

class AttentionPromptsTest : public DeviceTest {
 protected:
  static bool is_quick() { return GetParam().cuda && !GetParam().portable; }
};

TEST_P(AttentionPromptsTest, MatchesTheDefinitionBehindAReply) {
  for_each_spec({{6, 1, 256, true}, {2, 2, 128}, {9, 3, 64}, {20, 1, 64, true}},
                [&](AttentionSpec spec) {
                  for (const bool causal : {true, false}) {
                    SCOPED_TRACE(causal ? "causal" : "not causal");
                    spec.shape.causal = causal;
                    PromptLayer layer(device(), spec, 256, 1024);
                    Prompt reply = layer.prompt(64, 1);
                    Prompt fresh = layer.prompt(0, 141);
                    Prompt single = layer.prompt(128, 1);
                    Prompt deep = layer.prompt(448, 21);
                    layer.step({{&reply, 1, true}, {&fresh, 141}, {&single, 1}, {&deep, 21}});
                    for (const Prompt* each : {&reply, &fresh, &single, &deep}) {
                      layer.expect_right(*each, 5);
                    }
                  }
                });
}

TEST_P(AttentionPromptsTest, HoldsForManyShortLanes) {
  PromptLayer layer(device(), attention_spec({6, 2, 128, true}), 256, 1024);
  std::vector<Prompt> prompts(45);
  std::vector<Cut> cuts;
  for (int lane = 0; lane < std::ssize(prompts); ++lane) {
    prompts[lane] = layer.prompt(lane % 3 * kPageTokens, 1 + lane % 7);
    cuts.push_back({&prompts[lane], 1 + lane % 7});
  }
  layer.step(cuts);
  for (const Prompt& prompt : prompts) layer.expect_right(prompt, 2);
}

// The neighbours shift the rows, so that one tile has some on each side of the border.
TEST_P(AttentionPromptsTest, BitsDependOnNeitherCutsNorNeighboursNorPagesAtASegmentBorder) {
  if (!is_quick()) GTEST_SKIP() << "too slow here";
  for_each_spec({{6, 1, 256, true}, {2, 2, 128}, {3, 1, 64}}, [&](const AttentionSpec& spec) {
    PromptLayer layer(device(), spec, 256, 3 * kSegment);
    for (const int border : {kSegment, 2 * kSegment}) {
      Prompt whole = layer.prompt(border - 64, 150);
      layer.step({{&whole, 150}});
      layer.expect_right(whole, 43);

      Prompt cut = layer.again(whole);
      for (const int rows : {64, 64, 22}) layer.step({{&cut, rows}});
      EXPECT_TRUE(same_bits(cut.outputs, whole.outputs)) << border;

      Prompt crowded = layer.again(whole);
      Prompt before = layer.prompt(border + 128, 13);
      Prompt after = layer.prompt(0, 30);
      layer.step({{&before, 3, true}, {&crowded, 150}, {&after, 30}});
      EXPECT_TRUE(same_bits(crowded.outputs, whole.outputs)) << border;

      Prompt off_grid = layer.again(whole);
      for (const int rows : {59, 10, 81}) layer.step({{&off_grid, rows}});
      off_grid.pages = whole.pages;
      layer.expect_right(off_grid, 43);
    }
  });
}

// Two segments of these heads fill the least slab, and a larger capacity leaves room for more.
TEST_P(AttentionPromptsTest, BitsDoNotDependOnTheSlabs) {
  if (!is_quick()) GTEST_SKIP() << "too slow here";
  const AttentionSpec spec = attention_spec({16, 8, 256, true});
  const auto outputs_at = [&](int rows, bool checked) {
    PromptLayer layer(device(), spec, rows, 6 * kSegment);
    Prompt first = layer.prompt(kSegment, 5);
    Prompt second = layer.prompt(4 * kSegment - 64, 100);
    layer.step({{&first, 5}, {&second, 100}});
    if (checked) layer.expect_right(second, 70);
    return second.outputs;
  };
  EXPECT_TRUE(same_bits(outputs_at(128, true), outputs_at(2048, false)));
}

TEST_P(AttentionPromptsTest, HoldsForALargeChunk) {
  if (!is_quick()) GTEST_SKIP() << "too slow here";
  PromptLayer layer(device(), attention_spec({24, 4, 256, true}), 1024, 2 * kSegment);
  Prompt whole = layer.prompt(kSegment - 512, 1024);
  layer.step({{&whole, 1024}});
  layer.expect_right(whole, 341);
  Prompt cut = layer.again(whole);
  for (const int rows : {192, 832}) layer.step({{&cut, rows}});
  EXPECT_TRUE(same_bits(cut.outputs, whole.outputs));
}

TEST_P(AttentionPromptsTest, HoldsAtALargeDepth) {
  if (!is_quick()) GTEST_SKIP() << "too slow here";
  constexpr int kContext = 1 << 20;
  PromptLayer layer(device(), attention_spec({2, 1, 64}), 64, kContext);
  Prompt prompt = layer.prompt(kContext - 64, 50);
  layer.step({{&prompt, 50}});
  layer.expect_right(prompt, 50);
}

LOCKSTEP_ON_EVERY_TARGET(AttentionPromptsTest);

}  // namespace
}  // namespace lockstep::testing
