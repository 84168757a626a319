// Warm equals cold, bit for bit, whatever is shared, edited, evicted or cancelled, and across
// restarts. These tests also run under the sanitizers.
#include <future>

#include "engine/cache_support.h"
#include "engine/runner.h"

namespace lockstep::testing {
namespace {

constexpr int kContext = 7 * kPageTokens;

struct Case {
  Request request;
  std::shared_ptr<const Recording> cold;
};

// A drafter, the device's cells, the pool's pages, and the checkpoints that the host and the disk
// hold.
using Tiers = std::tuple<DraftOptions, int, int, int, int>;

class CacheTrafficTest : public CacheFixture {
 protected:
  // Each prompt repeats an earlier one, edits it, or goes on from its reply. Many part at the grid.
  std::vector<Case> make_cases(size_t count) {
    Engine engine(device(), model, {.context = kContext});
    std::vector<Case> cases;
    while (cases.size() < count) {
      std::vector<Token> prompt;
      if (cases.size() > 1) {
        const Case& earlier = cases[random() % cases.size()];
        prompt = edited(earlier.request.prompt, earlier.request.prompt.size(),
                        tokens_of(earlier.cold->reply));
        const size_t grid = random() % (prompt.size() / kPageTokens + 1) * kPageTokens;
        const std::array cuts{prompt.size(), earlier.request.prompt.size(), grid, grid + 1,
                              random() % prompt.size()};
        prompt.resize(std::min({cuts[random() % cuts.size()], prompt.size(), size_t{300}}));
      }
      const int more = prompt.empty() ? 130 : std::array{0, 1, 20, 70}[random() % 4];
      Request request = asking(edited(prompt, prompt.size(), random_tokens(random, more)),
                               random() % 4 == 0 ? 66 : 5);
      request.sampling.temperature = random() % 2 == 0 ? 0 : 0.9F;
      request.sampling.seed = random();
      request.sampling.repetition_penalty = 1.1F;
      request.score_prompt = random() % 8 == 0;
      request.cache.anchors = {static_cast<int>(random() % request.prompt.size())};
      cases.push_back({request, complete(engine, request)});
    }
    return cases;
  }

  static void expect_as_cold(const Recording& got, const Recording& cold) {
    if (got.finish == Finish::kCancelled) {
      EXPECT_TRUE(std::ranges::equal(got.reply, std::span(cold.reply).first(got.reply.size())));
      return;
    }
    EXPECT_EQ(got.finish, cold.finish) << got.cause;
    EXPECT_TRUE(got.reply == cold.reply) << "after a hit of " << got.cache.reused;
    EXPECT_TRUE(got.scored == cold.scored);
  }

  void run_traffic(Engine& engine, std::span<const Case> cases, const CacheOptions& budgets) {
    Heard heard;
    std::vector<Engine::RequestId> ids;
    bool loading = false;  // from the disk, which takes any number of calls
    while (heard.size() < cases.size() || !engine.idle()) {
      while (!loading && heard.size() < cases.size() && random() % (engine.idle() ? 3 : 12) == 0) {
        const Request& request = cases[heard.size()].request;
        ids.push_back(engine.submit(request, heard.emplace_back(std::make_shared<Recording>())));
      }
      const uint64_t steps = engine.stats().total_steps;
      engine.step();
      if (!loading && !ids.empty() && random() % 24 == 0) engine.cancel(ids.back());
      loading = !engine.idle() && engine.stats().total_steps == steps;
      const auto [on_device, on_host, on_disk] = engine.stats().cache.bytes;
      // The pages of a hit that is on its way are not yet a lane's.
      const bool may_be_loading = engine.idle() ? engine.has_chores() : engine.stats().queued > 0;
      EXPECT_TRUE(on_device <= *budgets.device_bytes || may_be_loading);
      EXPECT_LE(on_host, budgets.host_bytes);
      EXPECT_LE(on_disk, budgets.disk_bytes);
    }
    for (size_t i = 0; i < cases.size(); ++i) {
      SCOPED_TRACE(fmt::format("case {}", i));
      expect_as_cold(*heard[i], *cases[i].cold);
    }
    do_chores(engine);
    EXPECT_LE(engine.stats().cache.bytes[0], *budgets.device_bytes);
    EXPECT_EQ(engine.stats().pages_used + engine.stats().pages_swapped, 0);
  }

  void expect_warm_as_cold(std::initializer_list<Tiers> setups);
};

void CacheTrafficTest::expect_warm_as_cold(std::initializer_list<Tiers> setups) {
  std::vector<Case> cases = make_cases(14);
  std::array<uint64_t, kCacheTiers> hits{};
  uint64_t evicted = 0, reread = 0;
  for (const auto& [draft, cells, pages, host, disk] : setups) {
    SCOPED_TRACE(fmt::format("drafter {}", static_cast<int>(draft.kind)));
    const MemoryPlan unit = sizes(draft);
    const size_t each = unit.cache.checkpoint_bytes + 2 * unit.kv_bytes;
    const CacheOptions cache{.on = true,
                             .device_bytes = 2 * cells * unit.cache.checkpoint_bytes,
                             .host_bytes = host * each,
                             .folder = disk > 0 ? folder.path() : "",
                             .disk_bytes = disk * each,
                             .identity = fmt::format("{}", static_cast<int>(draft.kind))};
    for (int start = 0; start < (disk > 0 ? 2 : 1); ++start) {
      {
        Engine engine(device(), model,
                      {.lanes = 3,
                       .context = kContext,
                       .step_rows = kPageTokens * (1 + 2 * start),
                       .kv_memory = pages * unit.kv_bytes,
                       .swap_memory = 8 * unit.kv_bytes,
                       .draft = draft,
                       .cache = cache});
        run_traffic(engine, cases, cache);
        engine.flush_cache();
        const EngineStats stats = engine.stats();
        for (int tier = 0; tier < kCacheTiers; ++tier) hits[tier] += stats.cache.hits[tier];
        evicted += stats.cache.evicted_tokens;
        reread += stats.cache.reread_tokens;
      }
      EXPECT_LE(folder.bytes(), cache.disk_bytes);
      std::ranges::shuffle(cases, random);
    }
  }
  EXPECT_THAT(hits, ::testing::Each(::testing::Gt(2)));
  EXPECT_THAT((std::array{evicted, reread}), ::testing::Each(::testing::Gt(0)));
}

TEST_P(CacheTrafficTest, WarmEqualsColdThroughEveryTierWithEveryDrafter) {
  using enum DrafterKind;
  expect_warm_as_cold({{DraftOptions{}, 16, 40, 0, 0},
                       {{kLookup, nullptr, 4}, 0, 7, 4, 6},
                       {{kMtp, nullptr, 3, 2}, 1, 8, 2, 30},
                       {{kModel, &drafter, 4}, 2, 10, 8, 30}});
}

constexpr DraftOptions kLookups{DrafterKind::kLookup, nullptr, 4};

TEST_P(CacheTrafficTest, WarmEqualsColdWithExperts) {
  model = tiny_model(Family::kExperts);
  expect_warm_as_cold({{kLookups, 16, 40, 0, 0}, {kLookups, 0, 7, 4, 6}, {{}, 4, 8, 2, 30}});
}

TEST_P(CacheTrafficTest, WarmEqualsColdWithStreams) {
  model = tiny_model(Family::kStreams);
  expect_warm_as_cold({{kLookups, 16, 40, 0, 0}, {kLookups, 0, 7, 4, 6}, {{}, 4, 8, 2, 30}});
}

// Two replies outgrow the pool together, so the younger's pages leave it, the shared ones too.
TEST_P(CacheTrafficTest, SharedPagesSurviveSwapping) {
  const size_t page = sizes().kv_bytes;
  Request request = asking(random_tokens(random, 3 * kPageTokens - 1), 4 * kPageTokens);
  Engine plain(device(), model, {.context = kContext});
  const auto cold = complete(plain, request);
  Engine engine(device(), model,
                {.lanes = 2,
                 .context = kContext,
                 .kv_memory = 7 * page,
                 .swap_memory = 7 * page,
                 .cache = {.on = true, .device_bytes = 1 << 24, .host_bytes = 1 << 24}});
  const Heard heard = complete_all(engine, std::vector(2, request));
  for (const auto& each : heard) expect_as_cold(*each, *cold);
  EXPECT_EQ(heard[1]->cache.reused, 2 * kPageTokens);
  EXPECT_GT(engine.stats().total_pages_swapped_out, 2);
  request.max_tokens = 3;
  EXPECT_EQ(complete(engine, request)->reply[2], cold->reply[2]);
}

struct Awaited : Recording {
  void on_finish(Finish reason, int passes) override {
    Recording::on_finish(reason, passes);
    end.set_value();
  }

  std::promise<void> end;
};

TEST_P(CacheTrafficTest, ARunnerLeavesItsPromptsOnTheDisk) {
  const std::vector<Case> cases = make_cases(5);
  for (int start = 0; start < 2; ++start) {
    Engine engine(device(), model,
                  {.lanes = 2,
                   .context = kContext,
                   .cache = {.on = true, .folder = folder.path(), .disk_bytes = 1 << 30}});
    Runner runner(engine, {});
    for (const Case& each : cases) {
      const auto heard = std::make_shared<Awaited>();
      const std::future<void> ended = heard->end.get_future();
      runner.submit({{each.request, heard}});
      ended.wait();
      expect_as_cold(*heard, *each.cold);
      if (&each != cases.data()) continue;
      EXPECT_EQ(heard->cache.tier == CacheTier::kDisk, start == 1 && !each.request.score_prompt);
    }
  }
}

LOCKSTEP_ON_EVERY_TARGET(CacheTrafficTest);

}  // namespace
}  // namespace lockstep::testing
