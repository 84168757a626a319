#include "engine/evaluation/quality.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/error.h"
#include "base/thread_pool.h"
#include "engine/evaluation/distribution.h"
#include "engine/evaluation/scratch_file.h"

namespace lockstep {
namespace {

std::vector<double> losses(std::span<const Prediction> predictions) {
  std::vector<double> values(predictions.size());
  std::ranges::transform(predictions, values.begin(), &Prediction::loss);
  return values;
}

class Evaluation {
 public:
  Evaluation(const Windows& windows, const PlannedModel& model, const QualityOptions& options)
      : windows_(windows),
        model_(model),
        options_(options),
        width_(read_config(*model.checkpoint).vocabulary),
        pool_(options.threads) {}

  Quality alone() {
    return {perplexity(run("model", model_, [](auto, auto) {}))};
  }

  Quality against(const PlannedModel& reference) {
    ScratchFile kept(kept_bytes_per_token(*reference.checkpoint) * windows_.count() *
                     windows_.scored());
    const std::vector<Prediction> expected =
        run("reference", reference, [&](auto, auto gaps) { kept.write(std::as_bytes(gaps)); });
    kept.rewind();

    std::vector<double> divergences(expected.size());
    std::vector<Gap> expected_gaps;
    size_t first = 0;
    const std::vector<Prediction> actual = run("model", model_, [&](auto fresh, auto gaps) {
      expected_gaps.resize(gaps.size());
      kept.read(std::as_writable_bytes(std::span(expected_gaps)));
      pool_.for_each(std::ssize(fresh), [&](int64_t i, int /*thread*/) {
        divergences[first + i] =
            kl_divergence({row(std::span(expected_gaps), i), expected[first + i].log_mass},
                          {row(gaps, i), fresh[i].log_mass});
      });
      first += fresh.size();
    });
    return {perplexity(actual), compare(expected, actual, divergences)};
  }

 private:
  // Is given the predictions of a step, and a row of gaps for each.
  using Consumer = std::function<void(std::span<const Prediction>, std::span<const Gap>)>;

  template <class T>
  std::span<T> row(std::span<T> rows, size_t index) const {
    return rows.subspan(index * width_, width_);
  }

  std::vector<Prediction> run(std::string_view side, const PlannedModel& planned,
                              const Consumer& consume) {
    const size_t total = static_cast<size_t>(windows_.count()) * (windows_.length() - 1);
    size_t done = 0;
    options_.on_progress(side, done, total);
    WindowReader reader(planned);

    std::vector<Prediction> predictions;
    std::vector<Gap> gaps;
    const auto visit = [&](int rows, std::span<const Token> scored, std::span<const float> logits) {
      options_.on_progress(side, done += rows, total);
      if (scored.empty()) return;
      gaps.resize(logits.size());
      predictions.resize(predictions.size() + scored.size());
      const std::span fresh = std::span(predictions).last(scored.size());
      pool_.for_each(std::ssize(fresh), [&](int64_t i, int /*thread*/) {
        fresh[i] = predict(row(logits, i), scored[i], row(std::span(gaps), i));
      });
      if (!std::ranges::all_of(fresh, [](const auto& each) { return std::isfinite(each.loss); })) {
        fail("the {}'s output is not a finite number: its weights are probably corrupt", side);
      }
      consume(fresh, gaps);
    };
    for (int i = 0; i < windows_.count(); ++i) reader.read(windows_[i], windows_.scored(), visit);
    return predictions;
  }

  Estimate perplexity(std::span<const Prediction> predictions) const {
    return exponential(mean_of(losses(predictions), windows_.scored()));
  }

  Divergence compare(std::span<const Prediction> expected, std::span<const Prediction> actual,
                     std::span<const double> divergences) const {
    std::vector<double> excess(actual.size());
    std::vector<double> agreed(actual.size());
    for (size_t i = 0; i < actual.size(); ++i) {
      excess[i] = actual[i].loss - expected[i].loss;
      agreed[i] = actual[i].likeliest == expected[i].likeliest ? 1 : 0;
    }
    const size_t window = windows_.scored();
    return {.reference_perplexity = perplexity(expected),
            .perplexity_ratio = exponential(mean_of(excess, window)),
            .mean = mean_of(divergences, window),
            .p99 = percentile_of(divergences, window, 99),
            .agreement = mean_of(agreed, window)};
  }

  const Windows& windows_;
  const PlannedModel& model_;
  const QualityOptions& options_;
  size_t width_;
  ThreadPool pool_;
};

}  // namespace

size_t kept_bytes_per_token(const Checkpoint& reference) {
  return sizeof(Gap) * read_config(reference).vocabulary;
}

Quality measure_quality(const Windows& windows, const PlannedModel& model,
                        const std::optional<PlannedModel>& reference,
                        const QualityOptions& options) {
  Evaluation evaluation(windows, model, options);
  return reference ? evaluation.against(*reference) : evaluation.alone();
}

}  // namespace lockstep
