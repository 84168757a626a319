#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/log.h"
#include "chat/request.h"
#include "convert/mix.h"
#include "engine/options.h"
#include "formats/tensor.h"
#include "ops/attention.h"

namespace lockstep::cli {

enum class DeviceKind { kAuto, kCpu, kCuda };

// A format's first name is the one that reports use.
inline constexpr std::pair<std::string_view, KvFormat> kKvNames[] = {{"f16", KvFormat::kF16},
                                                                     {"q8", KvFormat::kQ8},
                                                                     {"k3v8", KvFormat::kK3V8},
                                                                     {"asym3", KvFormat::kK3V8}};

struct DraftChoice {
  DrafterKind kind = DrafterKind::kAuto;
  std::string model;  // of DrafterKind::kModel: a path, or a name on the hub
};

// All that a user can choose. setting_table.cc names and describes each member.
struct Settings {
  // The command's arguments.
  std::string model;
  std::optional<std::string> text;
  std::string output;

  log::Level log_level = log::Level::kInfo;
  bool json = false;
  bool plan_only = false;

  // Zero leaves the choice to the engine.
  DeviceKind device = DeviceKind::kAuto;
  size_t device_memory = 0;
  int threads = 0;
  int context = 0;
  int prefill_chunk = 0;
  KvFormat kv = KvFormat::kQ8;
  std::optional<DType> quant;
  std::vector<std::string> disabled_routes;
  int prefill_activations = 16;  // bits
  std::string attention_sidecar;

  struct Draft {
    std::optional<DraftChoice> choice;  // auto, but off for `bench`
    int width = 0;                      // zero is auto
    int branches = 0;
    std::optional<bool> lookup;  // its default depends on the width
    std::optional<DType> quant = DType::kQ8_0;
    std::optional<int> forced;
  } draft;

  struct Cache {
    std::optional<bool> on;             // on, but off for `bench`
    std::optional<size_t> memory;       // absent is the engine's choice
    std::optional<size_t> host_memory;  // it has a default for each kind of device
    std::string folder;
    size_t disk = size_t{32} << 30;
  } cache;

  std::optional<std::string> prompt_file;
  bool raw = false;
  std::optional<std::string> system;
  std::optional<bool> think;
  std::optional<int> max_think_tokens;
  std::optional<std::string> schema_file;

  // What is absent is the model's own default.
  std::optional<int> max_tokens;
  SamplingOverrides sampling;
  std::optional<uint64_t> seed;
  std::vector<std::string> stop;
  int top_logprobs = 0;

  struct Bench {
    std::optional<std::vector<int>> prefill;  // its default depends on `url`
    std::vector<int> decode{128};
    std::vector<int> turn;
    std::vector<int> depth{0};
    std::vector<int> lanes{1};
    int repeat = 3;
    bool profile = false;
    std::optional<float> peak_teraflops;
    std::optional<std::string> trace_file;
    std::string url;  // empty to measure the engine itself
    std::string api_key;
    int requests = 1;
  } bench;

  struct Eval {
    std::optional<std::string> text_file;
    std::optional<int> windows;  // zero is all; the default depends on the reference
    int scored = 0;              // zero is the second half of a window
    std::string tasks_file;      // empty to score a text
    std::vector<int> lanes;      // a list, as for `bench`, of which the largest counts
    float significance = 0.05F;
  } eval;

  // What `eval` compares the model with. What is absent is as for the model.
  struct Reference {
    std::optional<std::string> model;
    std::optional<DeviceKind> device;
    std::optional<KvFormat> kv;
    std::optional<std::optional<DType>> quant;
    std::optional<int> prefill_activations;

    bool wanted() const { return model || device || kv || quant || prefill_activations; }
  } reference;

  struct Quantize {
    std::optional<Mix> mix;
    std::optional<std::string> calibration_file;
    std::optional<int> calibration_tokens;
    bool force = false;
  } quantize;

  struct Serve {
    std::string host = "127.0.0.1";
    int port = 8080;
    std::optional<std::string> model_name;
    std::optional<int> lanes;  // this and swap_memory have a default for each kind of device
    int queue = 256;
    size_t kv_memory = 0;
    std::optional<size_t> swap_memory;
    std::vector<std::string> api_keys;
    bool allow_no_key = false;
    std::vector<std::string> allowed_hosts;
    std::vector<std::string> allowed_origins;
    size_t max_body = 32 << 20;
    int max_connections = 512;
    int idle_timeout = 60;  // seconds
    int drain_timeout = 30;
  } serve;
};

}  // namespace lockstep::cli
