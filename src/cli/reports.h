// What the verbs find out, and its JSON form, whose field names are a public interface.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "chat/reply.h"
#include "cli/load/waves.h"
#include "cli/loading.h"

namespace lockstep::cli {

struct TokenizeReport {
  std::vector<Token> tokens;
  std::vector<std::string> pieces;
};

struct RunReport {
  std::vector<Token> prompt;
  std::vector<Draw> draws;
  int top_logprobs = 0;
  std::string text;
  std::string reasoning;
  ReplyEnd end;

  double load_seconds = 0;
  int tokens_read = 0;         // of the prompt
  double prefill_seconds = 0;  // up to the first token
  double decode_seconds = 0;   // from it to the last

  double prefill_rate() const;
  double decode_rate() const;
};

// A model as it is loaded on a device.
struct Setup {
  Setup(const Settings& settings, const ModelFiles& files, const Device& loaded_on,
        const LoadedEngine& loaded);

  std::string path;
  size_t file_bytes;
  double load_seconds;
  std::string device;
  size_t used_bytes;
  std::string kv;
  MemoryPlan plan;
};

struct TensorGroup {
  DType type = DType::kF32;
  int tensors = 0;
  int64_t values = 0;
  size_t bytes = 0;
};

struct InfoReport {
  Setup setup;
  ModelConfig config;
  int64_t parameters = 0;
  std::vector<TensorGroup> tensor_types;
  std::vector<OpRoute> ops;
  std::vector<RouteInfo> routes;
};

struct BenchCase {
  enum class Kind { kPrefill, kDecode };

  Kind kind = Kind::kDecode;
  int length = 0;  // timed tokens in each lane
  int depth = 0;
  int lanes = 1;

  const char* kind_name() const { return kind == Kind::kPrefill ? "prefill" : "decode"; }
};

struct BenchResult : BenchCase {
  std::vector<double> samples;  // tokens a second, of each timed run
  double tokens_per_second = 0;
  double step_seconds = 0;
  int step_launches = 0;
  size_t step_bytes = 0;
  double bandwidth_share = 0;
  std::string digest;
  std::string lane_0_digest;
};

struct BenchReport {
  Setup setup;
  double bandwidth = 0;  // bytes a second
  std::vector<BenchResult> results;
};

// The lines that `info`, `bench` and `serve` begin with: each a name and its text.
std::vector<std::vector<std::string>> setup_table(const Setup& setup);
void print_setup(const Setup& setup);

// One object on one line of standard output.
void print_json(const TokenizeReport& report);
void print_json(const RunReport& report);
void print_json(const InfoReport& report);
void print_json(const BenchReport& report);
void print_json(const LoadReport& report);

}  // namespace lockstep::cli
