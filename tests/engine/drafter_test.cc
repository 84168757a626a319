// The pocket model's drafters against the PyTorch modules that trained them. A drafter's mistake
// never changes a reply, so it shows nowhere else.
#include "models/drafter.h"

#include <bit>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/mapped_file.h"
#include "engine/support.h"
#include "formats/codec.h"
#include "formats/contents.h"
#include "support/targets.h"

namespace lockstep::testing {
namespace {

using Chain = std::vector<Token>;

constexpr const char* kDrafters[] = {"mtp", "dflash2", "dflash1"};

const nlohmann::json& reference() {
  static const auto file =
      nlohmann::json::parse(MappedFile(pocket() / "reference/cases.json").text());
  return file;
}

// Null for the MTP head.
std::unique_ptr<Checkpoint> open_drafter(const std::string& name, std::optional<DType> quant = {}) {
  return name == "mtp" ? nullptr : Checkpoint::open(pocket() / name, {.quant = quant});
}

// What a drafter made of one anchor.
struct Guess {
  int anchor = 0;
  std::vector<DraftLevel> levels;
  std::vector<float> logits;  // of every position, or of a serial drafter's last

  Chain chain() const {
    Chain tokens;
    tokens.reserve(levels.size());
    for (const DraftLevel& level : levels) tokens.push_back(level.tokens[level.chosen]);
    return tokens;
  }
};

// A finished sequence. Its tokens stand for the target's draws, so near-ties do not lead away.
struct Script {
  std::vector<Token> tokens;
  int prompt = 0;
  std::vector<Chain> chains;  // to verify in each round; without them, the drafter's own
  std::vector<Guess> guesses;

  int size() const { return static_cast<int>(tokens.size()); }
};

std::vector<Script> reference_scripts() {
  std::vector<Script> scripts;
  for (const nlohmann::json& each : reference().at("cases")) {
    Script& script = scripts.emplace_back();
    script.tokens = each.at("prompt_ids").get<Chain>();
    script.prompt = script.size();
    const auto reply = each.at("greedy_ids").get<Chain>();
    script.tokens.insert(script.tokens.end(), reply.begin(),
                         reply.begin() + each.at("answer_length").get<int>());
  }
  return scripts;
}

double tokens_per_round(const std::vector<Script>& scripts) {
  double tokens = 0, rounds = 0;
  for (const Script& script : scripts) {
    tokens += script.size() - script.prompt - 1;
    rounds += static_cast<double>(script.guesses.size());
  }
  return tokens / rounds;
}

// Plays scripts through a target, its sampler and a drafter, in chains of full width.
class Player {
 public:
  static constexpr int kLanes = 3;

  Player(Device& device, const Checkpoint& target, const Checkpoint* own)
      : source_{target, own, KvFormat::kF16},
        info_(describe_drafter(source_, device)),
        backend_(device.open(kCapacity)),
        model_(*backend_, kCapacity, target, source_.kv),
        sampler_(backend_->make_sampler({model_.config().vocabulary, kPocketTokens})),
        drafter_(load_drafter(source_, *backend_, kCapacity, model_, *sampler_)),
        program_(backend_->make_program([this](const Step& step) {
          model_.forward(step);
          sampler_->run(step, model_.logits());
          drafter_->commit(step);
          drafter_->draft(step);
        })),
        pages_(kCapacity.pages) {
    std::iota(pages_.rbegin(), pages_.rend(), 0);
  }

  // Each lane takes the next script when its own ends.
  std::vector<Script> play(std::vector<Script> scripts, int lanes = kLanes, int chunk = kChunk) {
    std::vector<Seat> seats;
    std::vector<int> free(lanes);
    std::iota(free.begin(), free.end(), 0);
    for (auto next = scripts.begin(); next != scripts.end() || !seats.empty();) {
      for (; next != scripts.end() && !free.empty(); ++next, free.pop_back()) {
        sampler_->start(free.back(), {.temperature = 0},
                        std::span(next->tokens).first(next->prompt), {});
        seats.push_back({&*next, free.back()});
      }
      run(seats, chunk);
      std::erase_if(seats, [&](const Seat& seat) {
        if (seat.done()) free.push_back(seat.slot);
        return seat.done();
      });
    }
    return scripts;
  }

  // Of the last step in which so many lanes all replied.
  int launches(int lanes) const { return launches_.at(lanes); }

 private:
  static constexpr int kChunk = 128;
  static constexpr int kPagesEach = 17;
  static constexpr Capacity kCapacity{.rows = kLanes * kChunk,
                                      .outputs = kLanes * kMaxTreeRows,
                                      .slots = kLanes,
                                      .context = kPagesEach * kPageTokens,
                                      .pages = kLanes * kPagesEach,
                                      .drafts = kMaxDrafts};

  struct Seat {
    Script* script = nullptr;
    int slot = 0;
    int position = 0;
    RowSet accepted = 0;

    bool done() const { return position >= script->size() - 1; }
  };

  void add_chunk(const Seat& seat, int chunk, Step& step) const {
    const Script& script = *seat.script;
    Lane& lane = step.lanes.back();
    const int end = std::min(seat.position + chunk, script.prompt);
    step.tokens.insert(step.tokens.end(), &script.tokens[seat.position], &script.tokens[end]);
    lane.looks_ahead = end == script.prompt;
    if (lane.looks_ahead) {
      step.outputs.push_back({step.rows() - 1, seat.slot, end});
    } else {
      lane.next = script.tokens[end];
    }
  }

  void add_chain(const Seat& seat, Step& step) const {
    const Script& script = *seat.script;
    Lane& lane = step.lanes.back();
    lane.replying = lane.looks_ahead = true;
    lane.accepted = seat.accepted;
    Chain rows = script.chains.empty() ? script.guesses.back().chain()
                                       : script.chains.at(script.guesses.size() - 1);
    rows.insert(rows.begin(), script.tokens[seat.position]);
    int position = seat.position;
    for (const Token token : rows) {
      const Token drawn = ++position < script.size() ? script.tokens[position] : 0;
      step.outputs.push_back({step.rows(), seat.slot, position, drawn});
      step.tokens.push_back(token);
    }
  }

  Step plan(const std::vector<Seat>& seats, int chunk) const {
    Step step;
    for (const Seat& seat : seats) {
      Lane& lane = step.lanes.emplace_back();
      lane.slot = seat.slot;
      lane.position = seat.position;
      lane.first_row = step.rows();
      lane.pages = std::span(pages_).subspan(size_t{kPagesEach} * seat.slot, kPagesEach);
      if (seat.position < seat.script->prompt) {
        add_chunk(seat, chunk, step);
      } else {
        add_chain(seat, step);
      }
      lane.rows = step.rows() - lane.first_row;
      if (lane.looks_ahead) step.lookahead = info_.lookahead;
    }
    return step;
  }

  void run(std::vector<Seat>& seats, int chunk) {
    std::ranges::partition(seats,
                           [](const Seat& seat) { return seat.position >= seat.script->prompt; });
    const Step step = plan(seats, chunk);
    program_->run(step);
    if (std::ranges::all_of(step.lanes, &Lane::replying)) {
      launches_[static_cast<int>(seats.size())] = backend_->launches();
    }
    int looked = 0;
    for (size_t i = 0; i < seats.size(); ++i) {
      Seat& seat = seats[i];
      const Lane& lane = step.lanes[i];
      seat.accepted = lane.replying ? sampler_->verdicts()[i].accepted : 0;
      seat.position += lane.replying ? 1 + std::popcount(seat.accepted) : lane.rows;
      if (!lane.looks_ahead) continue;
      if (!seat.done()) {
        EXPECT_EQ(sampler_->draws()[sampler_->verdicts()[i].output].token,
                  seat.script->tokens[seat.position]);
        seat.script->guesses.push_back(guess(looked, seat.position));
      }
      ++looked;
    }
  }

  Guess guess(int n, int anchor) const {
    const auto levels = drafter_->levels(n).first(info_.lookahead);
    const int rows = info_.serial ? 1 : info_.lookahead;
    const std::vector<float> logits = model_.logits().read((n + 1) * rows);
    const auto own = std::span(logits).last(static_cast<size_t>(rows) * model_.config().vocabulary);
    return {anchor, {levels.begin(), levels.end()}, {own.begin(), own.end()}};
  }

  DrafterSource source_;
  DrafterInfo info_;
  std::unique_ptr<Backend> backend_;
  Model model_;
  std::unique_ptr<Sampler> sampler_;
  std::unique_ptr<Drafter> drafter_;
  std::unique_ptr<Program> program_;
  std::vector<int32_t> pages_;
  std::map<int, int> launches_;
};

class DrafterTest : public DeviceTest {
 protected:
  static constexpr const char* kSlow =
      "the projections' own tests cover these types on this target";
  static bool slow() { return GetParam().portable && !GetParam().cuda; }

  // Verifying the reference's chains leads through the reference's anchors.
  static int compare_rounds(Player& player, const std::string& name) {
    const nlohmann::json& cases = reference().at("cases");
    std::vector<Script> scripts = reference_scripts();
    for (size_t i = 0; i < scripts.size(); ++i)
      cases[i].at(name).at("drafts").get_to(scripts[i].chains);
    scripts = player.play(std::move(scripts));

    int compared = 0;
    for (size_t i = 0; i < scripts.size(); ++i) {
      const nlohmann::json& rounds = cases[i].at(name);
      EXPECT_EQ(scripts[i].guesses.size(), scripts[i].chains.size());
      for (size_t round = 0; round < scripts[i].guesses.size(); ++round) {
        SCOPED_TRACE(fmt::format("{}, round {}", cases[i].at("name").get<std::string>(), round));
        const Guess& guess = scripts[i].guesses[round];
        EXPECT_EQ(guess.anchor, rounds.at("anchor_positions").at(round).get<int>());
        if (rounds.at("smallest_margins").at(round).get<double>() <= 0.1) continue;
        EXPECT_EQ(guess.chain(), scripts[i].chains[round]);
        ++compared;
      }
    }
    return compared;
  }

  static void expect_acceptance(Player& player, const std::string& name, double tolerance) {
    const double wanted = reference().at("tokens_per_round").at(name).at("correct");
    const double measured = tokens_per_round(player.play(reference_scripts()));
    fmt::print("{}: {:.3f} tokens a round, and the reference {:.3f}\n", name, measured, wanted);
    EXPECT_NEAR(measured, wanted, tolerance * wanted);
  }

  void expect_reference(const std::string& name, int clear_rounds) {
    const auto own = open_drafter(name);
    Player player(device(), *target_, own.get());
    const int compared = compare_rounds(player, name);
    fmt::print("{}: {} rounds compared\n", name, compared);
    EXPECT_EQ(compared, clear_rounds);
    expect_acceptance(player, name, 0.03);
  }

  // Three unlike prompts, one of them longer than the sliding windows, with short replies.
  static std::vector<Script> three_scripts() {
    const std::vector<Script> all = reference_scripts();
    std::vector<Script> scripts{all[0], all[1], all[7]};
    for (Script& script : scripts)
      script.tokens.resize(std::min(script.size(), script.prompt + 40));
    return scripts;
  }

  static void expect_same_guesses(const Script& actual, const Script& expected) {
    ASSERT_EQ(actual.guesses.size(), expected.guesses.size());
    for (size_t round = 0; round < actual.guesses.size(); ++round) {
      const Guess& guess = actual.guesses[round];
      SCOPED_TRACE(fmt::format("prompt of {}, anchor {}", actual.prompt, guess.anchor));
      ASSERT_TRUE(guess.logits == expected.guesses[round].logits);
      ASSERT_TRUE(guess.levels == expected.guesses[round].levels);
    }
  }

  std::unique_ptr<Checkpoint> target_ = pocket_folder();
};

TEST_P(DrafterTest, MtpProposesWhatTheReferenceDoes) { expect_reference("mtp", 149); }
TEST_P(DrafterTest, Dflash2ProposesWhatTheReferenceDoes) { expect_reference("dflash2", 90); }
TEST_P(DrafterTest, Dflash1ProposesWhatTheReferenceDoes) { expect_reference("dflash1", 37); }

TEST_P(DrafterTest, QuantisedDraftersAcceptNearlyAsMuch) {
  if (slow()) GTEST_SKIP() << kSlow;
  for (const char* name : {"dflash2", "dflash1"}) {
    const auto own = open_drafter(name, DType::kQ8_0);
    Player player(device(), *target_, own.get());
    expect_acceptance(player, name, 0.03);
  }
}

// As in the usual quantised files, where v is wider than k.
TEST_P(DrafterTest, ContextMatricesMayDifferInType) {
  if (slow()) GTEST_SKIP() << kSlow;
  EditedCheckpoint mixed(open_drafter("dflash2"));
  mixed.replace("blk.0.attn_k.weight",
                open_drafter("dflash2", DType::kIQ4_XS)->read("blk.0.attn_k.weight"));
  Player player(device(), *target_, &mixed);
  expect_acceptance(player, "dflash2", 0.03);
}

TEST_P(DrafterTest, ALaneGuessesTheSameBitsAloneAndBesideOthers) {
  for (const char* name : kDrafters) {
    SCOPED_TRACE(name);
    const auto own = open_drafter(name);
    Player player(device(), *target_, own.get());
    const std::vector<Script> together = player.play(three_scripts());
    const std::vector<Script> alone = player.play(three_scripts(), 1, kPageTokens);
    for (size_t i = 0; i < alone.size(); ++i) expect_same_guesses(together[i], alone[i]);
    EXPECT_LE(player.launches(Player::kLanes), player.launches(1));
  }
}

TEST_P(DrafterTest, AnMtpHeadMayBringItsOwnTables) {
  const std::vector<Script> script{three_scripts()[0]};
  const auto play_with = [&](const char* name, float factor) {
    const Tensor table = target_->read("token_embd.weight");
    std::vector<float> values = decode(table);
    for (float& value : values) value *= factor;
    EditedCheckpoint edited(pocket_folder());
    edited.replace(fmt::format("blk.4.nextn.{}.weight", name),
                   make_tensor({DType::kF32, table.rows, table.columns}, std::move(values)));
    return Player(device(), edited, nullptr).play(script)[0].guesses.size();
  };
  const size_t rounds = Player(device(), *target_, nullptr).play(script)[0].guesses.size();
  for (const char* name : {"embed_tokens", "shared_head_head"}) {
    EXPECT_NEAR(play_with(name, 1), rounds, 1) << name;
    EXPECT_GT(play_with(name, -1), rounds + 10) << name;
  }
}

TEST_P(DrafterTest, IsDescribedFromItsHeaders) {
  const auto describe = [&](const char* name) {
    const DrafterInfo info = describe_drafter({*target_, open_drafter(name).get()}, device());
    return std::tuple(info.name, info.lookahead, info.serial, info.footprint.per_page);
  };
  EXPECT_EQ(describe("mtp"), std::tuple("MTP", 3, true, kPocketPageBytes));
  EXPECT_EQ(describe("dflash2"), std::tuple("DFlash2", 7, false, 0));
  EXPECT_EQ(describe("dflash1"), std::tuple("DFlash", 15, false, 0));
}

TEST_P(DrafterTest, AnIncompleteMtpHeadIsNone) {
  EditedCheckpoint edited(pocket_gguf());
  EXPECT_TRUE(has_mtp_head(edited));
  const auto describe = [&] { describe_drafter({edited}, device()); };
  edited.infos.at("blk.4.nextn.eh_proj.weight").columns /= 2;
  EXPECT_THAT(describe, fails_with("blk.4.nextn.eh_proj.weight is 256 x 256"));
  edited.infos.erase("blk.4.ffn_up.weight");
  EXPECT_FALSE(has_mtp_head(edited));
  EXPECT_THAT(describe, fails_with("has no MTP head"));
}

TEST_P(DrafterTest, ASettingThatDoesNotFitIsRefusedWithTheReason) {
  using List = std::vector<int64_t>;
  std::vector<std::tuple<std::string, Metadata::Value, std::string>> wrong{
      {"dflash.embedding_length", int64_t{512}, "width is 512, but this one's is 256"},
      {"dflash.vocab_size", int64_t{4096}, "vocabulary is 4096, but this one's is 2048"},
      {"dflash.num_target_layers", int64_t{64}, "layers is 64, but this one's is 4"},
      {"dflash.target_layers", List{1, 2, 5}, "after 5 layers"},
      {"dflash.target_layers", List{0, 1, 2}, "after 0 layers"},
      {"dflash.target_layers", List{1, 2, 2}, "holds 2 twice"},
      {"dflash.target_layers", List{1, 2}, "fc.weight is 256 x 768"},
      {"dflash.target_layers", List{}, "has 0 entries"},
      {"tokenizer.ggml.mask_token_id", int64_t{2048}, "mask token is 2048"},
      {"tokenizer.ggml.mask_token_id", int64_t{-1}, "mask token is -1"},
      {"dflash.attention.sliding_window_pattern", List{1}, "1 entries for 2 layers"},
      {"dflash.conv_group_size", int64_t{24}, "a multiple of 24"},
      {"dflash.rope.scaling.type", std::string("yarn"), "yarn"},
      {"dflash.rope.scaling.factor", 64.0, "rope.scaling"},
      {"dflash.embedding_scale", 2.0, "embedding_scale"},
  };
  for (const char* key :
       {"block_count", "block_size", "attention.sliding_window", "logit_scale", "conv_kernel_size",
        "conv_group_size", "selector_rank", "selector_top_k"}) {
    for (const int64_t value : {0L, -1L, (1L << 60) + 16}) {
      wrong.emplace_back(std::string("dflash.") + key, value, key);
    }
  }
  EditedCheckpoint edited(open_drafter("dflash2"));
  const auto describe = [&] { describe_drafter({*target_, &edited}, device()); };
  for (const auto& [key, value, reason] : wrong) {
    edited.keys = edited.source->metadata();
    edited.keys.set(key, value);
    EXPECT_THAT(describe, fails_with(reason)) << key;
  }
}

TEST_P(DrafterTest, ATensorThatIsMissingMisshapenOrUnknownIsNamed) {
  EditedCheckpoint edited(open_drafter("dflash2"));
  const auto describe = [&] { describe_drafter({*target_, &edited}, device()); };
  for (const auto& [name, info] : edited.source->tensors()) {
    edited.infos.erase(name);
    // Without this one it is a drafter of the first version, with tensors to spare.
    EXPECT_THAT(describe, fails_with(name == "selector_hidden.weight" ? "conv_base" : name));
    edited.infos[name] = {info.type, 2 * info.rows, info.columns};
    EXPECT_THAT(describe, fails_with(name));
    edited.infos[name] = info;
  }
  for (const char* name : {"markov_w1.weight", "d2t", "blk.0.attn_sinks.weight"}) {
    edited.infos[name] = {DType::kF32, 1, 4};
    EXPECT_THAT(describe, fails_with(name));
    edited.infos.erase(name);
  }
}

TEST_P(DrafterTest, AModelAndADrafterCannotChangePlaces) {
  EXPECT_THAT([&] { read_config(*open_drafter("dflash1")); }, fails_with("is a DFlash drafter"));
  const auto describe = [&] { describe_drafter({*target_, target_.get()}, device()); };
  EXPECT_THAT(describe, fails_with("a qwen35 model, not a DFlash"));
}

LOCKSTEP_ON_EVERY_TARGET(DrafterTest);

}  // namespace
}  // namespace lockstep::testing
