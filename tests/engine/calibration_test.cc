// tests/cli/test_calibration.py compares the statistics with those of `transformers`.
#include "engine/calibration/calibration.h"

#include <cmath>

#include "backends/cpu/device.h"
#include "engine/support.h"
#include "formats/codec.h"
#include "formats/contents.h"
#include "support/targets.h"

namespace lockstep::testing {
namespace {

using ::testing::ElementsAre;

constexpr int kWindow = 80;

std::vector<Token> text(int count = kWindow + 21) {
  Random random(1);
  return random_tokens(random, count);
}

InputStatistics on_cpu(const Checkpoint& model, std::span<const Token> tokens,
                       const CalibrationOptions& options = {.window = kWindow}) {
  return calibrate(model, tokens, *cpu::open_device({}), options);
}

// The pocket model with one value changed.
std::unique_ptr<Checkpoint> pocket_with(const std::string& name, size_t index, float value) {
  auto model = std::make_unique<EditedCheckpoint>(pocket_folder());
  const Tensor tensor = model->read(name);
  std::vector<float> values = decode(tensor);
  values.at(index) = value;
  const auto bytes = std::as_bytes(std::span(values));
  model->replace(name, make_tensor({DType::kF32, tensor.rows, tensor.columns},
                                   std::vector(bytes.begin(), bytes.end())));
  return model;
}

class CalibrationTest : public DeviceTest {};

TEST_P(CalibrationTest, AgreesWithTheCpuAndDoesNotDependOnThreads) {
  const auto model = pocket_folder();
  const auto with = [&](int threads) {
    return calibrate(*model, text(), *open_device({.threads = threads}), {.window = kWindow});
  };
  const InputStatistics one = with(1);
  const InputStatistics three = with(3);
  const InputStatistics expected = on_cpu(*model, text());
  ASSERT_EQ(one.size(), expected.size());
  for (const auto& [name, means] : expected) {
    EXPECT_TRUE(same_bits(one.at(name), three.at(name))) << name;
    EXPECT_LT(relative_error(one.at(name), std::vector<double>(means.begin(), means.end())), 0.01)
        << name;
  }
}

TEST_P(CalibrationTest, NamesWhatGivesActivationsThatAreNotFinite) {
  const std::vector<Token> tokens = text(kMinCalibrationTokens);
  const auto with_nan_in = [&](const std::string& name, size_t index = 0) {
    return [&, model = std::shared_ptr(pocket_with(name, index, NAN))] {
      calibrate(*model, tokens, device());
    };
  };
  EXPECT_THAT(with_nan_in("blk.0.ffn_down.weight"), fails_with("layer 0 gives activations"));
  EXPECT_THAT(with_nan_in("blk.1.attn_gate.weight"), fails_with("layer 1 gives activations"));
  EXPECT_THAT(with_nan_in("blk.4.nextn.eh_proj.weight"), fails_with("the MTP head gives"));
  EXPECT_THAT(with_nan_in("token_embd.weight", size_t{256} * tokens[5]),
              fails_with("token_embd.weight gives"));
}

LOCKSTEP_ON_EVERY_TARGET(CalibrationTest);

TEST(Calibration, AnMtpHeadMayHaveItsOwnTableAndHead) {
  const auto plain = pocket_folder();
  const std::vector<Token> tokens = text(kMinCalibrationTokens);
  const InputStatistics shared = on_cpu(*plain, tokens);

  const std::string table = "blk.4.nextn.embed_tokens.weight";
  const std::string head = "blk.4.nextn.shared_head_head.weight";
  EditedCheckpoint model(pocket_with("blk.4.nextn.shared_head_norm.weight", 7, 0));
  Random random(2);
  for (const auto& name : {table, head}) {
    model.replace(name, random_tensor(random, DType::kBF16, 2048, 256));
  }
  const InputStatistics own = on_cpu(model, tokens);
  EXPECT_EQ(own.size(), shared.size() + 1);
  EXPECT_EQ(own.at(head).at(7), 0);
  EXPECT_GT(own.at(head).at(8), 0);

  const std::string join = "blk.4.nextn.eh_proj.weight";
  EXPECT_NE(own.at(join).front(), shared.at(join).front());
  EXPECT_EQ(own.at(join).back(), shared.at(join).back());
}

TEST(Calibration, ALastWindowOfOneTokenIsLeftOut) {
  const auto model = pocket_folder();
  EXPECT_EQ(on_cpu(*model, text(kWindow + 1)), on_cpu(*model, text(kWindow)));
}

TEST(Calibration, ProgressCountsWindowsOfLayersAndMayStopTheWork) {
  std::vector<int64_t> heard;
  const auto progress = [&](int64_t done, int64_t total) {
    EXPECT_EQ(total, 2 * 5);
    heard.push_back(done);
    if (done == 3) fail("enough");
  };
  EXPECT_THAT([&] { on_cpu(*pocket_folder(), text(), {.window = kWindow, .progress = progress}); },
              fails_with("enough"));
  EXPECT_THAT(heard, ElementsAre(1, 2, 3));
}

TEST(Calibration, RefusesWhatItCannotRead) {
  const auto model = pocket_folder();
  const auto with = [&](const std::vector<Token>& tokens, const CalibrationOptions& options = {}) {
    return [&model, tokens, options] { on_cpu(*model, tokens, options); };
  };
  EXPECT_THAT(with({}), fails_with("too short"));
  EXPECT_THAT(with(text(63)), fails_with("at least 64 tokens, and has 63"));
  EXPECT_THAT(with(text(), {.window = 1}), fails_with("from 2 to 4096"));
  EXPECT_THAT(with(text(), {.max_tokens = 63}), fails_with("from 64 to 262144"));
  EXPECT_THAT(with(text(), {.max_tokens = 262145}), fails_with("from 64 to 262144"));
  EXPECT_THAT(with(std::vector<Token>(64, 2048)), fails_with("the token 2048"));
  EXPECT_THAT(with(text(), {.leading = -1}), fails_with("the token -1"));
  EXPECT_THAT([] { on_cpu(*pocket_dflash2(), text()); }, fails_with("never change a reply"));
}

}  // namespace
}  // namespace lockstep::testing
