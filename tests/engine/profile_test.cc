#include <numeric>
#include <set>

#include "base/mapped_file.h"
#include "engine/cache_support.h"
#include "engine/profile/device.h"
#include "engine/profile/summary.h"
#include "engine/profile/trace.h"
#include "engine/tiny_models.h"
#include "support/targets.h"

namespace lockstep::testing {
namespace {

using namespace profile;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::HasSubstr;

// A device that reports what the test says.
struct ScriptedProfiler final : Profiler {
  void begin_op() override {}
  int end_op() override { return launches; }
  int pass_key() override { return key; }
  void start() override { collecting = true; }
  std::vector<Span> stop() override {
    EXPECT_TRUE(std::exchange(collecting, false));
    return spans;
  }
  Sensors read_sensors() override { return {.watts = 700}; }

  int launches = 0;
  int key = 0;
  bool collecting = false;
  std::vector<Span> spans;
};

class RecorderTest : public ::testing::Test {
 protected:
  void pass(std::initializer_list<std::pair<const char*, int>> ops) {
    recorder_.begin_pass();
    for (const auto& [name, launches] : ops) {
      recorder_.begin_op(recorder_.keep({name}));
      device_->launches = launches;
      recorder_.end_op();
    }
  }

  void end_step(int key, int position = 0) {
    device_->key = key;
    recorder_.end_step({.tokens = {0}, .lanes = {{.position = position, .rows = 1}}}, {});
  }

  void launch_in_turn(int kernels) {
    for (int i = 1; i <= kernels; ++i) device_->spans.push_back({10 * i, 10 * i + 5, "k"});
  }

  // Two kernels start early, the second of an op is a library's, and one op launches nothing.
  Timeline overlapping_step() {
    device_->spans = {{190, 260, "_ZN8lockstep4cuda12_GLOBAL__N_14gemvILi4EEEvPKfi"},
                      {100, 200, "first"},
                      {300, 340, "their \"own\"\n", true},
                      {270, 290, "stage"},
                      {195, 265, "third"},
                      {1, 2, "before the step", true}};
    return recorder_.record(0, [&] {
      pass({{"a", 1}, {"b", 2}, {"idle", 0}, {"c", 1}});
      end_step(0);
    });
  }

  ScriptedProfiler* device_ = new ScriptedProfiler;
  Recorder recorder_{std::unique_ptr<Profiler>(device_)};
};

auto is_op(int launches, int start, int end, int busy, int gaps) {
  using ::testing::_;
  return FieldsAre(_, _, _, launches, start, end, busy, gaps);
}

TEST_F(RecorderTest, OverlappedTimeCountsOnceAndALibrarysKernelsGoToTheOpBefore) {
  const Timeline timeline = overlapping_step();
  EXPECT_THAT(timeline.steps.at(0).ops,
              ElementsAre(is_op(1, 100, 200, 100, 0), is_op(2, 200, 265, 65, 0),
                          is_op(0, 0, 0, 0, 0), is_op(2, 270, 340, 60, 15)));
  const Summary summary = summarize(timeline);
  EXPECT_EQ(summary.ops.front().op, "a");
  EXPECT_EQ(summary.ops.back().op, "idle");
  EXPECT_DOUBLE_EQ(summary.total.seconds + summary.total.gap_seconds, 240e-9);
  EXPECT_EQ(summary.watts, 700);
  EXPECT_FALSE(summary.megahertz);
}

TEST_F(RecorderTest, ATraceGivesKernelsThatOverlapATrackEach) {
  const ScratchFolder folder;
  const auto path = std::filesystem::path(folder.path()) / "trace.json";
  TraceFile trace(path);
  trace.add("title", overlapping_step());
  trace.publish();
  const std::string text(MappedFile(path).text());
  for (const char* kernel :
       {R"("first","tid":1004)", R"("gemv<4>","tid":1005)", R"("third","tid":1006)",
        R"("stage","tid":1004)", R"("their \u0022own\u0022\u000a","tid":1004)", R"("W":700.0)"}) {
    EXPECT_THAT(text, HasSubstr(kernel));
  }
}

TEST_F(RecorderTest, AReplayedStepHasTheOpsOfTheStepThatItRepeats) {
  pass({{"narrow", 1}});
  pass({{"narrow", 1}});  // as a graph is recorded
  end_step(0);
  launch_in_turn(1 + 2 + 1 + 2);
  const Timeline timeline = recorder_.record(0, [&] {
    end_step(0);
    pass({{"wide", 2}});
    end_step(1);
    end_step(0);
    end_step(1);
  });
  std::vector<std::string> ops;
  for (const TimedStep& step : timeline.steps) {
    for (const TimedOp& op : step.ops) ops.push_back(fmt::format("{} {}", op.site->op, op.start));
  }
  EXPECT_THAT(ops, ElementsAre("narrow 10", "wide 20", "narrow 40", "wide 50"));
  EXPECT_DOUBLE_EQ(summarize(timeline).total.launches, 1.5);
}

TEST_F(RecorderTest, ItKeepsTheFirstStepsPastTheDepth) {
  launch_in_turn(3 + Recorder::kMostSteps);
  const Timeline timeline = recorder_.record(3, [&] {
    pass({{"op", 1}});
    for (int position = 0; position < 2 * Recorder::kMostSteps; ++position) end_step(0, position);
    EXPECT_FALSE(device_->collecting);
  });
  ASSERT_EQ(timeline.steps.size(), Recorder::kMostSteps);
  EXPECT_EQ(timeline.steps[0].ops.at(0).start, 40);
}

TEST_F(RecorderTest, AKernelTooFewOrTooManyIsAnError) {
  launch_in_turn(2);
  for (const int launches : {1, 3}) {
    const auto work = [&] {
      pass({{"op", launches}});
      end_step(0);
    };
    EXPECT_THAT([&] { recorder_.record(0, work); }, fails_with("but the device reported 2"));
  }
}

TEST(WorkTest, ExpertsReadWhatRandomRoutingReads) {
  ExpertsSpec spec{.shape = {.count = 32, .used = 4, .hidden = 64, .shared_hidden = 32}};
  spec.routed.gate = spec.routed.up = {{DType::kF16, 32 * 64, 128}};
  spec.routed.down = {{DType::kF16, 32 * 128, 64}};
  const auto work = [&](int rows) { return experts_sites(spec)[0].work({.lanes = {{0, rows}}}); };
  constexpr double kExpertValues = 3 * 64 * 128;
  constexpr double kRouterValues = 33 * 128;
  EXPECT_DOUBLE_EQ(work(5).flops, 5 * 2 * (4 * kExpertValues + kRouterValues));

  Random random(1);
  std::vector<int> experts(32);
  std::iota(experts.begin(), experts.end(), 0);
  constexpr int kTrials = 1000;
  for (const int rows : {1, 8, 40}) {
    double read = 0;
    for (int trial = 0; trial < kTrials; ++trial) {
      std::set<int> chosen;
      for (int row = 0; row < rows; ++row) {
        std::ranges::shuffle(experts, random);
        chosen.insert(experts.begin(), experts.begin() + 4);
      }
      read += double(chosen.size()) / kTrials;
    }
    const double others = 4 * kRouterValues + rows * 128 * (2 + 4);
    EXPECT_NEAR((work(rows).bytes - others) / (2 * kExpertValues), read, 0.2) << rows;
  }
}

TEST(WorkTest, SparseAttentionReadsItsBlocksAndTheIndex) {
  const AttentionShape shape{2, 1, 64, false, KvFormat::kF16, true, {1, 32, 8}};
  const Work work = attention_sites(shape)[0].work({.lanes = {{1001, 1}}});
  constexpr int kSeen = 8 * kIndexBlock + 2;  // of 250 blocks and two positions more
  const int row = 4 * shape.input_width() + 2 * shape.output_width();
  EXPECT_EQ(work.bytes, row + kSeen * 2 * 64 * 2 + 250 * 32 * 2);
  EXPECT_EQ(work.flops, 2 * (kSeen * 2 * 2 * 64 + 250 * 32));
}

class ProfileTest : public DeviceTest {};

// Through drafts, the cache's checkpoints and its host tier, which all reach into the ops.
TEST_P(ProfileTest, AProfiledEngineGivesTheSameBitsAndEveryLaunchAnOp) {
  const EditedCheckpoint model = tiny_model();
  const EditedCheckpoint drafter = tiny_drafter();
  ProfiledDevice profiled(device());
  try {
    profiled.open({1, 1, 1, 1, 1});
  } catch (const Error& error) {
    ASSERT_THAT(error.what(), HasSubstr("install"));
    GTEST_SKIP() << error.what();
  }
  for (const DrafterKind kind : {DrafterKind::kMtp, DrafterKind::kModel}) {
    const EngineOptions options{.context = 192,
                                .tokens = kPocketTokens,
                                .draft = {kind, &drafter, 3},
                                .cache = {.on = true, .device_bytes = 0, .host_bytes = 16 << 20}};
    const Request request = greedy(140, 8);
    Engine plain(device(), model, options);
    Engine engine(profiled, model, options);
    const auto expected = complete(plain, request);
    expect_same(*complete(engine, request), *expected);
    while (engine.has_chores()) engine.step();

    const auto again = submit(engine, request);
    std::vector<int> launches;
    const Timeline timeline = profiled.record(0, [&] {
      while (!engine.idle()) {
        const uint64_t steps = engine.stats().total_steps;
        engine.step();
        if (engine.stats().total_steps > steps) launches.push_back(engine.backend().launches());
      }
    });
    expect_same(*again, *expected);
    EXPECT_GT(again->cache.reused, 0);
    ASSERT_EQ(timeline.steps.size(), launches.size());
    for (size_t i = 0; i < launches.size(); ++i) {
      EXPECT_EQ(timeline.steps[i].kernels.size(), launches[i]);
    }
    EXPECT_EQ(summarize(timeline).ops.back().phase, "draft");
  }
}

LOCKSTEP_ON_EVERY_TARGET(ProfileTest);

}  // namespace
}  // namespace lockstep::testing
