// A text cut into windows, and a model that gives the logits for their scored tokens.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "models/model.h"

namespace lockstep {

// Each window is read from an empty state, and its last tokens are scored.
class Windows {
 public:
  // What fills no whole window is dropped. `scored` is positive and less than `length`. A leading
  // token takes the place of each window's first.
  Windows(std::vector<Token> tokens, int length, int scored, std::optional<Token> leading);

  int length() const { return length_; }
  int scored() const { return scored_; }
  int count() const { return static_cast<int>(tokens_.size() / length_); }
  std::span<const Token> operator[](size_t index) const {
    return std::span(tokens_).subspan(index * length_, length_);
  }

 private:
  std::vector<Token> tokens_;
  int length_;
  int scored_;
};

// A model that is planned for one lane, and not yet loaded.
struct PlannedModel {
  Device* device = nullptr;
  const Checkpoint* checkpoint = nullptr;
  KvFormat kv = KvFormat::kQ8;
  Capacity capacity;
};

class WindowReader {
 public:
  // Is given, after each step, its rows, the scored tokens that they predict, and a row of logits
  // for each of those.
  using Visitor =
      std::function<void(int rows, std::span<const Token> scored, std::span<const float> logits)>;

  // Loads the weights.
  explicit WindowReader(const PlannedModel& planned);

  // Reads all tokens but the last as a prompt.
  void read(std::span<const Token> window, int scored, const Visitor& visit);

 private:
  Capacity capacity_;
  std::unique_ptr<Backend> backend_;
  Model model_;
  std::unique_ptr<Program> program_;
  std::vector<int32_t> pages_;
};

}  // namespace lockstep
