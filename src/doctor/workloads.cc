#include "doctor/workloads.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "ops/experts.h"
#include "ops/hyper_connection.h"

namespace lockstep::doctor {
namespace {

constexpr int kWidth = 512;
constexpr int kHidden = 256;
constexpr AttentionShape kHybridHeads{
    .query_heads = 4, .kv_heads = 2, .head_size = 256, .gated = true};

std::vector<float> frequencies(int count) {
  std::vector<float> values(count);
  for (int i = 0; i < count; ++i) values[i] = static_cast<float>(std::pow(1e6, -1.0 * i / count));
  return values;
}

AttentionSpec attention_spec(Rig& rig, const AttentionShape& shape) {
  return {shape, rig.norm(shape.head_size), rig.norm(shape.head_size), frequencies(32)};
}

GatedDeltaSpec gated_delta_spec(Rig& rig) {
  const GatedDeltaShape shape{.key_heads = 2, .value_heads = 4};
  GatedDeltaSpec spec{shape,
                      rig.normal(size_t{GatedDeltaShape::kConvTaps} * shape.conv_channels(), 0.5F),
                      rig.normal(shape.value_heads, 1, -3), rig.normal(shape.value_heads),
                      rig.norm(GatedDeltaShape::kHeadSize)};
  for (float& decay : spec.decay) decay = -std::exp(decay);
  return spec;
}

// Two lanes of equal rows.
Step step_at(int position, int rows) {
  return {.tokens = std::vector<Token>(size_t{2} * rows),
          .lanes = {{0, position, 0, rows}, {1, position, rows, rows}}};
}

// The rows of each part end inside a tile.
void project(Rig& rig, std::initializer_list<DType> types) {
  constexpr int kRows = 136;
  std::vector<Tensor> parts;
  for (const DType type : types) parts.push_back(rig.weights(type, kRows, kWidth));
  const auto x = rig.operand(kWidth);
  const auto out = rig.rows(kRows * static_cast<int>(parts.size()));
  const auto op = rig.backend().make_projection(parts, rig.normal(out.width));
  rig.run({fmt::format("a projection with {} weights", traits(parts[0].type).name),
           *op,
           {x},
           {out},
           [&](const Step& step) { op->run(step, *x, *out); }});
}

void attend(Rig& rig, const AttentionSpec& spec, const decltype(Rig::Job::adjust)& adjust = {}) {
  const auto in = rig.rows(spec.shape.input_width());
  const auto out = rig.operand(spec.shape.output_width());
  const auto op = rig.backend().make_attention(spec);
  rig.run(
      {fmt::format("{}attention with heads of {}", adjust ? "sparse " : "", spec.shape.head_size),
       *op,
       {in},
       {out},
       [&](const Step& step) { op->run(step, *in, *out); },
       adjust});
}

}  // namespace

void projections(Rig& rig) {
  project(rig, {DType::kQ4_K, DType::kQ5_K, DType::kQ6_K});
  project(rig, {DType::kF16, DType::kQ5_1});
  project(rig, {DType::kMQ4V2});

  const auto x = rig.operand(kWidth);
  const auto out = rig.operand(kHidden);
  const Tensor gate = rig.weights(DType::kIQ4_XS, kHidden, kWidth);
  const auto gated =
      rig.backend().make_gated_projection(gate, rig.weights(gate.type, kHidden, kWidth));
  rig.run({"a gated projection", *gated, {x}, {out}, [&](const Step& step) {
             gated->run(step, *x, *out);
           }});

  const auto sum = rig.rows(kHidden);
  const Tensor weights = rig.weights(DType::kQ8_0, kHidden, kWidth);
  const auto added = rig.backend().make_residual_projection(weights, rig.norm(kHidden));
  rig.run({"a residual projection", *added, {x, sum}, {sum, out}, [&](const Step& step) {
             added->run(step, *x, *sum, *out);
           }});
}

void wide_projections(Rig& rig) {
  for (const int columns : {5120, 6144, 17408}) {
    const Tensor weights = rig.weights(DType::kIQ4_XS, kHidden, columns);
    const auto x = rig.operand(columns);
    const auto out = rig.rows(kHidden);
    const auto op = rig.backend().make_projection({&weights, 1}, {});
    rig.run({fmt::format("a projection of {} columns", columns),
             *op,
             {x},
             {out},
             [&](const Step& step) { op->run(step, *x, *out); }},
            std::array{step_at(0, 1), step_at(0, 8)});
  }
}

void experts(Rig& rig) {
  constexpr ExpertsShape kShape{.count = 8, .used = 2, .hidden = kHidden, .shared_hidden = kHidden};
  const auto weights = [&](int count) -> ExpertWeights {
    return {rig.weights(DType::kIQ4_XS, count * kHidden, kHidden),
            rig.weights(DType::kIQ4_XS, count * kHidden, kHidden),
            rig.weights(DType::kQ8_0, count * kHidden, kHidden)};
  };
  const float deviation = 1 / std::sqrt(float{kHidden});
  const auto x = rig.operand(kHidden);
  const auto out = rig.rows(kHidden);
  const auto op = rig.backend().make_experts(
      {kShape, rig.normal(size_t{kHidden} * kShape.count, deviation),
       rig.normal(kHidden, deviation), weights(kShape.count), weights(1), rig.norm(kHidden)});
  rig.run({"experts", *op, {x}, {out}, [&](const Step& step) { op->run(step, *x, *out); }});
}

void gated_delta(Rig& rig) {
  const GatedDeltaSpec spec = gated_delta_spec(rig);
  const auto in = rig.rows(spec.shape.input_width());
  const auto out = rig.operand(spec.shape.output_width());
  const auto op = rig.backend().make_gated_delta(spec);
  rig.run(
      {"Gated DeltaNet", *op, {in}, {out}, [&](const Step& step) { op->run(step, *in, *out); }});
}

void streams(Rig& rig) {
  constexpr StreamShape kShape{.count = 4, .width = 128, .rank = 32};
  const auto branch = rig.rows(kShape.width);
  const auto values = rig.rows(kShape.values());
  const auto gates = rig.rows(kShape.count);
  const auto x = rig.operand(kShape.width);
  const auto op = rig.backend().make_hyper_connection(
      {kShape, rig.norm(kShape.values()), rig.weights(DType::kF16, kShape.rank, kShape.values()),
       rig.weights(DType::kF16, kShape.values(), kShape.rank),
       rig.weights(DType::kF16, kShape.count, kShape.values())});
  rig.run({"a hyper-connection",
           *op,
           {branch, values, gates},
           {values, gates, x},
           [&](const Step& step) { op->run(step, *branch, {*values, *gates}, *x); }});
}

// Not with k3v8, where two right routes may give a key different codes.
void attention(Rig& rig) {
  attend(rig, attention_spec(rig, kHybridHeads));
  attend(rig, attention_spec(rig, {4, 1, 128, false, KvFormat::kF16}));
  attend(rig, attention_spec(rig, {6, 2, 64}));
}

// Of two blocks that score nearly alike, a right route may take either. So the indexer's inputs lie
// in the two last columns of a head, which are not turned, and give the blocks distinct scores.
void sparse_attention(Rig& rig) {
  constexpr IndexerShape kIndexer{.heads = 2, .head_size = 128, .blocks = 16};
  AttentionSpec spec = attention_spec(rig, kHybridHeads);
  spec.shape.indexer = kIndexer;
  spec.index_query_norm = spec.index_key_norm = {std::vector<float>(kIndexer.head_size, 1), 1e-6F};
  attend(rig, spec, [&](int position, std::span<float> row) {
    const std::span<float> index = row.last(kIndexer.input_width());
    std::ranges::fill(index, 0);
    for (int head = 1; head <= kIndexer.heads; ++head) index[head * kIndexer.head_size - 1] = 1;
    index.last(2)[0] = 2;
    index.last(2)[1] = static_cast<float>(1 + position / kIndexBlock * 37 % 64) / 64;
  });
}

void block_attention(Rig& rig) {
  constexpr BlockAttentionShape kShape{.query_heads = 8, .kv_heads = 2, .head_size = 128};
  const auto context = rig.rows(kShape.context_width());
  const auto in = rig.rows(kShape.input_width());
  const auto out = rig.operand(kShape.output_width());
  const auto op = rig.backend().make_block_attention(
      {kShape,
       {{rig.norm(kShape.head_size), rig.norm(kShape.head_size), 150}},
       frequencies(kShape.head_size / 2)});
  rig.run({"", *op, {context}, {}, [&](const Step& step) { op->store(step, *context); }},
          std::array{step_at(0, 128), step_at(128, 70)});
  rig.run({"a block drafter's attention",
           *op,
           {in},
           {out},
           [&](const Step& step) { op->run(step, 0, *in, *out); }},
          std::array{step_at(198, 8), step_at(198, 16)});
}

void every_op(Rig& rig) {
  for (const auto workload :
       {projections, experts, gated_delta, streams, attention, sparse_attention, block_attention}) {
    workload(rig);
  }
}

void layers(Rig& rig) {
  Backend& backend = rig.backend();
  const auto weights = [&](int rows, int columns) {
    return rig.weights(DType::kMQ4V2, rows, columns);
  };
  const auto start = [&](int rows) {
    return backend.make_projection(std::array{weights(rows, kHidden)}, {});
  };
  const auto end = [&](int columns) {
    const Norm norm = rig.norm(kHidden);
    return backend.make_residual_projection(weights(kHidden, columns), norm);
  };
  const GatedDeltaSpec spec = gated_delta_spec(rig);
  constexpr AttentionShape kHeads{.query_heads = 2, .kv_heads = 1, .head_size = 256};
  static_assert(kHeads.output_width() == kWidth);

  const auto residual = rig.rows(kHidden);
  const auto x = rig.operand(kHidden);
  const auto normed = rig.operand(kHidden);
  const auto mixed = rig.operand(kWidth);
  const auto delta_rows = rig.rows(spec.shape.input_width());
  const auto attention_rows = rig.rows(kHeads.input_width());
  const auto delta = backend.make_gated_delta(spec);
  const auto heads = backend.make_attention(attention_spec(rig, kHeads));
  const Tensor gate = weights(kWidth, kHidden);
  const auto gated = backend.make_gated_projection(gate, weights(kWidth, kHidden));
  const std::array starts{start(delta_rows.width), start(attention_rows.width)};
  const std::array ends{end(kWidth), end(kWidth), end(kWidth)};
  const auto pass = [&](const Step& step) {
    starts[0]->run(step, *x, *delta_rows);
    delta->run(step, *delta_rows, *mixed);
    ends[0]->run(step, *mixed, *residual, *normed);
    gated->run(step, *normed, *mixed);
    ends[1]->run(step, *mixed, *residual, *normed);
    starts[1]->run(step, *normed, *attention_rows);
    heads->run(step, *attention_rows, *mixed);
    ends[2]->run(step, *mixed, *residual, *normed);
  };
  rig.run({"a chain of layers", *gated, {residual, x}, {residual, normed}, pass});
}

}  // namespace lockstep::doctor
