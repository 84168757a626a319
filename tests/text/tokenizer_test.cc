// What no oracle shows. tests/chat/test_chat_oracles.py compares ids with `tokenizers`.
#include "text/tokenizer.h"

#include <gmock/gmock.h>

#include <random>
#include <thread>

#include "base/error.h"
#include "support/data.h"
#include "support/text_checkpoint.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using testing::TextCheckpoint;
using ::testing::ThrowsMessage;
using Strings = std::vector<std::string>;
using Integers = std::vector<int64_t>;

const Tokenizer& pocket_tokenizer() {
  static const Tokenizer tokenizer(*Checkpoint::open(testing::pocket() / "pocket-IQ4_XS.gguf"));
  return tokenizer;
}

std::string repeat(std::string_view piece, size_t times) {
  std::string text;
  for (size_t i = 0; i < times; ++i) text += piece;
  return text;
}

TextCheckpoint tiny_gguf() {
  TextCheckpoint model;
  model.keys.set("tokenizer.ggml.model", "gpt2");
  model.keys.set("tokenizer.ggml.pre", "qwen2");
  model.keys.set("tokenizer.ggml.tokens",
                 Strings{"a", "b", "aa", "ab", "<", "<a", "<ab", "[PAD7]", "[PAD8]"});
  model.keys.set("tokenizer.ggml.token_type", Integers{1, 1, 1, 3, 1, 4, 3, 5, 4});
  model.keys.set("tokenizer.ggml.merges", Strings{"a b", "a a"});
  return model;
}

// With one piece of its tokenizer.json replaced.
TextCheckpoint tiny_folder(std::string_view from = "", std::string_view to = "") {
  std::string json = R"({"normalizer": null, "pre_tokenizer": {"type": "ByteLevel"},
    "added_tokens": [{"id": 3, "content": "<s>", "special": true}],
    "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]}})";
  TextCheckpoint model;
  model.files["tokenizer.json"] = json.replace(json.find(from), from.size(), to);
  return model;
}

void expect_refusal(const Checkpoint& model, const std::string& cause) {
  EXPECT_THAT([&] { Tokenizer{model}; }, ThrowsMessage<Error>(HasSubstr(cause)));
}

TEST(Utf8, TheDecoderHoldsBackOnlyAnUnfinishedCharacter) {
  Utf8Decoder decoder;
  EXPECT_EQ(decoder.push("a\xF0\x9F"), "a");
  EXPECT_EQ(decoder.push("\x8E"), "");
  EXPECT_EQ(decoder.push("\x89\xED\xA0"), "🎉\uFFFD\uFFFD");
  EXPECT_EQ(decoder.push("\xE2\x82"), "");
  EXPECT_EQ(decoder.finish(), "\uFFFD");
  EXPECT_EQ(decoder.finish(), "");
}

TEST(Utf8, TheDecoderGivesOneValidTextHoweverTheBytesAreCut) {
  constexpr std::string_view kBytes = "a\x80\x8F\x90\xA0\xBF\xC1\xC2\xE0\xE1\xED\xF0\xF4\xF5";
  std::mt19937 random(1);
  for (int trial = 0; trial < 5000; ++trial) {
    Utf8Decoder decoder;
    std::string bytes;
    std::string streamed;
    for (int cut = 0; cut < 8; ++cut) {
      std::string piece(random() % 4, ' ');
      for (char& byte : piece) byte = kBytes[random() % kBytes.size()];
      const std::string text = decoder.push(piece);
      ASSERT_NO_THROW(require_utf8(text, "the piece"));
      streamed += text;
      bytes += piece;
    }
    streamed += decoder.finish();
    const std::string whole = decoder.push(bytes);
    ASSERT_EQ(streamed, whole + decoder.finish());
  }
}

TEST(Tokenizer, NamesTheOffsetOfInvalidUtf8) {
  for (const char* text : {"né\xFF", "né\xE2\x82", "né\xED\xA0\x80", "né\xC0\x80"}) {
    EXPECT_THAT([&] { pocket_tokenizer().encode(text, Controls::kAsText); },
                ThrowsMessage<Error>(HasSubstr("at offset 3")));
  }
}

// A step that took quadratic time would not finish.
TEST(Tokenizer, LongRunsSurviveTheRoundTrip) {
  const Tokenizer& tokenizer = pocket_tokenizer();
  for (const char* piece : {"a", " ", "\n", " \n", "=", "7", "<|im_", "\u3000"}) {
    const std::string text = repeat(piece, (1 << 20) / std::string_view(piece).size()) + "x";
    EXPECT_TRUE(tokenizer.decode(tokenizer.encode(text, Controls::kAsTokens)) == text) << piece;
  }
  constexpr size_t kMarks = 1 << 18;
  const auto ids = tokenizer.encode("q" + repeat("\u0307\u0323", kMarks), Controls::kAsText);
  EXPECT_TRUE(tokenizer.decode(ids) == "q" + repeat("\u0323", kMarks) + repeat("\u0307", kMarks));
}

TEST(Tokenizer, ThreadsShareOne) {
  const std::string text = repeat("Crème 42 <think> 你好\n", 2000);
  const auto expected = pocket_tokenizer().encode(text, Controls::kAsText);
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread(
        [&] { EXPECT_TRUE(pocket_tokenizer().encode(text, Controls::kAsText) == expected); });
  }
}

TEST(Tokenizer, PaddingIsNoToken) {
  const Tokenizer tokenizer(tiny_gguf());
  EXPECT_EQ(tokenizer.size(), 7);
  EXPECT_EQ(tokenizer.decode(std::vector{0, 7, -1, 1}), "ab");
  EXPECT_EQ(pocket_tokenizer().size(), 2040);
}

TEST(Tokenizer, TextNeverBecomesAControlTokenUnasked) {
  TextCheckpoint model = tiny_gguf();
  for (const char* pre : {"qwen2", "deepseek-r1-qwen", "llama-bpe"}) {
    model.keys.set("tokenizer.ggml.pre", pre);
    model.keys.set("tokenizer.ggml.add_bos_token", int64_t{0});
    const Tokenizer tokenizer(model);
    EXPECT_THAT(tokenizer.encode("ab", Controls::kAsText), ElementsAre(0, 1));
    EXPECT_THAT(tokenizer.encode("<abaaa", Controls::kAsText), ElementsAre(5, 1, 2, 0));
    EXPECT_THAT(tokenizer.encode("<abab<a", Controls::kAsTokens), ElementsAre(6, 3, 5));
  }
}

TEST(Tokenizer, TakesAddedTokensThatOnlyTheConfigLists) {
  TextCheckpoint model = tiny_folder();
  model.files["tokenizer_config.json"] =
      "\xEF\xBB\xBF{\"added_tokens_decoder\":\r\n"
      R"({"5": {"content": "<t>", "special": true}}})";
  const Tokenizer tokenizer(model);
  EXPECT_EQ(tokenizer.size(), 6);
  EXPECT_TRUE(tokenizer.is_control(5));
  EXPECT_THAT(tokenizer.encode("<s>ab<t>", Controls::kAsTokens), ElementsAre(3, 2, 5));
}

TEST(Tokenizer, RefusesGgufKeysByName) {
  const auto with = [](const char* key, Metadata::Value value) {
    TextCheckpoint model = tiny_gguf();
    model.keys.set(std::string("tokenizer.ggml.") + key, std::move(value));
    return model;
  };
  expect_refusal(TextCheckpoint(), "has no tokenizer");
  expect_refusal(with("model", "llama"), "SentencePiece");
  expect_refusal(with("pre", "tekken"), "'tekken'");
  expect_refusal(with("pre", repeat("你", 50)), "'" + repeat("你", 33) + "...'");
  expect_refusal(with("token_type", Integers{1}), "9 tokens but 1 token types");
  expect_refusal(with("token_type", Integers(9, 5)), "no tokens");
  expect_refusal(with("merges", Strings{"ab"}), "not two tokens");
  expect_refusal(with("merges", Strings{"b b"}), "does not have");
  TextCheckpoint model = with("add_bos_token", int64_t{1});
  model.keys.set("tokenizer.ggml.bos_token_id", int64_t{1} << 32);
  expect_refusal(model, "BOS");
}

TEST(Tokenizer, RefusesDeepNestingBeforeParsing) {
  const auto nested = [](size_t depth) { return repeat("[", depth) + repeat("]", depth); };
  const auto with = [](const std::string& value) {
    return tiny_folder("null", "null, \"extra\": " + value);
  };
  EXPECT_NO_THROW(Tokenizer{with(nested(63))});
  EXPECT_NO_THROW(Tokenizer{with(R"("\")" + nested(100) + "\"")});
  expect_refusal(with(nested(64)), "tokenizer.json is nested more than 64");
  expect_refusal(with(R"(["\\", )" + repeat("{\"\":", 100000)), "tokenizer.json is nested");
  TextCheckpoint model = tiny_folder();
  for (const std::string& config :
       {nested(65), R"({"added_tokens_decoder": {")" + nested(65) + "\": {}}}"}) {
    model.files["tokenizer_config.json"] = config;
    expect_refusal(model, "tokenizer_config.json is nested more than 64");
  }
}

TEST(Tokenizer, RefusesFoldersByName) {
  expect_refusal(tiny_folder("BPE", "Unigram"), "Unigram");
  expect_refusal(tiny_folder("\"vocab", R"("byte_fallback": true, "vocab)"), "SentencePiece");
  expect_refusal(tiny_folder("ByteLevel", "Metaspace"), "Metaspace");
  expect_refusal(tiny_folder("ByteLevel", "Digits"), "without the ByteLevel");
  expect_refusal(tiny_folder("\"ByteLevel\"", R"("Split", "pattern": {"Regex": "(a+)+b"})"),
                 "(a+)+b");
  expect_refusal(tiny_folder("null", R"({"type": "NFKC"})"), "NFKC");
  expect_refusal(tiny_folder("special", "rstrip"), "rstrip");
  expect_refusal(tiny_folder("<s>", std::string(300, 'x')), "longer than");
  expect_refusal(tiny_folder("\"ab\"", "\"▁ab\""), "not byte-level");
  expect_refusal(tiny_folder(": 2", ": 4000000000"), "token id");
  expect_refusal(tiny_folder("merges", "Merges"), "'merges' not found");
  expect_refusal(tiny_folder("null", "[]"), "malformed");
  expect_refusal(tiny_folder("]]}}", "]]"), "tokenizer.json is not valid JSON");
  TextCheckpoint model = tiny_folder();
  model.files["tokenizer_config.json"] = "{";
  expect_refusal(model, "tokenizer_config.json is not valid JSON");
}

TEST(Tokenizer, RememberedStretchesChangeNothing) {
  const Tokenizer& tokenizer = pocket_tokenizer();
  const auto all = [](size_t, size_t) { return true; };
  const auto converse = [&](unsigned seed) {
    const Strings pieces = {"the", " ", "\n", "e\u0301", "\u212A", "42", "<think>", "<|im_end|>"};
    std::mt19937 random(seed);
    std::string text;
    for (int turn = 0; turn < 60; ++turn) {
      for (int piece = 0; piece < 4; ++piece) text += repeat(pieces[random() % 6], random() % 40);
      text += pieces[random() % pieces.size()];
      const Encoding cold = tokenizer.encode(text, all);
      const Encoding warm = tokenizer.encode(text, all, "scope");
      ASSERT_EQ(std::tie(warm.tokens, warm.ends), std::tie(cold.tokens, cold.ends));
    }
  };
  const std::jthread same(converse, 1);
  const std::jthread other(converse, 2);
  converse(1);
}

}  // namespace
}  // namespace lockstep
