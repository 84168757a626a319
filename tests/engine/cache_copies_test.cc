// The prefix cache's copies out of the device run beside the steps, and no step overtakes one.
#include <atomic>
#include <condition_variable>
#include <future>
#include <mutex>
#include <set>
#include <thread>

#include "engine/cache_support.h"
#include "engine/wrappers.h"

namespace lockstep::testing {
namespace {

using namespace std::chrono_literals;

// Makes each copy out of a page or a cell late, and notes its thread.
class LateDevice : public WrappedDevice {
 public:
  using WrappedDevice::WrappedDevice;

  std::unique_ptr<Backend> open(const Capacity& capacity) override {
    return std::make_unique<LateBackend>(WrappedDevice::open(capacity), *this);
  }

  std::function<void(int32_t)> before_page = [](int32_t) {};
  std::function<void()> before_cell = [] {};
  std::atomic<int> here = 0, elsewhere = 0, restored = 0;

 private:
  void delay() {
    ++(std::this_thread::get_id() == thread_ ? here : elsewhere);
    std::this_thread::sleep_for(3ms);
  }

  struct Pages : Attention, KvCache {
    Pages(std::unique_ptr<Attention> op, LateDevice& owner) : inner(std::move(op)), late(owner) {}
    std::string_view route() const override { return inner->route(); }
    void run(const Step& step, const Rows& in, Operand& out) override { inner->run(step, in, out); }
    void store(const Step& step, const Rows& in) override { inner->store(step, in); }
    void save_page(int32_t page, std::span<std::byte> to) const override {
      late.before_page(page);
      late.delay();
      cache_of(*inner).save_page(page, to);
    }
    void restore_page(int32_t page, std::span<const std::byte> from) override {
      ++late.restored;
      cache_of(*inner).restore_page(page, from);
    }

    std::unique_ptr<Attention> inner;
    LateDevice& late;
  };

  struct Cells : Store {
    Cells(std::unique_ptr<Store> store, LateDevice& owner) : inner(std::move(store)), late(owner) {}
    Region region() const override { return inner->region(); }
    void copy(std::span<std::byte> to, std::span<const std::byte> from) override {
      if (from.data() >= region().data() && from.data() < region().data() + region().size()) {
        late.before_cell();
        late.delay();
      }
      inner->copy(to, from);
    }

    std::unique_ptr<Store> inner;
    LateDevice& late;
  };

  struct LateBackend : WrappedBackend {
    LateBackend(std::unique_ptr<Backend> inner, LateDevice& owner)
        : WrappedBackend(std::move(inner)), late(owner) {}
    std::unique_ptr<Attention> make_attention(const AttentionSpec& spec) override {
      return std::make_unique<Pages>(WrappedBackend::make_attention(spec), late);
    }
    std::unique_ptr<Store> make_store(size_t bytes) override {
      return std::make_unique<Cells>(WrappedBackend::make_store(bytes), late);
    }

    LateDevice& late;
  };

  std::thread::id thread_ = std::this_thread::get_id();
};

class CacheCopiesTest : public CacheFixture {
 protected:
  static constexpr int kPages = 8;
  static constexpr int kContext = kPages * kPageTokens;

  void SetUp() override {
    CacheFixture::SetUp();
    if (!IsSkipped()) late.emplace(device());
  }

  // The pool holds one context.
  EngineOptions tight(int cells) {
    const MemoryPlan unit = sizes();
    return {.lanes = 2,
            .context = kContext,
            .step_rows = kPageTokens,
            .kv_memory = kPages * unit.kv_bytes,
            .swap_memory = kPages * unit.kv_bytes,
            .cache = {.on = true,
                      .device_bytes = 2 * cells * unit.cache.checkpoint_bytes,
                      .host_bytes = 1 << 28}};
  }
  Request filling(int pages) { return asking(random_tokens(random, pages * kPageTokens + 1)); }

  void expect_hit(Engine& engine, const Request& request, CacheTier tier) {
    const auto warm = complete(engine, request);
    Engine plain(device(), model, {.context = kContext});
    EXPECT_EQ(warm->cache.reused, request.prompt.size() - 1);
    EXPECT_EQ(warm->cache.tier, tier);
    EXPECT_TRUE(warm->reply == complete(plain, request)->reply);
  }

  std::optional<LateDevice> late;
};

TEST_P(CacheCopiesTest, CheckpointsLeaveOnAnotherThread) {
  Engine engine(*late, model, tight(2));
  Request request = filling(kPages - 1);
  for (int page = 1; page < kPages; ++page) request.cache.anchors.push_back(page * kPageTokens + 1);
  complete(engine, request);
  EXPECT_EQ(late->here, 0);
  EXPECT_GT(late->elsewhere, 0);

  Engine plain(device(), model, {.context = kContext});
  for (int page = kPages - 1; page > 0; --page) {
    const Request shorter = asking(edited(request.prompt, page * kPageTokens + 1, {}));
    const auto warm = complete(engine, shorter);
    EXPECT_EQ(warm->cache.reused, page * kPageTokens);
    EXPECT_TRUE(warm->reply == complete(plain, shorter)->reply);
  }
}

TEST_P(CacheCopiesTest, ARunOfTurnsDoesNotWaitForCheckpointsToLeave) {
  constexpr int kCells = 24, kTurns = 6;
  std::promise<void> answered;
  std::atomic<size_t> copies = 0, allowed = SIZE_MAX;
  std::atomic<bool> stuck = false;
  late->before_cell = [&, end = answered.get_future().share(), own = std::this_thread::get_id()] {
    if (stuck || std::this_thread::get_id() == own || ++copies <= allowed) return;
    stuck = end.wait_for(60s) == std::future_status::timeout;
  };
  EngineOptions options = tight(kCells);
  options.kv_memory *= 8;
  Engine engine(*late, model, options);
  for (int i = 0; i < kCells; ++i) complete(engine, filling(1));
  do_chores(engine);
  const size_t on_host = engine.stats().cache.bytes[1];
  allowed = on_host / sizes().cache.checkpoint_bytes;

  const Request whole = filling(kTurns);
  for (int turn = 1; turn <= kTurns; ++turn) {
    complete(engine, asking(edited(whole.prompt, turn * kPageTokens + 1, {})));
    do_chores(engine);
  }
  answered.set_value();
  EXPECT_FALSE(stuck);
  EXPECT_GT(engine.stats().cache.bytes[1], on_host);
}

// Holds back the copy of the n-th page until `steps_before(n)` steps have begun.
class Gate : public WatchedDevice {
 public:
  Gate(LateDevice& late, const std::function<size_t(size_t)>& steps_before)
      : WatchedDevice(late, [this] { note_step(); }) {
    late.before_page = [this, steps_before](int32_t page) {
      std::unique_lock lock(mutex_);
      pages.insert(page);
      const auto due = [&] { return steps >= steps_before(pages.size()); };
      stuck = stuck || !stepped_.wait_for(lock, 60s, due);
    };
  }

  size_t steps = 0;
  std::set<int32_t> pages;
  bool stuck = false;

 private:
  void note_step() {
    const std::lock_guard lock(mutex_);
    ++steps;
    stepped_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable stepped_;
};

TEST_P(CacheCopiesTest, AStepWaitsOnlyForThePagesThatItWrites) {
  Gate gate(*late, [](size_t page) { return page; });
  EngineOptions options = tight(16);
  options.lanes = 1;  // so that a step has no more rows than a page
  Engine engine(gate, model, options);
  const Request first = filling(kPages - 1), second = filling(kPages - 1);
  complete(engine, first);
  gate.steps = 0;
  complete(engine, second);
  EXPECT_FALSE(gate.stuck);
  EXPECT_EQ(gate.pages.size(), kPages - 1);
  EXPECT_EQ(late->here, 0);
  expect_hit(engine, first, CacheTier::kHost);
  expect_hit(engine, second, CacheTier::kHost);
}

TEST_P(CacheCopiesTest, AReplyDoesNotWaitForThePagesThatAPromptDisplaces) {
  Gate gate(*late, [](size_t page) { return page < 5 ? 0 : 3; });
  Engine engine(gate, model, tight(16));
  complete(engine, filling(kPages - 1));
  submit(engine, asking(random_tokens(random, kPageTokens - 2), 4));
  engine.step();
  gate.steps = 0;
  // In its third step the prompt is at its own third page, and the reply needs a new one.
  complete(engine, filling(kPages - 3));
  EXPECT_FALSE(gate.stuck);
  EXPECT_EQ(gate.pages.size(), kPages - 1);
}

TEST_P(CacheCopiesTest, APromptThatTakesTheLastFreePagesMakesRoomForTheNext) {
  const size_t page = sizes().kv_bytes;
  EngineOptions options = tight(128);
  options.kv_memory = (4 * (kPages - 1) + kPages) * page;
  Engine engine(*late, model, options);
  for (int i = 0; i < 4; ++i) complete(engine, filling(kPages - 1));
  EXPECT_EQ(engine.stats().cache.bytes[1], 0);
  complete(engine, filling(kPages - 1));
  EXPECT_EQ(engine.stats().cache.bytes[1], options.kv_memory / 6);
  EXPECT_EQ(late->here, 0);
}

// It comes back in slices, and until it starts its pages are the oldest idle ones.
TEST_P(CacheCopiesTest, APromptLeavesThePagesOfAHitThatIsOnItsWay) {
  const auto restored_beside = [&](int prompts) {
    EngineOptions options = tight(128);
    options.kv_memory *= 3;
    Engine engine(*late, model, options);
    const Request hit = filling(kPages - 1);
    complete(engine, hit);
    for (int i = 0; i < 5; ++i) complete(engine, filling(kPages - 1));
    late->restored = 0;
    for (int i = 0; i < prompts; ++i) submit(engine, filling(kPages - 1));
    expect_hit(engine, hit, CacheTier::kHost);
    return late->restored.load();
  };
  EXPECT_EQ(restored_beside(1), restored_beside(0));
}

// Both leave at once, so one of them can come back to places that are free before it has left.
TEST_P(CacheCopiesTest, AHitWaitsForPagesThatAreStillLeaving) {
  for (const int asked : {0, 1}) {
    Engine engine(*late, model, tight(0));
    const std::array requests{filling(3), filling(3)};
    for (const Request& request : requests) submit(engine, asking(request.prompt, 50));
    for (int i = 0; i < 12; ++i) engine.step();
    engine.cancel_all();
    expect_hit(engine, requests[asked], CacheTier::kHost);
  }
}

TEST_P(CacheCopiesTest, AHitWaitsForACheckpointThatIsStillLeaving) {
  Engine engine(*late, model, tight(4));
  const Request first = filling(1);
  complete(engine, first);
  for (int i = 0; i < 3; ++i) complete(engine, asking(filling(1).prompt, 0));
  expect_hit(engine, first, CacheTier::kHost);
}

// The older one's pages leave as it ends, and the younger one's come back into their places.
TEST_P(CacheCopiesTest, SwappedPagesWaitForTheirPlaces) {
  Engine engine(*late, model, tight(0));
  const Request older = filling(3);
  complete_all(engine, std::vector{asking(older.prompt, 4 * kPageTokens),
                                   asking(filling(2).prompt, 4 * kPageTokens)});
  EXPECT_GT(engine.stats().total_pages_swapped_out, 0);
  expect_hit(engine, older, CacheTier::kHost);
}

TEST_P(CacheCopiesTest, EntriesGoToTheDiskFromWhereverTheyLieWhileOthersTakeTheirPlace) {
  const std::array requests{filling(kPages - 1), filling(kPages - 1), filling(3)};
  for (const int cells : {16, 1, 0}) {
    EngineOptions options = tight(cells);
    options.cache.folder = fmt::format("{}/{}", folder.path(), cells);
    options.cache.disk_bytes = 1 << 30;
    {
      Engine engine(*late, model, options);
      complete_all(engine, requests);
      engine.flush_cache();
    }
    EXPECT_EQ(late->here, 0);
    Engine restarted(device(), model, options);
    for (const Request& request : requests) expect_hit(restarted, request, CacheTier::kDisk);
  }
}

TEST_P(CacheCopiesTest, ACopyThatFailsIsNeverServed) {
  late->before_page = [](int32_t) { fail("the card fell off the bus"); };
  EngineOptions options = tight(16);
  options.cache.folder = folder.path();
  options.cache.disk_bytes = 1 << 30;
  const Request request = filling(kPages - 1);
  {
    Engine engine(*late, model, options);
    complete(engine, request);
    engine.flush_cache();
    submit(engine, filling(kPages - 1));
    EXPECT_THAT([&] { drain(engine); }, fails_with("fell off the bus"));
  }
  Engine restarted(device(), model, options);
  EXPECT_EQ(complete(restarted, request)->cache.reused, 0);
}

LOCKSTEP_ON_EVERY_TARGET(CacheCopiesTest);

}  // namespace
}  // namespace lockstep::testing
