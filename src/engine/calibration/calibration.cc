#include "engine/calibration/calibration.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "engine/calibration/mean_squares.h"
#include "formats/architectures.h"
#include "formats/codec.h"
#include "models/mtp.h"
#include "models/weights.h"

namespace lockstep {
namespace {

constexpr int kMaxWindow = 4096;

struct Window {
  std::vector<Token> tokens;
  std::vector<float> residual;  // a row for each token

  int rows() const { return static_cast<int>(tokens.size()); }
};

void check_input(std::span<const Token> tokens, const CalibrationOptions& options) {
  if (options.window < 2 || options.window > kMaxWindow) {
    fail("a calibration window has {} tokens, but must have from 2 to {}", options.window,
         kMaxWindow);
  }
  if (options.max_tokens < kMinCalibrationTokens || options.max_tokens > kMaxCalibrationTokens) {
    fail("the number of calibration tokens is {}, but must be from {} to {}", options.max_tokens,
         kMinCalibrationTokens, kMaxCalibrationTokens);
  }
  if (tokens.size() < kMinCalibrationTokens) {
    fail("the calibration text is too short: it needs at least {} tokens, and has {}",
         kMinCalibrationTokens, tokens.size());
  }
}

// Every window has at least two tokens, so that the MTP head gets a row of it.
std::vector<Window> cut(std::span<const Token> tokens, const CalibrationOptions& options,
                        int context) {
  const size_t most = options.max_tokens;
  const size_t length = std::min({options.window, options.max_tokens, std::max(context, 2)});
  const bool whole = tokens.size() <= most;
  const size_t held = whole ? divide_up(tokens.size() - 1, length) : tokens.size() / length;
  std::vector<Window> windows(whole ? held : most / length);
  for (size_t i = 0; i < windows.size(); ++i) {
    const auto rest = tokens.subspan(i * held / windows.size() * length);
    windows[i].tokens.assign(rest.begin(), rest.begin() + std::min(length, rest.size()));
    if (options.leading) windows[i].tokens[0] = *options.leading;
  }
  return windows;
}

Capacity capacity_for(const Window& longest) {
  const int rows = round_up(longest.rows(), kPageTokens);
  return {.rows = rows, .outputs = 1, .slots = 1, .context = rows, .pages = rows / kPageTokens};
}

void require_finite(std::span<const float> values, std::string_view where) {
  if (std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) return;
  fail("{} gives activations that are not finite numbers: its weights may be corrupt", where);
}

// On the host, so that a table of gigabytes need not go to the device for the sake of a few rows.
std::vector<float> look_up(const Tensor& table, const std::string& name,
                           std::span<const Token> tokens) {
  std::vector<float> rows(tokens.size() * table.columns);
  for (size_t i = 0; i < tokens.size(); ++i) {
    if (tokens[i] < 0 || tokens[i] >= table.rows) {
      fail("the calibration text has the token {}, but the model's token table has {} rows",
           tokens[i], table.rows);
    }
    decode(table.type, table.row(tokens[i]),
           std::span(rows).subspan(i * table.columns, table.columns));
  }
  require_finite(rows, "the tensor " + name);
  return rows;
}

// A norm belongs to the op before it, which is gone by the time that its result is wanted.
std::vector<float> normalized(std::vector<float> rows, const Norm& norm) {
  const size_t width = norm.gain.size();
  for (size_t first = 0; first < rows.size(); first += width) {
    const std::span row = std::span(rows).subspan(first, width);
    double squares = 0;
    for (const double value : row) squares += value * value;
    const double factor = 1 / std::sqrt(squares / width + norm.epsilon);
    for (size_t i = 0; i < width; ++i) row[i] = static_cast<float>(factor * row[i] * norm.gain[i]);
  }
  return rows;
}

// Takes all the windows through one part of the model after another. Each part has a back end of
// its own, so that nothing of it stays on the device.
class Calibration {
 public:
  Calibration(const Checkpoint& checkpoint, Device& device, std::span<const Token> tokens,
              const CalibrationOptions& options)
      : checkpoint_(checkpoint),
        device_(device),
        options_(options),
        config_(read_config(checkpoint)),
        windows_(cut(tokens, options, config_.context)),
        capacity_(capacity_for(windows_[0])),
        pages_(capacity_.pages) {
    std::iota(pages_.begin(), pages_.end(), 0);
  }

  InputStatistics run() && {
    const Layout layout = layout_of(config_);
    const bool predicts = has_mtp_head(checkpoint_);
    total_ = std::ssize(windows_) * (std::ssize(layout.layers) + (predicts ? 1 : 0));

    embed();
    for (size_t i = 0; i < layout.layers.size(); ++i) {
      pass_layer(config_.layers[i], layout.layers[i], layout.norm_after(i),
                 fmt::format("layer {}", i));
    }
    finish(Layout::kFinalNorm, config_.tied ? Layout::kTable : Layout::kHead);
    if (predicts) {
      const MtpLayout names = mtp_layout(checkpoint_);
      join(names);
      pass_layer(Mixer::kAttention, names.layout.layers[0], names.final_norm, kMtpHead);
      if (!names.head.empty()) finish(names.final_norm, names.head);
    }
    return std::move(statistics_);
  }

 private:
  static constexpr const char* kMtpHead = "the MTP head";

  void embed() {
    const Tensor table = checkpoint_.read(Layout::kTable);
    for (Window& window : windows_) window.residual = look_up(table, Layout::kTable, window.tokens);
  }

  void pass_layer(Mixer mixer, const LayerLayout& names, const std::string& next_norm,
                  std::string_view where) {
    ModelConfig alone = config_;
    alone.layers = {mixer};
    const auto backend = device_.open(capacity_);
    LayerBuffers buffers(*backend, capacity_, alone);
    Layer layer =
        WeightLoader(*backend, checkpoint_, alone).layer(mixer, names, next_norm, KvFormat::kF16);
    // A pass may only call ops, so there are two, and the activations are read after each.
    const auto mix = backend->make_program([&](const Step& step) { layer.mix(step, buffers); });
    const auto feed_forward =
        backend->make_program([&](const Step& step) { layer.feed_forward(step, buffers); });

    const Norm first_norm = norm(names.mixer_norm);
    MeanSquares entering, heads, mixed, hidden;
    for (Window& window : windows_) {
      const Step step = step_of(window);
      const std::vector<float> normed = normalized(window.residual, first_norm);
      entering.add(normed, window.rows());
      buffers.residual->write(window.residual);
      buffers.normed->write(normed);

      mix->run(step);
      heads.add(buffers.of(mixer).out->read(window.rows()), window.rows());
      mixed.add(buffers.normed->read(window.rows()), window.rows());

      feed_forward->run(step);
      hidden.add(buffers.hidden->read(window.rows()), window.rows());
      window.residual = buffers.residual->read(window.rows());
      require_finite(window.residual, where);
      if (options_.progress) options_.progress(++done_, total_);
    }
    keep(entering, names.mixer_in, where);
    keep(heads, {names.mixer_out}, where);
    keep(mixed, {names.gate, names.up}, where);
    keep(hidden, {names.down}, where);
  }

  // Leaves the final states in place of the residual. The head itself need not run.
  void finish(const std::string& gain, const std::string& head) {
    const Norm final_norm = norm(gain);
    MeanSquares states;
    for (Window& window : windows_) {
      window.residual = normalized(std::move(window.residual), final_norm);
      states.add(window.residual, window.rows());
    }
    keep(states, {head}, "the tensor " + gain);
  }

  // Starts the MTP head's stream from each final state and the token that follows it, which a
  // window's last row lacks.
  void join(const MtpLayout& names) {
    const int width = config_.width;
    const auto backend = device_.open(capacity_);
    const auto in = backend->make_operand(2 * width);
    const auto out = backend->make_rows(capacity_.rows, width);
    const auto projection = WeightLoader(*backend, checkpoint_, config_).projection({names.join});
    const auto program =
        backend->make_program([&](const Step& step) { projection->run(step, *in, *out); });

    const std::string table_name = names.table.empty() ? Layout::kTable : names.table;
    const Tensor table = checkpoint_.read(table_name);
    const Norm token_norm = norm(names.token_norm);
    const Norm state_norm = norm(names.state_norm);
    MeanSquares joined;
    for (Window& window : windows_) {
      window.tokens.erase(window.tokens.begin());
      const auto next = normalized(look_up(table, table_name, window.tokens), token_norm);
      const auto states = normalized(std::move(window.residual), state_norm);
      std::vector<float> pairs(2 * next.size());
      for (size_t first = 0; first < next.size(); first += width) {
        std::copy_n(&states[first], width, std::copy_n(&next[first], width, &pairs[2 * first]));
      }
      joined.add(pairs, window.rows());
      in->write(pairs);
      program->run(step_of(window));
      window.residual = out->read(window.rows());
    }
    keep(joined, {names.join}, kMtpHead);
  }

  Norm norm(const std::string& gain) const {
    Norm result{decode(checkpoint_.read(gain)), config_.epsilon};
    require_finite(result.gain, "the tensor " + gain);
    return result;
  }

  Step step_of(const Window& window) const {
    return {.tokens = window.tokens, .lanes{{.rows = window.rows(), .pages = pages_}}};
  }

  void keep(const MeanSquares& input, const std::vector<std::string>& matrices,
            std::string_view where) {
    const std::vector<float> means = input.result();
    require_finite(means, where);
    for (const std::string& name : matrices) statistics_[name] = means;
  }

  const Checkpoint& checkpoint_;
  Device& device_;
  const CalibrationOptions& options_;
  ModelConfig config_;
  std::vector<Window> windows_;  // the first is the longest
  Capacity capacity_;
  std::vector<int32_t> pages_;
  InputStatistics statistics_;
  int64_t done_ = 0;
  int64_t total_ = 0;
};

}  // namespace

void check_calibration(const Checkpoint& model) {
  if (model.metadata().string("general.architecture", "") == kDflash.name) {
    fail(
        "a DFlash drafter cannot be calibrated, because it reads its target's states and not a "
        "text; quantise it without --calibrate: its errors can cost speed, but never change a "
        "reply");
  }
  if (has_mtp_head(model)) mtp_layout(model);
}

InputStatistics calibrate(const Checkpoint& model, std::span<const Token> tokens, Device& device,
                          const CalibrationOptions& options) {
  check_calibration(model);
  check_input(tokens, options);
  return Calibration(model, device, tokens, options).run();
}

}  // namespace lockstep
