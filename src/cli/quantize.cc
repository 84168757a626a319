#include <csignal>
#include <exception>

#include "cli/input.h"
#include "cli/loading.h"
#include "cli/quantize_report.h"
#include "cli/terminal.h"
#include "cli/verbs.h"
#include "convert/conversion.h"
#include "engine/calibration/calibration.h"
#include "formats/model_file.h"
#include "text/tokenizer.h"

namespace lockstep::cli {
namespace {

namespace fs = std::filesystem;

struct Interrupted : std::exception {};

// A bar on a terminal, and elsewhere a line every ten seconds. Each report is a place to stop.
class WorkView {
 public:
  explicit WorkView(const Settings& settings) : status_(settings) {}

  std::function<void(int64_t, int64_t)> begin(std::string_view work) {
    stop_if_asked();
    status_.show(work);
    return [this, work, since_begun = Stopwatch()](int64_t done, int64_t total) {
      stop_if_asked();
      if (done == 0) return;
      const double share = static_cast<double>(done) / static_cast<double>(total);
      const double left = since_begun.seconds() * (1 / share - 1);
      const std::string text = left < 100 ? fmt::format("{}, {:.0f} s left", work, left)
                                          : fmt::format("{}, {:.0f} min left", work, left / 60);
      if (status_.visible()) {
        status_.show_bar(done, total, text);
      } else if (since_logged_.seconds() >= 10) {
        log::info("{}%: {}", done * 100 / total, text);
        since_logged_ = {};
      }
    };
  }

 private:
  void stop_if_asked() {
    if (interrupts_.take()) throw Interrupted();
  }

  Interrupts interrupts_;
  StatusLine status_;
  Stopwatch since_logged_;
};

Mix checked_mix(const Settings& settings) {
  const Settings::Quantize& chosen = settings.quantize;
  if (!chosen.mix) fail_usage("--quant is required; see `lockstep quantize --help`");
  const fs::path output = settings.output;
  if (output.empty()) fail_usage("OUTPUT must be a file's name");
  const bool gguf = chosen.mix->is_gguf();
  if (has_extension(output, ".safetensors") ||
      (gguf ? is_named_as_hfqm(output) : has_extension(output, ".gguf"))) {
    fail_usage("--quant {} makes {} file, so OUTPUT should end in {}, not {}", chosen.mix->name,
               gguf ? "a GGUF" : "an HFQM", gguf ? ".gguf" : ".mq4", output.extension().string());
  }
  if (chosen.calibration_tokens && !chosen.calibration_file) {
    log::warning("--calibrate-tokens has no effect without --calibrate");
  }
  return *chosen.mix;
}

bool is_same_file(const fs::path& one, const fs::path& other) {
  std::error_code ignored;
  return fs::equivalent(one, other, ignored);
}

// Not even --force may replace a file of the model. Earlier results may lie in its folder, though.
void refuse_own_file(const fs::path& model, const fs::path& output) {
  const bool folder = fs::is_directory(model) || has_extension(model, ".safetensors");
  const std::string name = model.filename().string();
  const size_t count_at = name.rfind("-of-");  // in NAME-00001-of-00002.gguf
  const auto belongs = [&](const fs::path& file) {
    if (folder) return !has_extension(file, ".gguf") && !is_named_as_hfqm(file);
    constexpr size_t kDigits = 5;
    const std::string other = file.filename().string();
    return count_at != std::string::npos && count_at >= kDigits && other.size() == name.size() &&
           other.starts_with(name.substr(0, count_at - kDigits)) &&
           other.ends_with(name.substr(count_at));
  };
  bool own = is_same_file(model, output);
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(
           fs::is_directory(model) ? model : fs::absolute(model).parent_path(), ignored)) {
    own = own || (belongs(entry.path()) && is_same_file(entry.path(), output));
  }
  if (own) fail("{} is the source model, or part of it; give another OUTPUT", output.string());
}

// Finds the model, after all that can be checked before a download.
fs::path checked_source(const Settings& settings) {
  const fs::path output = settings.output;
  if (is_present(settings.model)) refuse_own_file(settings.model, output);
  if (is_same_file(settings.quantize.calibration_file.value_or(""), output)) {
    fail("{} is the calibration text; give another OUTPUT", settings.output);
  }
  {
    const OutputFile trial(output);
  }
  if (!settings.quantize.force && is_present(output)) {
    fail("{} exists already; --force replaces it", settings.output);
  }
  fs::path source = locate_model(settings, settings.model, "BF16");
  refuse_own_file(source, output);
  return source;
}

QuantizeReport convert(const Settings& settings) {
  const Stopwatch watch;
  const Settings::Quantize& chosen = settings.quantize;
  QuantizeReport report{.output = settings.output, .mix = checked_mix(settings)};
  const std::string text = chosen.calibration_file ? read_input(*chosen.calibration_file) : "";
  report.model = checked_source(settings).string();
  const Conversion conversion(report.model, report.mix, chosen.calibration_file.has_value());
  report.types = conversion.types();

  WorkView view(settings);  // from here on, Ctrl-C unwinds
  OutputFile file(settings.output);
  file.require_room(conversion.tensor_bytes());
  InputStatistics statistics;
  if (chosen.calibration_file) {
    const Stopwatch calibrating;
    check_calibration(conversion.source());  // before a drafter's lack of a tokenizer is blamed
    const Tokenizer tokenizer(conversion.source());
    const std::vector<Token> tokens = tokenizer.encode(text, Controls::kAsTokens);
    const std::unique_ptr<Device> device = open_device(settings);
    statistics =
        calibrate(conversion.source(), tokens, *device,
                  {.max_tokens = chosen.calibration_tokens.value_or(kDefaultCalibrationTokens),
                   .leading = tokenizer.leading_token(),
                   .progress = view.begin("calibrating")});
    report.calibration = {.text_tokens = tokens.size(),
                          .matrices = statistics.size(),
                          .device = std::string(device->name()),
                          .seconds = calibrating.seconds()};
  }
  conversion.write(file, statistics, settings.threads, view.begin("quantising"));
  view.begin("writing to disk");
  file.publish(chosen.force);
  report.file_bytes = file.size();
  report.seconds = watch.seconds();
  return report;
}

}  // namespace

Exit quantize(const Settings& settings) try {
  std::signal(SIGXFSZ, SIG_IGN);  // a limit on file sizes is an error, as a full disk is
  const QuantizeReport report = convert(settings);
  if (report.types.fallbacks > 0) {
    log::warning("{} matrices got a wider type, since blocks of {} do not fill their rows",
                 report.types.fallbacks, traits(report.mix.type).block_values);
  }
  if (settings.json) {
    print_json(report);
  } else {
    print_text(report);
  }
  return Exit::kSuccess;
} catch (const Interrupted&) {
  log::info("stopped; nothing was written");
  return Exit::kInterrupted;
}

}  // namespace lockstep::cli
