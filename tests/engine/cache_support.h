#pragma once

#include <cstdlib>
#include <filesystem>

#include "engine/tiny_models.h"
#include "support/targets.h"

namespace lockstep::testing {

class ScratchFolder {
 public:
  ScratchFolder() : path_(::testing::TempDir() + "lockstep-cache-XXXXXX") {
    EXPECT_NE(mkdtemp(path_.data()), nullptr);
  }
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::string& path() const { return path_; }

  std::vector<std::filesystem::path> files() const {
    std::vector<std::filesystem::path> found;
    for (const auto& each : std::filesystem::recursive_directory_iterator(path_)) {
      if (each.is_regular_file()) found.push_back(each.path());
    }
    std::ranges::sort(found);
    return found;
  }

  size_t bytes() const {
    size_t total = 0;
    for (const auto& file : files()) total += std::filesystem::file_size(file);
    return total;
  }

 private:
  std::string path_;
};

inline void do_chores(Engine& engine) {
  while (engine.has_chores()) engine.step();
}

inline std::vector<Token> tokens_of(std::span<const Draw> reply) {
  std::vector<Token> tokens(reply.size());
  std::ranges::transform(reply, tokens.begin(), &Draw::token);
  return tokens;
}

// The first `kept` tokens, and then more.
inline std::vector<Token> edited(std::vector<Token> tokens, size_t kept,
                                 std::span<const Token> more) {
  tokens.resize(kept);
  tokens.insert(tokens.end(), more.begin(), more.end());
  return tokens;
}

inline Request asking(std::vector<Token> prompt, int max_tokens = 2) {
  return {std::move(prompt), {.temperature = 0, .top_logprobs = 2}, max_tokens};
}

class CacheFixture : public DeviceTest {
 protected:
  // What a page and a checkpoint take.
  MemoryPlan sizes(const DraftOptions& draft = {}) {
    return plan_memory(device(), model,
                       {.context = 1, .draft = draft, .cache = {.on = true, .device_bytes = 0}});
  }

  // CUDA's tuned routes need the larger shapes.
  EditedCheckpoint model = GetParam().cuda ? EditedCheckpoint(pocket_gguf()) : tiny_model();
  EditedCheckpoint drafter = GetParam().cuda ? EditedCheckpoint(pocket_dflash2()) : tiny_drafter();
  Random random{7};
  ScratchFolder folder;
};

}  // namespace lockstep::testing
