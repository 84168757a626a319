// Each projection op as a case: how to load and run it, and what it should give.
#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <functional>
#include <optional>

#include "base/numbers.h"
#include "ops/backend.h"
#include "ops/projection_reference.h"
#include "support/values.h"

namespace lockstep::testing::projections {

using Matrices = std::vector<Matrix>;
using Reference = ProjectionReference;

inline constexpr int kRows = 300;
inline constexpr std::array kFewerRows{1, 2, 7, 8, 9, 17, 33, 65, 128, 129};
inline constexpr std::array<int32_t, 18> kPages{0, 1,  2,  3,  4,  5,  6,  7,  8,
                                                9, 10, 11, 12, 13, 14, 15, 16, 17};
inline constexpr Capacity kCapacity{
    .rows = 320, .outputs = 320, .slots = 1, .context = 320, .pages = 5};
inline constexpr int kManyRows = 1100;
inline constexpr Capacity kPromptCapacity{kManyRows, kManyRows, 1, 1152, kPages.size()};

inline Step step_of(int rows) {
  const auto pages = std::span(kPages).first(divide_up(rows, kPageTokens));
  return {.tokens = std::vector<Token>(rows), .lanes = {{.rows = rows, .pages = pages}}};
}

inline int rows_of(const Tensor& tensor) { return static_cast<int>(tensor.rows); }
inline int columns_of(const Tensor& tensor) { return static_cast<int>(tensor.columns); }
inline Matrix read(const Activations& from, int rows, int width) {
  return {width, from.read(rows)};
}

// Runs ops on inputs that have a row for each row of the step.
using Runner = std::function<Matrices(const Matrices& in)>;

// An op with its weights: how to load it, and what its results should be.
struct Case {
  std::string name;
  std::function<Runner(Backend&, int most_rows)> load;
  std::function<std::vector<ExpectedRows>(const Reference&, const Matrices& in,
                                          const Matrices& out)>
      expected;
};

// Shared pointers let a Runner own what its program uses.
template <class T>
std::shared_ptr<T> shared(std::unique_ptr<T> pointer) {
  return pointer;
}

inline std::string describe(std::string_view op, std::span<const Tensor> weights) {
  std::string name(op);
  for (const Tensor& each : weights) {
    name += fmt::format(" {}[{}, {}]", traits(each.type).name, each.rows, each.columns);
  }
  return name;
}

// x -> out
inline Case projection(const std::vector<Tensor>& parts, const std::vector<float>& bias = {}) {
  int width = 0;
  for (const Tensor& part : parts) width += rows_of(part);
  const auto load = [=](Backend& backend, int most_rows) -> Runner {
    const auto op = shared(backend.make_projection(parts, bias));
    const auto x = shared(backend.make_operand(columns_of(parts[0])));
    const auto out = shared(backend.make_rows(most_rows, width));
    const auto program = shared(backend.make_program([=](auto& step) { op->run(step, *x, *out); }));
    return [=](const Matrices& in) -> Matrices {
      x->write(in[0].values);
      program->run(step_of(in[0].rows()));
      return {read(*out, in[0].rows(), width)};
    };
  };
  return {
      describe("projection", parts), load, [=](auto& fp64, auto& in, auto&) {
        const ExpectedRows out = fp64.project(parts, in[0]);
        return std::vector<ExpectedRows>{bias.empty() ? out : Reference::add(out, {width, bias})};
      }};
}

// x -> out
inline Case gated(const Tensor& gate, const Tensor& up) {
  const auto load = [=](Backend& backend, int /*most_rows*/) -> Runner {
    const auto op = shared(backend.make_gated_projection(gate, up));
    const auto x = shared(backend.make_operand(columns_of(gate)));
    const auto out = shared(backend.make_operand(rows_of(gate)));
    const auto program = shared(backend.make_program([=](auto& step) { op->run(step, *x, *out); }));
    return [=](const Matrices& in) -> Matrices {
      x->write(in[0].values);
      program->run(step_of(in[0].rows()));
      return {read(*out, in[0].rows(), rows_of(gate))};
    };
  };
  return {describe("gated", std::array{gate, up}), load, [=](auto& fp64, auto& in, auto&) {
            return std::vector<ExpectedRows>{fp64.gate(gate, up, in[0])};
          }};
}

// x, residual -> residual, normed
inline Case residual(const Tensor& weights, const Norm& norm) {
  const int width = rows_of(weights);
  const auto load = [=](Backend& backend, int most_rows) -> Runner {
    const auto op = shared(backend.make_residual_projection(weights, norm));
    const auto x = shared(backend.make_operand(columns_of(weights)));
    const auto sum = shared(backend.make_rows(most_rows, width));
    const auto normed = shared(backend.make_operand(width));
    const auto program =
        shared(backend.make_program([=](auto& step) { op->run(step, *x, *sum, *normed); }));
    return [=](const Matrices& in) -> Matrices {
      x->write(in[0].values);
      sum->write(in[1].values);
      program->run(step_of(in[0].rows()));
      return {read(*sum, in[0].rows(), width), read(*normed, in[0].rows(), width)};
    };
  };
  return {describe("residual", {&weights, 1}), load, [=](auto& fp64, auto& in, auto& out) {
            return std::vector{Reference::add(fp64.project({&weights, 1}, in[0]), in[1]),
                               fp64.norm(norm, out[0])};
          }};
}

// A feed-forward layer between the two ends of a model, which share one table unless it is untied.
struct Chain {
  Tensor table, side, gate, up, down;
  Norm first, last;
  std::optional<Tensor> untied;

  const Tensor& head() const { return untied ? *untied : table; }
};

// tokens -> embedded, its norm, that through `side`, hidden, residual, its norm, logits
inline Runner load_chain(Backend& backend, int most_rows, const Chain& weights) {
  const int width = columns_of(weights.table);
  const auto table = backend.make_token_table(weights.table);
  const auto embed = shared(backend.make_embedding(table, weights.first));
  const auto side = shared(backend.make_projection({&weights.side, 1}, {}));
  const auto gate = shared(backend.make_gated_projection(weights.gate, weights.up));
  const auto down = shared(backend.make_residual_projection(weights.down, weights.last));
  const auto head =
      shared(backend.make_head(weights.untied ? backend.make_token_table(*weights.untied) : table));
  const auto embedded = shared(backend.make_rows(most_rows, width));
  const auto sum = shared(backend.make_rows(most_rows, width));
  const auto aside = shared(backend.make_rows(most_rows, rows_of(weights.side)));
  const auto logits = shared(backend.make_rows(most_rows, rows_of(weights.table)));
  const auto first = shared(backend.make_operand(width));
  const auto last = shared(backend.make_operand(width));
  const auto hidden = shared(backend.make_operand(rows_of(weights.gate)));
  const auto program = shared(backend.make_program([=](const Step& step) {
    embed->run(step, *embedded, *first);
    embed->run(step, *sum, *first);
    side->run(step, *first, *aside);
    gate->run(step, *first, *hidden);
    down->run(step, *hidden, *sum, *last);
    head->run(step, *last, *logits);
  }));
  return [=](const Matrices& in) -> Matrices {
    const int rows = in[0].rows();
    Step step = step_of(rows);
    for (int row = 0; row < rows; ++row) {
      step.tokens[row] = static_cast<Token>(in[0].values[row]);
      step.outputs.push_back({.row = row, .position = row + 1, .token = 0});
    }
    program->run(step);
    return {read(*embedded, rows, width),
            read(*first, rows, width),
            read(*aside, rows, rows_of(weights.side)),
            read(*hidden, rows, rows_of(weights.gate)),
            read(*sum, rows, width),
            read(*last, rows, width),
            read(*logits, rows, rows_of(weights.table))};
  };
}

// Each op is checked from what the one before it left.
inline Case chain(const Chain& w) {
  return {describe("chain", std::array{w.table, w.side, w.gate, w.up, w.down}),
          [=](Backend& backend, int most_rows) { return load_chain(backend, most_rows, w); },
          [=](auto& fp64, auto& in, auto& out) {
            return std::vector{Reference::look_up(w.table, in[0]),
                               fp64.norm(w.first, out[0]),
                               fp64.project({&w.side, 1}, out[1]),
                               fp64.gate(w.gate, w.up, out[1]),
                               Reference::add(fp64.project({&w.down, 1}, out[3]), out[0]),
                               fp64.norm(w.last, out[4]),
                               fp64.project({&w.head(), 1}, out[5])};
          }};
}

}  // namespace lockstep::testing::projections
