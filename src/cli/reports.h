// What the verbs find out, and its JSON form, whose field names are a public interface.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "chat/reply.h"
#include "cli/comparison.h"
#include "cli/load/waves.h"
#include "cli/loading.h"
#include "engine/cache/tier_name.h"
#include "engine/evaluation/quality.h"
#include "engine/memory_fit.h"
#include "engine/profile/summary.h"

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
  int tokens_read = 0;         // of the prompt, without those from the cache
  double prefill_seconds = 0;  // up to the first token
  double decode_seconds = 0;   // from it to the last

  double prefill_rate() const;
  double decode_rate() const;
};

// What drafts for an engine, and how.
struct DrafterSetup {
  DrafterSetup(const Settings& settings, const ModelFiles& files, const Device& loaded_on,
               const LoadedEngine& loaded);

  bool drafts() const { return options.kind != DrafterKind::kOff; }
  // In one line.
  std::string text() const;

  DraftOptions options;
  std::string name;  // off, lookup, or as DrafterInfo::name
  std::string path;  // of a drafter that has files of its own
  // Parts of the memory plan.
  size_t weight_bytes = 0;
  size_t state_bytes = 0;
  size_t kv_bytes = 0;
};

struct CacheSetup {
  // In one line.
  std::string text() const;

  CachePlan plan;
  CacheOptions options;
};

// The settings that change a model's results, as they came out on a device.
struct Numerics {
  Numerics(const Settings& settings, const Device& device);

  std::string text() const;
  bool operator==(const Numerics&) const = default;

  std::string kv;
  int prefill_activations;
  std::string attention_sidecar;  // as asked for: an op's route says whether it serves
};

// A model as it is loaded on a device.
struct Setup {
  Setup(const Settings& settings, const ModelFiles& files, const Device& loaded_on,
        const LoadedEngine& loaded);

  // Of the lanes, and of the cache's checkpoints on the device.
  size_t state_bytes() const { return plan.state_bytes + plan.cache.bytes(); }

  std::string path;
  size_t file_bytes;
  double load_seconds;
  std::string device;
  size_t used_bytes;
  Numerics numerics;
  MemoryPlan plan;
  DrafterSetup drafter;
  CacheSetup cache;
};

struct TensorGroup {
  DType type = DType::kF32;
  int tensors = 0;
  int64_t values = 0;
  size_t bytes = 0;
};

// The tensors of one type of the file's, which are loaded as a wider one.
struct WidenedGroup {
  const TypeTraits* from = nullptr;
  DType to = DType::kF32;
  int tensors = 0;
  size_t stored_bytes = 0;
  size_t bytes = 0;

  size_t added_bytes() const { return bytes - stored_bytes; }
};

struct InfoReport {
  std::string path;
  size_t file_bytes = 0;
  std::string device;
  MemoryFit fit;
  std::optional<MemoryPlan> plan;  // if the model fits
  std::optional<Setup> setup;      // if it was loaded
  ModelConfig config;
  int64_t parameters = 0;
  std::vector<TensorGroup> tensor_types;  // as they are loaded
  std::vector<WidenedGroup> widened;
  std::vector<OpRoute> ops;
  std::vector<OpRoute> drafter_ops;
  std::vector<RouteInfo> routes;
};

struct BenchCase {
  enum class Kind { kPrefill, kDecode };

  Kind kind = Kind::kDecode;
  int length = 0;  // timed tokens in each lane
  int depth = 0;
  int lanes = 1;

  const char* kind_name() const { return kind == Kind::kPrefill ? "prefill" : "decode"; }
  std::string title() const;
};

// The mean round of a decode case with a drafter.
struct BenchRound {
  PhaseSeconds phases;
  double host_seconds = 0;  // what the phases leave of the round as the host sees it
  double drafted = 0;       // in each lane
  double tokens = 0;        // in each lane
};

struct BenchResult : BenchCase {
  std::vector<double> samples;  // tokens a second, of each timed run
  double tokens_per_second = 0;
  double step_seconds = 0;
  int step_launches = 0;
  size_t step_bytes = 0;
  double bandwidth_share = 0;
  std::optional<BenchRound> round;
  std::optional<profile::Summary> profile;
  // Absent where acceptance is forced, since the tokens are not the model's.
  std::optional<std::string> digest;
  std::optional<std::string> lane_0_digest;
};

// The first token of a conversation's next turn.
struct TurnResult {
  int length = 0;  // new tokens
  int depth = 0;
  bool restart = false;
  std::vector<double> samples;  // seconds, of each timed run
  // Of the median run.
  double seconds = 0;
  CacheReport cache;
};

struct BenchReport {
  Setup setup;
  profile::Limits limits;
  std::vector<BenchResult> results;
  std::vector<TurnResult> turns;
  std::string schema_file;  // empty if the replies were free
};

// What the cache did for the requests of a check.
struct CacheHits {
  CacheTier tier = CacheTier::kDevice;  // that was to serve
  int wanted = 0;                       // requests
  int hits = 0;                         // of those, the ones that it served
  int reused_tokens = 0;
};

struct CheckResult {
  std::string name;
  bool drafts = false;
  int drafted = 0;
  int accepted = 0;
  std::optional<CacheHits> cache;
  std::optional<Difference> difference;

  // No reply went on from a draft, which is where most could go wrong.
  bool weak() const { return drafts && accepted == 0; }
  bool missed() const { return cache && cache->hits < cache->wanted; }
};

struct VerifyReport {
  std::string path;
  std::string device;
  std::vector<std::string> requests;  // their names
  std::vector<std::string> cache_requests;
  int reply_tokens = 0;
  std::optional<int> forced;
  std::vector<CheckResult> checks;

  bool same() const;
};

// One of the two things that `eval` compares.
struct EvalSide {
  std::string text() const;
  bool operator==(const EvalSide&) const = default;

  std::string path;
  std::optional<DType> quant;
  std::string device;
  Numerics numerics;
};

struct EvalReport {
  EvalSide model;
  std::optional<EvalSide> reference;
  size_t text_tokens = 0;
  int context = 0;
  int windows = 0;
  int scored = 0;  // in each window
  Quality quality;
  double seconds = 0;
};

// The lines that `info`, `bench` and `serve` share: each a name and its text.
std::vector<std::vector<std::string>> setup_table(const Setup& setup);
void print_setup(const Setup& setup);
void print_text(const BenchReport& report);
void print_text(const EvalReport& report);

// One object on one line of standard output.
void print_json(const TokenizeReport& report);
void print_json(const RunReport& report);
void print_json(const InfoReport& report);
void print_json(const BenchReport& report);
void print_json(const LoadReport& report);
void print_json(const VerifyReport& report);
void print_json(const EvalReport& report);

}  // namespace lockstep::cli
