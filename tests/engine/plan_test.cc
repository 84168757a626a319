// What is decided from a checkpoint's headers: its configuration, and the plan of memory.
#include <limits>

#include "engine/support.h"
#include "engine/wrappers.h"
#include "models/layout.h"
#include "support/targets.h"

namespace lockstep::testing {
namespace {

using ::testing::ElementsAre;
using enum Mixer;

TEST(Config, IsTheSameFromAFolderAndFromItsGguf) {
  for (const auto open : {pocket_folder, pocket_gguf}) {
    const ModelConfig config = read_config(*open());
    EXPECT_THAT(config.layers, ElementsAre(kGatedDelta, kGatedDelta, kGatedDelta, kAttention));
    EXPECT_EQ(config.vocabulary, 2048);
    EXPECT_EQ(config.attention.input_width(), 4 * 512 + 2 * 2 * 256);
    EXPECT_EQ(config.gated_delta.value_heads, 6);
    EXPECT_EQ(config.rotation.pairs, 32);
    EXPECT_EQ(config.rotation.base, 1e7);
    EXPECT_TRUE(config.tied);
  }
}

TEST(Config, AListOfRecurrentLayersOverridesTheInterval) {
  EditedCheckpoint edited(pocket_gguf());
  edited.keys.set("qwen35.full_attention_interval", int64_t{2});
  EXPECT_THAT([&] { read_config(edited); }, fails_with("lacks the tensor blk.1.attn_q.weight"));
  edited.keys.set("qwen35.attention.recurrent_layers", std::vector<int64_t>{1, 1, 1, 0, 0});
  EXPECT_EQ(read_config(edited).count(kGatedDelta), 3);
}

TEST(Config, NamesAKeyThatIsOutOfRangeOrUnsupported) {
  std::vector<std::pair<std::string, Metadata::Value>> wrong{
      {"attention.layer_norm_rms_epsilon", std::numeric_limits<double>::quiet_NaN()},
      {"attention.key_length", int64_t{80}},
      {"attention.head_count", int64_t{5}},
      {"attention.recurrent_layers", std::vector<int64_t>{1, 1}},
      {"attention.sliding_window", int64_t{4096}},
      {"attention.causal", int64_t{0}},
      {"nextn_predict_layers", int64_t{5}},
      {"expert_count", int64_t{8}},
      {"rope.dimension_count", int64_t{63}},
      {"rope.scaling.type", std::string("longrope")},
      {"rope.scaling.factor", -1.0},
      {"ssm.time_step_rank", int64_t{7}},
      {"block_count", std::string("4")},
  };
  for (const char* key :
       {"block_count", "context_length", "embedding_length", "feed_forward_length",
        "full_attention_interval", "attention.head_count", "attention.head_count_kv",
        "attention.key_length", "attention.value_length", "rope.dimension_count", "rope.freq_base",
        "ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.time_step_rank",
        "ssm.inner_size"}) {
    for (const int64_t value : {0L, -1L, (1L << 60) + 256}) wrong.emplace_back(key, value);
  }
  EditedCheckpoint edited(pocket_gguf());
  for (const auto& [key, value] : wrong) {
    edited.keys = edited.source->metadata();
    edited.keys.set("qwen35." + key, value);
    EXPECT_THAT([&] { read_config(edited); }, fails_with("qwen35." + key));
  }
}

TEST(Config, NamesATensorThatIsMissingMisshapenOrUnknown) {
  EditedCheckpoint edited(pocket_gguf());
  const auto read = [&] { read_config(edited); };
  for (const auto& [name, info] : edited.source->tensors()) {
    if (name.starts_with("blk.4.")) continue;  // predicts further tokens
    edited.infos.erase(name);
    EXPECT_THAT(read, fails_with(name));
    edited.infos[name] = {info.type, info.rows, 2 * info.columns};
    EXPECT_THAT(read, fails_with(name));
    edited.infos[name] = info;
  }
  for (const char* name : {"blk.3.attn_output.bias", "blk.40.attn_norm.weight", "output.bias"}) {
    edited.infos[name] = {DType::kF32, 1, 256};
    EXPECT_THAT(read, fails_with(name));
    edited.infos.erase(name);
  }
}

// The headers of Qwen3.5-27B.
EditedCheckpoint headers_of_the_27b() {
  EditedCheckpoint edited(pocket_gguf());
  edited.set_keys({{"block_count", 65},
                   {"embedding_length", 5120},
                   {"feed_forward_length", 17408},
                   {"attention.head_count", 24},
                   {"attention.head_count_kv", 4},
                   {"ssm.group_count", 16},
                   {"ssm.time_step_rank", 48},
                   {"ssm.inner_size", 6144}});
  ModelConfig config{.architecture = "qwen35",
                     .vocabulary = 248320,
                     .width = 5120,
                     .feed_forward_width = 17408,
                     .attention = {24, 4, 256, true},
                     .gated_delta = {16, 48},
                     .head_norms = true};
  for (int i = 0; i < 64; ++i) config.layers.push_back(i % 4 == 3 ? kAttention : kGatedDelta);
  edited.infos.clear();
  for (const Layout::Entry& each : layout_of(config).tensors) {
    edited.infos[each.name] = {each.packed ? DType::kIQ4_XS : DType::kF32, each.rows, each.columns};
  }
  return edited;
}

TEST(Config, CallsForThePublishedParametersOfThe27B) {
  const Layout layout = layout_of(read_config(headers_of_the_27b()));
  int64_t parameters = 0;
  for (const Layout::Entry& each : layout.tensors) parameters += each.rows * each.columns;
  EXPECT_EQ(layout.tensors.size(), 851);
  EXPECT_EQ(parameters, 26'895'998'464);
}

class PlanTest : public DeviceTest {
 protected:
  // With steps of one size, which would otherwise grow into spare memory.
  MemoryPlan plan(EngineOptions options) {
    if (options.step_rows == 0) options.step_rows = 256;
    return plan_memory(device(), *pocket_, options);
  }
  auto planning(const EngineOptions& options) {
    return [this, options] { plan(options); };
  }

 private:
  std::unique_ptr<Checkpoint> pocket_ = pocket_gguf();
};

TEST_P(PlanTest, TakesTheCacheThatItsLanesNeedAndNoMore) {
  const MemoryPlan planned = plan({.lanes = 3, .context = 100, .kv = KvFormat::kF16});
  EXPECT_EQ(planned.capacity.context, 100);
  EXPECT_EQ(planned.capacity.pages, 6);
  EXPECT_EQ(planned.kv_bytes, 3 * 128 * (2 * 2 * 256 * 2));
  EXPECT_GE(planned.state_bytes, 3 * 3 * (6 * 128 * 128 * 4));
}

TEST_P(PlanTest, TheDefaultContextIsTheModelsOrTheLongestThatFits) {
  EXPECT_EQ(plan({}).capacity.context, 262144);
  const MemoryPlan one = plan({.context = 1024});
  EXPECT_EQ(plan({.device_memory = one.total_bytes()}).capacity.context, 1024);
  EXPECT_EQ(plan({.device_memory = one.total_bytes() - 1}).capacity.context, 960);
  EXPECT_EQ(plan({.kv_memory = one.kv_bytes}).capacity.context, 1024);
}

TEST_P(PlanTest, TheDefaultContextOfSeveralLanesLeavesRoomForASecond) {
  EngineOptions options{.lanes = 4, .kv_memory = 32 * kPocketPageBytes};
  EXPECT_EQ(plan(options).capacity.context, 16 * kPageTokens);
  options.swap_memory = 8 * kPocketPageBytes;
  EXPECT_EQ(plan(options).capacity.context, 20 * kPageTokens);
  options.swap_memory = SIZE_MAX;
  EXPECT_EQ(plan(options).capacity.context, 32 * kPageTokens);
}

TEST_P(PlanTest, ThePoolTakesWhatMemoryAllowsAndTheSwapAreaWhatThePoolLacks) {
  EngineOptions options{.lanes = 4, .context = 256, .swap_memory = SIZE_MAX};
  const MemoryPlan whole = plan(options);
  EXPECT_EQ(whole.swap_bytes, 0);

  options.device_memory = whole.total_bytes() - 6 * kPocketPageBytes;
  EXPECT_EQ(plan(options).capacity.pages, 10);
  EXPECT_EQ(plan(options).swap_pages, 6);

  options.kv_memory = 6 * kPocketPageBytes - 1;
  options.swap_memory = 3 * kPocketPageBytes - 1;
  EXPECT_EQ(plan(options).kv_bytes, 5 * kPocketPageBytes);
  EXPECT_EQ(plan(options).swap_bytes, 2 * kPocketPageBytes);

  options.kv_memory = 3 * kPocketPageBytes;
  EXPECT_THAT(planning(options), fails_with("--kv-memory allows 204.0 KiB; use --context 192"));
}

TEST_P(PlanTest, RefusesWhatDoesNotFitAndSaysWhatWould) {
  const size_t enough = plan({.context = 1024}).total_bytes();
  EXPECT_THAT(planning({.context = 1025, .device_memory = enough}),
              fails_with("use --context 1024 or less"));
  EXPECT_THAT(planning({.device_memory = plan({.context = 128}).total_bytes()}),
              fails_with("use --context 128 or less"));
  EXPECT_THAT(planning({.device_memory = 1 << 20}),
              fails_with("--device-memory allows 1.0 MiB; use a smaller model"));
  EXPECT_THAT(planning({.lanes = 64, .device_memory = enough}), fails_with("fewer lanes"));

  EditedCheckpoint large = headers_of_the_27b();
  large.set_keys({{"context_length", 1 << 24}});
  const EngineOptions terabytes{
      .context = 1 << 24, .device_memory = SIZE_MAX, .kv = KvFormat::kF16};
  EXPECT_THAT([&] { Engine(device(), large, terabytes); }, fails_with(device().name() + " has"));
}

TEST_P(PlanTest, RefusesOptionsOutOfRange) {
  EXPECT_THAT(planning({.context = 262145}), fails_with("longer than the 262144"));
  EXPECT_THAT(planning({.context = -1}), fails_with("context is -1"));
  EXPECT_THAT(planning({.lanes = 0}), fails_with("lanes is 0"));
  EXPECT_THAT(planning({.lanes = kMaxLanes + 1}), fails_with("lanes is 257"));
  EXPECT_THAT(planning({.step_rows = 100}), fails_with("step rows is 100"));
  EXPECT_THAT(planning({.tokens = 2049}), fails_with("the tokenizer has 2049 tokens"));
}

TEST_P(PlanTest, RefusesDraftOptionsOutOfRange) {
  using enum DrafterKind;
  EXPECT_THAT(planning({.draft = {kLookup, nullptr, 17}}), fails_with("draft width is 17"));
  EXPECT_THAT(planning({.draft = {kLookup, nullptr, 0, 2}}),
              fails_with("need a fixed draft width"));
  EXPECT_THAT(planning({.draft = {kLookup, nullptr, 8, 9}}), fails_with("room for 0 to 8"));
  EXPECT_THAT(planning({.draft = {.forced = -1}}), fails_with("-1 drafts are forced"));
  EXPECT_THAT(planning({.draft = {kModel}}), fails_with("need that model"));
}

TEST_P(PlanTest, DraftsThatNobodyAskedForGiveWayToTheContext) {
  using enum DrafterKind;
  EngineOptions options{.lanes = 2, .context = 256, .draft = {kAuto}};
  std::vector<std::pair<DrafterKind, int>> plans;
  const size_t least = plan({.lanes = 2, .context = 256}).total_bytes() - 4 * kPocketPageBytes;
  for (options.device_memory = plan(options).total_bytes(); options.device_memory >= least;
       options.device_memory -= kPocketPageBytes) {
    const MemoryPlan planned = plan(options);
    ASSERT_EQ(planned.capacity.context, 256);
    ASSERT_LE(planned.total_bytes(), options.device_memory);
    plans.emplace_back(planned.draft.kind, planned.capacity.drafts);
  }
  plans.erase(std::unique(plans.begin(), plans.end()), plans.end());
  using ::testing::Pair;
  EXPECT_THAT(plans,
              ElementsAre(Pair(kMtp, 15), Pair(kLookup, 15), Pair(kLookup, 3), Pair(kOff, 0)));

  options.device_memory = least;
  options.draft.kind = kMtp;
  EXPECT_THAT(planning(options), fails_with("or --draft off"));
}

// A device's costs, with the memory of a large card.
class RoomyDevice : public WrappedDevice {
 public:
  using WrappedDevice::WrappedDevice;

  size_t free_memory() const override { return size_t{80} << 30; }
};

TEST_P(PlanTest, The27BNeedsLittleBesideItsWeightsStateAndCache) {
  const RoomyDevice roomy(device());
  const MemoryPlan planned =
      plan_memory(roomy, headers_of_the_27b(),
                  {.lanes = 8, .context = 8192, .step_rows = 256, .kv = KvFormat::kF16});
  EXPECT_EQ(planned.kv_bytes, size_t{8} * 8192 * (64 << 10));
  // What the back end itself takes is its own to bound.
  const size_t values =
      (planned.working_bytes - roomy.overhead_bytes(planned.capacity)) / kBytesPerActivation;
  EXPECT_LT(values * sizeof(float), 250'000'000);
}

TEST_P(PlanTest, StepsGrowToWhatTheDevicePrefersOnlyFromSpareMemory) {
  struct Wide : RoomyDevice {
    using RoomyDevice::RoomyDevice;
    int preferred_rows() const override { return 4096; }
  };
  const auto rows_for = [&](const EngineOptions& options) {
    const MemoryPlan planned = plan_memory(Wide(device()), headers_of_the_27b(), options);
    EXPECT_LE(planned.total_bytes(),
              options.device_memory > 0 ? options.device_memory : size_t{80} << 30);
    return planned.capacity.rows;
  };
  EXPECT_EQ(rows_for({.lanes = 16}), 4096);
  EXPECT_EQ(rows_for({.context = 1000}), 1024);
  EXPECT_EQ(rows_for({.step_rows = 640}), 640);
  for (const int rows : {kModestStepRows, 2048}) {
    const size_t enough =
        plan_memory(Wide(device()), headers_of_the_27b(), {.context = 131072, .step_rows = rows})
            .total_bytes();
    EXPECT_EQ(rows_for({.context = 131072, .device_memory = enough}), rows);
  }
}

TEST_P(PlanTest, SixteenLanesOfThe27BShareAPoolThatLeavesAMargin) {
  const RoomyDevice roomy(device());
  const MemoryPlan planned = plan_memory(roomy, headers_of_the_27b(), {.lanes = 16});
  EXPECT_EQ(planned.capacity.context, 262144);
  EXPECT_GT(planned.total_bytes(), size_t{77} << 30);
  EXPECT_LT(planned.total_bytes(), size_t{78} << 30);
}

TEST_P(PlanTest, ThePrefixCacheShortensTheContextOnlyIfItIsGivenABudget) {
  const RoomyDevice roomy(device());
  const EditedCheckpoint model = headers_of_the_27b();
  for (const size_t gib : {22, 80}) {
    EngineOptions options{.lanes = 16, .device_memory = gib << 30};
    const MemoryPlan bare = plan_memory(roomy, model, options);
    options.cache.on = true;
    const MemoryPlan unasked = plan_memory(roomy, model, options);
    EXPECT_EQ(unasked.capacity.context, bare.capacity.context);
    EXPECT_EQ(unasked.cache.cells > 40, gib == 80);
    EXPECT_LE(unasked.total_bytes(), options.device_memory);

    options.cache.device_bytes = size_t{2} << 30;
    const MemoryPlan asked = plan_memory(roomy, model, options);
    EXPECT_EQ(asked.cache.cells, 6);  // of 154 MiB, in half the budget
    EXPECT_EQ(asked.capacity.context < bare.capacity.context, gib == 22);
    EXPECT_LE(asked.total_bytes(), options.device_memory);

    options.cache.device_bytes = size_t{200} << 30;
    EXPECT_THAT([&] { plan_memory(roomy, model, options); }, fails_with("less --cache-memory"));
  }
}

LOCKSTEP_ON_EVERY_TARGET(PlanTest);

}  // namespace
}  // namespace lockstep::testing
