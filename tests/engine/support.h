#pragma once

#include <gmock/gmock.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "support/data.h"
#include "support/values.h"

namespace lockstep::testing {

inline constexpr int kPocketTokens = 2040;  // of its 2048 logits
inline constexpr size_t kPocketPageBytes = AttentionShape{4, 2, 256}.page_bytes();

inline std::unique_ptr<Checkpoint> pocket_folder() { return Checkpoint::open(pocket() / "target"); }
inline std::unique_ptr<Checkpoint> pocket_gguf() {
  return Checkpoint::open(pocket() / "pocket-IQ4_XS.gguf");
}

inline std::unique_ptr<Checkpoint> pocket_dflash2() {
  return Checkpoint::open(pocket() / "dflash2");
}

inline std::vector<Token> random_tokens(Random& random, int count) {
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = static_cast<Token>(random() % kPocketTokens);
  return tokens;
}

inline Request greedy(int prompt_size, int max_tokens) {
  Random random(prompt_size);
  return {random_tokens(random, prompt_size), {.temperature = 0}, max_tokens};
}

// Matches a function that fails with a message that holds `text`.
inline auto fails_with(const std::string& text) {
  return ::testing::ThrowsMessage<Error>(::testing::HasSubstr(text));
}

// All that a listener hears.
struct Recording : Listener {
  CacheReport cache;
  std::vector<int> progress;
  std::vector<Draw> scored;
  std::vector<Draw> reply;
  std::optional<Finish> finish;
  std::string cause;
  int rounds = 0;
  int accepted = 0;
  size_t patience = SIZE_MAX;  // tokens, after which it ends the request

  void on_start(const CacheReport& report) override { cache = report; }
  void on_prompt_progress(int tokens_read) override { progress.push_back(tokens_read); }
  void on_prompt_token(const Draw& draw) override { scored.push_back(draw); }
  void on_round(int drafted, int of_those) override {
    EXPECT_LE(of_those, drafted);
    accepted += of_those;
  }
  bool on_token(const Draw& draw) override {
    EXPECT_FALSE(finish);
    reply.push_back(draw);
    return reply.size() < patience;
  }
  void on_failure(std::string_view why) override { cause = why; }
  void on_finish(Finish reason, int passes) override {
    EXPECT_FALSE(finish);
    finish = reason;
    rounds = passes;
  }
};

inline std::shared_ptr<Recording> submit(Engine& engine, const Request& request) {
  auto recording = std::make_shared<Recording>();
  engine.submit(request, recording);
  return recording;
}

inline void drain(Engine& engine) {
  while (!engine.idle()) engine.step();
}

inline std::shared_ptr<Recording> complete(Engine& engine, const Request& request) {
  auto recording = submit(engine, request);
  drain(engine);
  return recording;
}

using Heard = std::vector<std::shared_ptr<Recording>>;

inline Heard complete_all(Engine& engine, std::span<const Request> requests) {
  Heard heard;
  heard.reserve(requests.size());
  for (const Request& request : requests) heard.push_back(submit(engine, request));
  drain(engine);
  return heard;
}

inline void expect_same(const Recording& got, const Recording& plain) {
  const auto differs = std::ranges::mismatch(got.reply, plain.reply).in1;
  EXPECT_TRUE(got.reply == plain.reply) << "from token " << differs - got.reply.begin();
  EXPECT_EQ(got.finish, plain.finish) << got.cause;
  EXPECT_EQ(1 + got.rounds + got.accepted, got.reply.size());
}

// A checkpoint whose headers a test may change.
struct EditedCheckpoint : Checkpoint {
  explicit EditedCheckpoint(std::unique_ptr<Checkpoint> from)
      : source(std::move(from)), keys(source->metadata()), infos(source->tensors()) {}

  const Metadata& metadata() const override { return keys; }
  const std::map<std::string, TensorInfo, std::less<>>& tensors() const override { return infos; }
  std::optional<std::string> companion(std::string_view /*file_name*/) const override { return {}; }
  Tensor read(std::string_view name) const override {
    const auto found = replaced.find(name);
    return found == replaced.end() ? source->read(name) : found->second;
  }

  void set_keys(std::initializer_list<std::pair<const char*, int64_t>> values) {
    for (const auto& [key, value] : values) keys.set(std::string("qwen35.") + key, value);
  }
  void replace(const std::string& name, const Tensor& tensor) {
    infos[name] = static_cast<const TensorInfo&>(tensor);
    replaced[name] = tensor;
  }

  std::unique_ptr<Checkpoint> source;
  Metadata keys;
  std::map<std::string, TensorInfo, std::less<>> infos;
  std::map<std::string, Tensor, std::less<>> replaced;
};

}  // namespace lockstep::testing
