// Models with experts against transformers, layer by layer. tests/support/family.py makes them.
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "base/mapped_file.h"
#include "models/model.h"
#include "support/targets.h"

namespace lockstep::testing {
namespace {

template <class T>
std::vector<T> read_array(const std::filesystem::path& path) {
  const MappedFile file(path);
  std::vector<T> values(file.text().size() / sizeof(T));
  std::memcpy(values.data(), file.text().data(), file.text().size());
  return values;
}

// The length of the difference, over that of what is wanted.
double relative_error(std::span<const float> got, std::span<const float> wanted) {
  double error = 0, size = 0;
  for (size_t i = 0; i < wanted.size(); ++i) {
    error += std::pow(got[i] - wanted[i], 2);
    size += std::pow(wanted[i], 2);
  }
  return std::sqrt(error / size);
}

class FamilyReferenceTest : public DeviceTest {
 protected:
  static constexpr int kPromptRows = 2 * kPageTokens;  // the others come one at a time, as a reply
  static constexpr double kTolerance = 0.005;

  void compare(const char* family) {
    const char* root = std::getenv("TEST_FAMILY");
    if (root == nullptr) GTEST_SKIP() << "TEST_FAMILY names no folder of models";
    const std::filesystem::path folder = std::filesystem::path(root) / family;
    const auto tokens = read_array<Token>(folder / "tokens.i32");
    const auto states = read_array<float>(folder / "states.f32");
    const auto logits = read_array<float>(folder / "logits.f32");

    const Capacity capacity{
        .rows = kPageTokens, .outputs = kPageTokens, .slots = 1, .context = 192, .pages = 3};
    const auto backend = device().open(capacity);
    Model model(*backend, capacity, *Checkpoint::open(folder), KvFormat::kF16);
    std::vector<int> layers(model.config().layers.size());
    std::iota(layers.begin(), layers.end(), 0);
    const Operand& tapped = model.tap(*backend, layers);
    const auto program = backend->make_program([&](const Step& step) { model.forward(step); });

    const size_t width = model.config().width, vocabulary = model.config().vocabulary;
    const std::array<int32_t, 3> pages{2, 0, 1};
    ASSERT_GT(tokens.size(), kPromptRows);
    double worst = 0;
    const auto error = [&](std::span<const float> got, size_t index, std::span<const float> wanted,
                           size_t first, size_t size) {
      const double each = relative_error(got.subspan(index * size, size),
                                         wanted.subspan((first + index) * size, size));
      worst = std::max(worst, each);
      return each;
    };
    for (int position = 0; position < std::ssize(tokens);) {
      const bool replying = position >= kPromptRows;
      const int rows = replying ? 1 : kPageTokens;
      Step step{.tokens{tokens.begin() + position, tokens.begin() + position + rows},
                .lanes{{.position = position, .rows = rows, .pages = pages, .replying = replying}}};
      for (int row = 0; row < rows; ++row) step.outputs.push_back({row, 0, position + row + 1, 0});
      program->run(step);

      const std::vector<float> got_states = tapped.read(rows);
      const std::vector<float> got_logits = model.logits().read(rows);
      for (int row = 0; row < rows; ++row) {
        for (const int layer : layers) {
          ASSERT_LT(error(got_states, row * layers.size() + layer, states, position * layers.size(),
                          width),
                    kTolerance)
              << "after layer " << layer << ", at position " << position + row;
        }
        ASSERT_LT(error(got_logits, row, logits, position, vocabulary), kTolerance)
            << "the logits at position " << position + row;
      }
      position += rows;
    }
    RecordProperty("largest_error", std::to_string(worst));
  }
};

TEST_P(FamilyReferenceTest, MixtureOfExperts) { compare("qwen3_5_moe"); }
TEST_P(FamilyReferenceTest, FlashNext) { compare("qwen4_exp"); }

LOCKSTEP_ON_EVERY_TARGET(FamilyReferenceTest);

}  // namespace
}  // namespace lockstep::testing
