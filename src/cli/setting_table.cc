#include "cli/setting_table.h"

#include <algorithm>
#include <ranges>

#include "cli/load/waves.h"
#include "cli/values.h"
#include "engine/calibration/calibration.h"
#include "engine/options.h"
#include "ops/sampler.h"
#include "ops/tree.h"

namespace lockstep::cli {
namespace {

using Shape = Field::Shape;
using Values = std::span<const std::string>;

constexpr int kMostTokens = 1 << 24;
constexpr int kMostSeconds = 86400;

template <class T>
T read(const ValueKind<T>& kind, std::string_view text, std::string_view source) {
  const std::optional<T> value = kind.parse(text);
  if (!value) fail_usage("{} must be {}, not '{}'", source, kind.expected, text);
  return *value;
}

template <class Member>
Member& member_of(Settings& settings, Member Settings::* member) {
  return settings.*member;
}

template <class Member>
Member& member_of(Settings& settings, Member Settings::Draft::* member) {
  return settings.draft.*member;
}

template <class Member>
Member& member_of(Settings& settings, Member Settings::Cache::* member) {
  return settings.cache.*member;
}

template <class Member>
Member& member_of(Settings& settings, Member Settings::Bench::* member) {
  return settings.bench.*member;
}

template <class Member>
Member& member_of(Settings& settings, Member Settings::Eval::* member) {
  return settings.eval.*member;
}

template <class Member>
Member& member_of(Settings& settings, Member Settings::Reference::* member) {
  return settings.reference.*member;
}

template <class Member>
Member& member_of(Settings& settings, Member Settings::Quantize::* member) {
  return settings.quantize.*member;
}

template <class Member>
Member& member_of(Settings& settings, Member Settings::Serve::* member) {
  return settings.serve.*member;
}

template <class Member>
Member& member_of(Settings& settings, Member SamplingOverrides::* member) {
  return settings.sampling.*member;
}

// A flag that is given again replaces its earlier value.
template <class Pointer, class T>
Field one(Pointer member, const ValueKind<T>& kind, Shape shape = Shape::kOne) {
  return {shape, kind.placeholder, [=](Settings& settings, Values values, std::string_view source) {
            member_of(settings, member) = read(kind, values.back(), source);
          }};
}

template <class Pointer>
Field toggle(Pointer member) {
  return one(member, on_or_off(), Shape::kSwitch);
}

template <class Pointer, class T>
Field repeated(Pointer member, const ValueKind<T>& kind) {
  return {Shape::kList, kind.placeholder,
          [=](Settings& settings, Values values, std::string_view source) {
            std::vector<T> list;
            list.reserve(values.size());
            for (const std::string& value : values) list.push_back(read(kind, value, source));
            member_of(settings, member) = std::move(list);
          }};
}

// As repeated(), and one value may hold several, with commas between.
template <class Pointer, class T>
Field listed(Pointer member, const ValueKind<T>& kind) {
  return {Shape::kList, kind.placeholder + ",...",
          [assign = repeated(member, kind).assign](Settings& settings, Values values,
                                                   std::string_view source) {
            std::vector<std::string> items;
            for (const std::string& value : values) {
              for (const auto item : std::views::split(value, ',')) {
                items.emplace_back(item.begin(), item.end());
              }
            }
            assign(settings, items, source);
          }};
}

// --verbose and --quiet set one member, so that the later source wins.
Field log_level(log::Level level) {
  return {Shape::kSwitch, "", [level](Settings& settings, Values values, std::string_view source) {
            if (read(on_or_off(), values.back(), source)) {
              settings.log_level = level;
            } else if (settings.log_level == level) {
              settings.log_level = Settings{}.log_level;
            }
          }};
}

ValueKind<Mix> mixes() {
  std::vector<std::pair<std::string_view, Mix>> named;
  for (const Mix& mix : kMixes) named.emplace_back(mix.name, mix);
  return choice(named);
}

std::vector<Setting> make_table() {
  using S = Settings;
  constexpr unsigned kGenerators = kRun | kServe | kBench | kInfo | kVerify;
  constexpr unsigned kLoaders = kGenerators | kEitherEval;
  constexpr unsigned kCachers = kRun | kServe | kBench | kInfo;
  constexpr unsigned kAskers = kRun | kEvalTasks;
  const auto devices = choice<DeviceKind>(
      {{"auto", DeviceKind::kAuto}, {"cpu", DeviceKind::kCpu}, {"cuda", DeviceKind::kCuda}});
  const auto kv_formats = choice<KvFormat>({std::begin(kKvNames), std::end(kKvNames)});
  const auto activation_bits = choice<int>({{"16", 16}, {"8", 8}});
  const auto quants = choice<DType>({{"q8_0", DType::kQ8_0}, {"iq4_xs", DType::kIQ4_XS}});
  const auto quants_or_none = choice<std::optional<DType>>(
      {{"q8_0", DType::kQ8_0}, {"iq4_xs", DType::kIQ4_XS}, {"none", std::nullopt}});
  return {
      {"prompt-file", kRun | kTokenize | kVerify, one(&S::prompt_file, file_name()),
       "Read the text from a UTF-8 file; - is standard input"},
      {"raw", kRun | kTokenize | kVerify, toggle(&S::raw),
       "Use no chat template, and read control tokens in the text as such"},
      {"system", kRun, one(&S::system, any_text()), "The system message"},
      {"think", kAskers, one(&S::think, on_or_off()),
       "Whether the model thinks first (default: its own)"},
      {"max-think-tokens", kAskers, one(&S::max_think_tokens, whole_number(0, kMostTokens)),
       "Close the thinking after N tokens, and go on to the answer (default: no limit)"},
      {"schema", kRun, one(&S::schema_file, file_name()),
       "Make the answer satisfy the JSON Schema in this file"},
      {"max-tokens", kEvalTasks, one(&S::max_tokens, whole_number(1, kMostTokens)),
       "The longest reply to a case (default: 16384)"},
      {"max-tokens", kRun, one(&S::max_tokens, whole_number(1, kMostTokens)),
       "The longest reply (default: until the context is full)"},
      {"max-tokens", kVerify, one(&S::max_tokens, whole_number(1, kMostTokens)),
       "The length of each reply (default: 48)"},
      {"stop", kRun, repeated(&S::stop, some_text()),
       "End the reply before this text; may be repeated"},

      {"temperature", kRun, one(&SamplingOverrides::temperature, real_number(0, 100)),
       "0 takes the likeliest token (all sampling defaults are the model's own)"},
      {"temperature", kEvalTasks, one(&SamplingOverrides::temperature, real_number(0, 100)),
       "Above 0, draw the replies to cases at random (default: 0)"},
      {"top-k", kAskers, one(&SamplingOverrides::top_k, whole_number(0, kMostTokens)),
       "Draw from the N likeliest tokens; 0 is all"},
      {"top-p", kAskers, one(&SamplingOverrides::top_p, real_number(0, 1)),
       "Draw from the likeliest tokens whose probabilities add up to X"},
      {"min-p", kAskers, one(&SamplingOverrides::min_p, real_number(0, 1)),
       "Draw from tokens at least X times as likely as the likeliest"},
      {"repetition-penalty", kAskers,
       one(&SamplingOverrides::repetition_penalty, real_number(0.01F, 100)),
       "Scale down the logits of tokens in the prompt or the reply; 1 is off"},
      {"presence-penalty", kAskers, one(&SamplingOverrides::presence_penalty, real_number(-2, 2)),
       "Subtract X from the logit of each token in the reply"},
      {"frequency-penalty", kAskers, one(&SamplingOverrides::frequency_penalty, real_number(-2, 2)),
       "Subtract X for each time that a token is in the reply"},
      {"seed", kRun, one(&S::seed, unsigned_64()),
       "The same seed gives the same reply (default: a fresh one)"},
      {"seed", kEvalTasks, one(&S::seed, unsigned_64()),
       "The seed of the first case, which rises by one for each (default: 0)"},
      {"top-logprobs", kRun, one(&S::top_logprobs, whole_number(0, kMaxTopLogprobs)),
       "With --json, list the N likeliest tokens at each position"},

      {"prefill", kEitherBench, listed(&S::Bench::prefill, whole_number(0, kMostTokens)),
       "Prompt tokens to time in each lane; 0 for none (default: 512; with --url, 32)"},
      {"decode", kEitherBench, listed(&S::Bench::decode, whole_number(0, kMostTokens)),
       "Reply tokens to time in each lane; 0 for none (default: 128)"},
      {"turn", kBench, listed(&S::Bench::turn, whole_number(1, kMostTokens)),
       "With --cache on, time the first token of N new tokens after --depth cached ones"},
      {"schema", kBench, one(&S::schema_file, file_name()),
       "Hold the replies to the JSON Schema in this file"},
      {"depth", kBench, listed(&S::Bench::depth, whole_number(0, kMostTokens)),
       "Tokens that each lane holds before the timing starts (default: 0)"},
      {"lanes", kEitherBench, listed(&S::Bench::lanes, whole_number(1, kMaxLanes)),
       "Sequences or requests that run together (default: 1)"},
      {"repeat", kBench, one(&S::Bench::repeat, whole_number(1, 1000)),
       "Timed runs of each case, of which the median counts (default: 3)"},
      {"profile", kBench, toggle(&S::Bench::profile),
       "Run each case once more, and report each op's time, launches and bytes"},
      {"peak-tflops", kBench, one(&S::Bench::peak_teraflops, real_number(0.001F, 100'000)),
       "With --profile, the device's sustained TFLOP/s, of which each op then gets its share"},
      {"trace", kBench, one(&S::Bench::trace_file, file_name()),
       "Run each case once more, and write a timeline that Perfetto opens"},
      {"url", kBenchUrl, one(&S::Bench::url, some_text()),
       "Load this OpenAI-compatible server; MODEL is then a name (default: its first)"},
      {"api-key", kBenchUrl, one(&S::Bench::api_key, api_key()), "With --url, the key to send"},
      {"requests", kBenchUrl, one(&S::Bench::requests, whole_number(1, kMaxLoadRequests)),
       "With --url, the requests at each of --lanes, rounded up to full waves (default: 1)"},

      {"text", kEval, one(&S::Eval::text_file, file_name()),
       "The UTF-8 file to score (default: standard input)"},
      {"context", kEitherEval, one(&S::context, whole_number(0, kMostTokens)),
       "Tokens in a window of the text (default: 512), or in a case and its reply"},
      {"scored", kEval, one(&S::Eval::scored, whole_number(1, kMostTokens)),
       "Score the last N tokens of each window (default: its second half)"},
      {"windows", kEval, one(&S::Eval::windows, whole_number(0, kMostTokens)),
       "The most windows; 0 is all (default: all, or 8GiB of a reference's logits)"},
      {"tasks", kEvalTasks, one(&S::Eval::tasks_file, file_name()),
       "Score the replies to these JSON Lines cases, not a text; - is standard input"},
      {"lanes", kEvalTasks, listed(&S::Eval::lanes, whole_number(1, kMaxLanes)),
       "Cases that run together; of a list, the largest counts (default: 16)"},
      {"significance", kEvalTasks, one(&S::Eval::significance, real_number(0, 1)),
       "The level at which a loss of cases gives exit code 3 (default: 0.05)"},
      {"reference", kEitherEval, one(&S::Reference::model, model_name()),
       "Compare with this model, which is loaded first and alone"},
      {"reference-quant", kEitherEval, one(&S::Reference::quant, quants_or_none),
       "Compare with another --quant"},
      {"reference-kv", kEitherEval, one(&S::Reference::kv, kv_formats),
       "Compare with another --kv"},
      {"reference-prefill-activations", kEitherEval,
       one(&S::Reference::prefill_activations, activation_bits),
       "Compare with other --prefill-activations"},
      {"reference-device", kEitherEval, one(&S::Reference::device, devices),
       "Compare with another --device"},

      {"quant", kQuantize, one(&S::Quantize::mix, mixes()),
       "The mix of types (required); mq4v2 makes an HFQM file, the others GGUF"},
      {"calibrate", kQuantize, one(&S::Quantize::calibration_file, file_name()),
       "Weigh errors by what the model computes on this UTF-8 text; - is standard input"},
      {"calibrate-tokens", kQuantize,
       one(&S::Quantize::calibration_tokens,
           whole_number(kMinCalibrationTokens, kMaxCalibrationTokens)),
       "The most tokens of that text to read (default: 16384)"},
      {"force", kQuantize, toggle(&S::Quantize::force), "Replace OUTPUT if it exists"},
      {"device", kQuantize, one(&S::device, devices),
       "Where to calibrate; auto takes the GPU if there is one"},

      {"host", kServe, one(&S::Serve::host, ip_address()),
       "The address to listen on (default: 127.0.0.1)"},
      {"port", kServe, one(&S::Serve::port, whole_number(0, 65535)),
       "The port; 0 takes a free one (default: 8080)"},
      {"model-name", kServe, one(&S::Serve::model_name, some_text()),
       "The name in /v1/models (default: that of the file, folder or repository)"},
      {"lanes", kServe, one(&S::Serve::lanes, whole_number(1, kMaxLanes)),
       "Replies that are written together (default: 16 on a GPU, 4 on the CPU)"},
      {"queue", kServe, one(&S::Serve::queue, whole_number(0, 65536)),
       "Replies that may wait for a lane (default: 256)"},
      {"kv-memory", kServe, one(&S::Serve::kv_memory, byte_size()),
       "The most memory for the lanes' keys and values (default: what is free)"},
      {"swap-memory", kServe, one(&S::Serve::swap_memory, byte_size_or_zero()),
       "Host memory for lanes that must yield (default: a quarter with a GPU, else 0)"},
      {"api-key", kServe, repeated(&S::Serve::api_keys, api_key()),
       "A key that clients must send; may be repeated"},
      {"allow-no-key", kServe, toggle(&S::Serve::allow_no_key),
       "Listen beyond loopback although there is no --api-key"},
      {"allow-host", kServe, listed(&S::Serve::allowed_hosts, host_name()),
       "Names, beside localhost, by which clients may reach the server; * is any"},
      {"allow-origin", kServe, listed(&S::Serve::allowed_origins, web_origin()),
       "Web pages that may call the server, such as https://chat.example; * is any"},
      {"max-body", kServe, one(&S::Serve::max_body, byte_size()),
       "The largest request (default: 32MiB)"},
      {"max-connections", kServe, one(&S::Serve::max_connections, whole_number(1, 16384)),
       "Connections that may be open together (default: 512)"},
      {"idle-timeout", kServe, one(&S::Serve::idle_timeout, whole_number(1, kMostSeconds)),
       "Seconds for which a client may be silent, or not read (default: 60)"},
      {"drain-timeout", kServe, one(&S::Serve::drain_timeout, whole_number(0, kMostSeconds)),
       "Seconds that open requests get after SIGTERM (default: 30)"},

      {"device", kLoaders | kDoctor, one(&S::device, devices),
       "auto takes the GPU if there is one"},
      {"device-memory", kLoaders, one(&S::device_memory, byte_size()),
       "The most memory to use, such as 23GiB (default: what is free)"},
      {"threads", kLoaders | kQuantize | kDoctor, one(&S::threads, whole_number(0, 1024)),
       "CPU threads (default: 0, one for each core)"},
      {"context", kGenerators, one(&S::context, whole_number(0, kMostTokens)),
       "Tokens in a sequence (default: 0, the model's own or as many as fit)"},
      {"kv", kLoaders, one(&S::kv, kv_formats),
       "How keys and values are cached; asym3 is k3v8 (default: q8)"},
      {"quant", kLoaders, one(&S::quant, quants), "Quantise 16- and 32-bit weights while loading"},
      {"prefill-chunk", kLoaders, one(&S::prefill_chunk, whole_number(0, 8192, kPageTokens)),
       "Prompt tokens in a step, a multiple of 64 (default: 0, the device's choice)"},
      {"prefill-activations", kLoaders, one(&S::prefill_activations, activation_bits),
       "Bits of a prompt's activations; 8 trades accuracy for speed (default: 16)"},
      {"attention-sidecar", kLoaders, one(&S::attention_sidecar, file_name()),
       "A library that computes a prompt's attention on the GPU (default: none)"},
      {"disable-route", kLoaders | kDoctor, listed(&S::disabled_routes, identifier()),
       "Turn off tuned kernels; `lockstep info` lists them"},

      {"draft", kGenerators, one(&S::Draft::choice, drafter()),
       "What guesses ahead, which changes no token (default: auto; for bench, off)"},
      {"draft-width", kGenerators, one(&S::Draft::width, draft_width()),
       "Rows that a lane verifies in a round: one, and its guesses (default: auto)"},
      {"draft-branches", kGenerators, one(&S::Draft::branches, whole_number(0, kMaxDrafts)),
       "With a fixed width, more rows for the likeliest other guesses (default: 0)"},
      {"draft-lookup", kGenerators, one(&S::Draft::lookup, on_or_off()),
       "Add text from the context to a drafter's guesses (default: on if the width is auto)"},
      {"draft-quant", kGenerators, one(&S::Draft::quant, quants_or_none),
       "Quantise a 16-bit drafter while loading (default: q8_0)"},
      {"force-accepted", kBench | kVerify, one(&S::Draft::forced, whole_number(0, kMaxDrafts)),
       "Accept N guesses in each round, right or wrong: the text is then not the model's"},

      {"cache", kCachers | kVerify, one(&S::Cache::on, on_or_off()),
       "The prefix cache, which changes no token (default: on; for bench, off)"},
      {"cache-memory", kCachers, one(&S::Cache::memory, byte_size_or_zero()),
       "The device's memory for the cache (default: a share of what is spare)"},
      {"cache-host-memory", kCachers, one(&S::Cache::host_memory, byte_size_or_zero()),
       "Host memory for the cache (default: an eighth with a GPU, up to 16GiB; else 0)"},
      {"cache-dir", kCachers, one(&S::Cache::folder, folder_name()),
       "Keep the cache in this folder too, so that it survives a restart (default: none)"},
      {"cache-disk", kCachers, one(&S::Cache::disk, byte_size()),
       "The most that --cache-dir may hold (default: 32GiB)"},

      {"plan-only", kInfo, toggle(&S::plan_only),
       "Say whether the model fits, and load none of its weights"},
      {"json",
       kRun | kEitherBench | kInfo | kDoctor | kVerify | kEitherEval | kQuantize | kTokenize,
       toggle(&S::json), "Print the result as one JSON object"},
      {"verbose", kEveryVerb, log_level(log::Level::kDebug), "Log details too"},
      {"quiet", kEveryVerb, log_level(log::Level::kError), "Log errors only"},
  };
}

}  // namespace

const std::vector<Setting>& setting_table() {
  static const std::vector<Setting> table = make_table();
  return table;
}

const Setting* find_setting(std::string_view name, unsigned verbs) {
  std::string flag = lower_case(name);
  std::ranges::replace(flag, '_', '-');
  for (const Setting& setting : setting_table()) {
    if (setting.name == flag && (setting.verbs & verbs) != 0) return &setting;
  }
  return nullptr;
}

}  // namespace lockstep::cli
