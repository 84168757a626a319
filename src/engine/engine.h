// Turns requests for tokens into steps. One thread owns an Engine.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "engine/memory_plan.h"
#include "formats/checkpoint.h"
#include "models/model.h"
#include "ops/backend.h"

namespace lockstep {

struct EngineOptions {
  int lanes = 1;
  int context = 0;    // tokens in a sequence; zero is the model's own, or less if only that fits
  int step_rows = 0;  // a multiple of kPageTokens; zero is the device's choice
  size_t device_memory = 0;  // the most to use; zero is what is free
  KvFormat kv = KvFormat::kQ8;
  int tokens = 0;  // the tokenizer's size: later logits are padding. Zero is all of them
};

enum class Finish {
  kStopToken,
  kLength,     // max_tokens
  kContext,    // the sequence filled the context
  kCancelled,  // by cancel(), or by the listener
};

struct Request {
  std::vector<Token> prompt;
  Sampling sampling;
  int max_tokens = 0;  // may be zero, to score a prompt
  std::vector<Token> stop_tokens;
  bool score_prompt = false;
};

// Called from Engine::step() and Engine::cancel(). It must not call the engine.
class Listener {
 public:
  virtual ~Listener() = default;

  virtual void on_prompt_progress(int /*tokens_read*/) {}
  // With score_prompt: each token of the prompt but the first, in order.
  virtual void on_prompt_token(const Draw& /*scored*/) {}
  // Each token of the reply, a stop token too. False ends the request.
  virtual bool on_token(const Draw& draw) = 0;
  // The last call. `rounds` counts the passes of the model after the prompt.
  virtual void on_finish(Finish reason, int rounds) = 0;
};

class Engine {
 public:
  using RequestId = uint64_t;

  // Plans memory, failing if the model cannot fit, and loads it. The device must outlive this.
  Engine(Device& device, const Checkpoint& checkpoint, const EngineOptions& options);
  ~Engine();

  // Queues a request, or fails and names what is wrong with it.
  RequestId submit(Request request, std::shared_ptr<Listener> listener);
  // Does nothing if the request has finished.
  void cancel(RequestId id);

  bool idle() const;
  // Admits what fits and runs one step.
  void step();

  const MemoryPlan& plan() const;
  const Model& model() const;
  const Backend& backend() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace lockstep
