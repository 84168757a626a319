// The pocket model against what transformers and llama.cpp make of it.
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/mapped_file.h"
#include "engine/support.h"
#include "support/targets.h"
#include "text/tokenizer.h"

namespace lockstep::testing {
namespace {

class ReferenceTest : public DeviceTest {};

// A smaller lead may go to the runner-up through rounding alone.
int tokens_before_a_near_tie(const std::vector<float>& margins) {
  return static_cast<int>(std::ranges::find_if(margins, [](float m) { return m < 0.1F; }) -
                          margins.begin());
}

TEST_P(ReferenceTest, GivesTheTokensAndLogProbabilitiesOfTransformers) {
  const auto file = nlohmann::json::parse(MappedFile(pocket() / "reference/cases.json").text());
  const nlohmann::json& cases = file.at("cases");
  Engine engine(device(), *pocket_folder(),
                {.lanes = 4, .context = 1024, .kv = KvFormat::kF16, .tokens = kPocketTokens});
  std::vector<std::shared_ptr<Recording>> recordings;
  for (const nlohmann::json& each : cases) {
    recordings.push_back(submit(engine, {.prompt = each.at("prompt_ids"),
                                         .sampling = {.temperature = 0, .top_logprobs = 2},
                                         .max_tokens = tokens_before_a_near_tie(each["margins"])}));
  }
  drain(engine);

  size_t compared = 0;
  for (size_t i = 0; i < cases.size(); ++i) {
    for (size_t at = 0; at < recordings[i]->reply.size(); ++at, ++compared) {
      SCOPED_TRACE(fmt::format("{}, token {}", cases[i]["name"].get<std::string>(), at));
      const Draw& draw = recordings[i]->reply[at];
      ASSERT_EQ(draw.token, cases[i]["greedy_ids"][at].get<Token>());
      ASSERT_NEAR(draw.logprob, cases[i]["top_logprobs"][at][0].get<float>(), 0.05);
      // The likeliest token's is often zero whatever the logits are.
      ASSERT_NEAR(draw.top[1].value, cases[i]["top_logprobs"][at][1].get<float>(), 0.05);
    }
  }
  EXPECT_EQ(compared, 518);
}

TEST_P(ReferenceTest, QuantisedFileHasThePerplexityThatLlamaCppMeasures) {
  constexpr int kWindow = 512;
  const auto checkpoint = pocket_gguf();
  const std::vector<Token> tokens =
      Tokenizer(*checkpoint)
          .encode(MappedFile(pocket() / "reference/heldout.txt").text(), Controls::kAsTokens);
  ASSERT_EQ(tokens.size(), 16081);

  Engine engine(device(), *checkpoint, {.context = kWindow});
  double sum = 0;
  int count = 0;
  for (auto first = tokens.begin(); tokens.end() - first >= kWindow; first += kWindow) {
    const auto window = complete(engine, {.prompt{first, first + kWindow}, .score_prompt = true});
    ASSERT_EQ(window->scored.size(), kWindow - 1);
    for (int i = kWindow / 2; i < kWindow - 1; ++i, ++count) sum += window->scored[i].logprob;
  }
  const double perplexity = std::exp(-sum / count);
  RecordProperty("perplexity", fmt::format("{:.4f}", perplexity));
  EXPECT_NEAR(perplexity, 9.530, 0.01 * 9.530);
}

LOCKSTEP_ON_EVERY_TARGET(ReferenceTest);

}  // namespace
}  // namespace lockstep::testing
