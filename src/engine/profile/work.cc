#include "engine/profile/work.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "ops/hyper_connection.h"
#include "ops/ngram.h"

namespace lockstep::profile {
namespace {

// The bytes of a value. A back end's operands are narrower or wider, by little beside the weights.
constexpr double kFloat = 4;
constexpr double kHalf = 2;
constexpr double kOperand = kHalf;
constexpr double kAddAndNorm = 2 * kFloat + kOperand;

// Work that follows from the counts of lanes and rows.
struct Linear {
  Work operator()(const StepSize& step) const {
    const int rows = of_outputs ? step.outputs : step.rows();
    if (rows == 0) return {};
    return {weights + lane_bytes * std::ssize(step.lanes) + row_bytes * rows, row_flops * rows};
  }

  double weights = 0;
  double lane_bytes = 0;
  double row_bytes = 0;
  double row_flops = 0;
  bool of_outputs = false;
};

Linear product(std::span<const TensorInfo> matrices, double row_bytes) {
  Linear work{.row_bytes = row_bytes};
  for (const TensorInfo& matrix : matrices) {
    work.weights += matrix.size_bytes();
    work.row_flops += 2.0 * matrix.rows * matrix.columns;
  }
  return work;
}

int64_t rows_of(std::span<const TensorInfo> matrices) {
  int64_t rows = 0;
  for (const TensorInfo& matrix : matrices) rows += matrix.rows;
  return rows;
}

std::string types_of(std::span<const TensorInfo> matrices) {
  std::vector<std::string_view> names;
  for (const TensorInfo& matrix : matrices) {
    const std::string_view name = traits(matrix.type).name;
    if (std::ranges::find(names, name) == names.end()) names.push_back(name);
  }
  return fmt::format("{}", fmt::join(names, "+"));
}

// Of matrices that share an input, with the bytes of a row of the result.
Site product_site(const char* op, const std::vector<TensorInfo>& matrices, double result_bytes,
                  bool of_outputs = false) {
  const int64_t columns = matrices.front().columns;
  Linear work = product(matrices, kOperand * columns + result_bytes);
  work.of_outputs = of_outputs;
  return {op, fmt::format("{}x{} {}", rows_of(matrices), columns, types_of(matrices)), work};
}

std::string heads_of(const auto& shape) {
  return fmt::format("{}/{}x{}", shape.query_heads, shape.kv_heads, shape.head_size);
}

// A tree of drafts counts as a chain. Sparse rows count as choosing different blocks.
Work attend(const AttentionShape& shape, const StepSize& step) {
  const IndexerShape& indexer = shape.indexer;
  const double position_bytes = double(shape.page_bytes() - indexer.page_bytes()) / kPageTokens;
  Work work{step.rows() * (kFloat * shape.input_width() + kOperand * shape.output_width())};
  for (const StepSize::Part& lane : step.lanes) {
    const int end = lane.position + lane.rows;
    double pairs = 0;
    for (int length = lane.position + 1; length <= end; ++length) {
      const int blocks = length / kIndexBlock;
      const int unseen = indexer.heads > 0 ? std::max(0, blocks - indexer.blocks) : 0;
      pairs += shape.causal ? length - unseen * kIndexBlock : end;
      work.flops += 2.0 * indexer.heads * indexer.head_size * blocks;
    }
    const int block_keys = end / kIndexBlock;
    work.bytes += std::min<double>(end, pairs) * position_bytes;
    work.bytes += kHalf * indexer.head_size * block_keys;
    work.flops += 4 * pairs * shape.output_width();
  }
  return work;
}

StepSize ahead(const StepSize& given, int offset, int rows, int outputs) {
  StepSize step;
  for (const StepSize::Part& lane : given.lanes) {
    if (!lane.looks_ahead) continue;
    step.lanes.push_back({lane.position + lane.kept + offset, rows});
    step.outputs += outputs;
  }
  return step;
}

}  // namespace

StepSize StepSize::of(const Step& step, std::span<const Verdict> verdicts) {
  StepSize size{.outputs = static_cast<int>(step.outputs.size()), .lookahead = step.lookahead};
  for (size_t i = 0; i < step.lanes.size(); ++i) {
    const Lane& lane = step.lanes[i];
    const int kept = lane.replying ? 1 + std::popcount(verdicts[i].accepted) : lane.rows;
    size.lanes.push_back({lane.position, lane.rows, kept, lane.looks_ahead});
  }
  return size;
}

int StepSize::rows() const {
  int rows = 0;
  for (const Part& lane : lanes) rows += lane.rows;
  return rows;
}

StepSize StepSize::committed() const {
  StepSize step;
  for (const Part& lane : lanes) step.lanes.push_back({lane.position, lane.kept});
  return step;
}

StepSize StepSize::block() const { return ahead(*this, 0, 1 + lookahead, lookahead); }
StepSize StepSize::single() const { return ahead(*this, -1, 1, 1); }

double share_read(const ExpertsShape& experts, double rows) {
  return 1 - std::pow(1 - double(experts.used) / experts.count, rows);
}

Sites projection_sites(std::span<const Tensor> parts) {
  const std::vector<TensorInfo> matrices(parts.begin(), parts.end());
  return {product_site("projection", matrices, kFloat * rows_of(matrices))};
}

Sites gated_projection_sites(const TensorInfo& gate, const TensorInfo& up) {
  return {product_site("gated projection", {gate, up}, kOperand * gate.rows)};
}

Sites residual_projection_sites(const TensorInfo& weights) {
  return {product_site("residual projection", {weights}, kAddAndNorm * weights.rows)};
}

Sites embedding_sites(const TensorInfo& table) {
  return {{"embedding", fmt::format("{} {}", table.columns, traits(table.type).name),
           Linear{.row_bytes = table.row_bytes() + (kFloat + kOperand) * table.columns}}};
}

Sites head_sites(const TensorInfo& table) {
  return {product_site("head", {table}, kFloat * table.rows, true)};
}

Sites attention_sites(const AttentionShape& shape) {
  const double stored = double(shape.page_bytes()) / kPageTokens;
  return {{shape.indexer.heads > 0 ? "sparse attention" : "attention", heads_of(shape),
           std::bind_front(attend, shape)},
          {"attention store", heads_of(shape),
           Linear{.row_bytes = 2 * kFloat * shape.kv_heads * shape.head_size + stored}}};
}

// The recurrence takes, for each value of the state, a multiply and three multiply-adds.
Sites gated_delta_sites(const GatedDeltaShape& shape) {
  constexpr int kSize = GatedDeltaShape::kHeadSize;
  return {{"gated delta", fmt::format("{}/{}x{}", shape.value_heads, shape.key_heads, kSize),
           Linear{.lane_bytes = 2.0 * shape.slot_bytes(),
                  .row_bytes = kFloat * shape.input_width() + kOperand * shape.output_width(),
                  .row_flops = 7.0 * shape.value_heads * kSize * kSize}}};
}

Sites experts_sites(const ExpertsSpec& spec) {
  const ExpertsShape& shape = spec.shape;
  const int64_t width = spec.routed.gate.columns;
  const std::vector<TensorInfo> routed{spec.routed.gate, spec.routed.up, spec.routed.down};
  const std::vector<TensorInfo> always{
      spec.shared.gate, spec.shared.up, spec.shared.down, {DType::kF32, shape.count + 1, width}};
  const auto site = [&](double result_bytes) -> Site {
    return {"experts",
            fmt::format("{} of {}, {}x{} {}", shape.used, shape.count, shape.hidden, width,
                        types_of(routed)),
            [shape, all = product(routed, 0),
             rest = product(always, (kOperand + result_bytes) * width)](const StepSize& step) {
              Work work = rest(step);
              work.bytes += all.weights * share_read(shape, step.rows());
              work.flops += all.row_flops * step.rows() * shape.used / shape.count;
              return work;
            }};
  };
  return {site(kFloat), site(kAddAndNorm)};
}

Sites hyper_connection_sites(const HyperConnectionSpec& spec) {
  std::vector<TensorInfo> matrices{spec.down, spec.up};
  if (spec.inject) matrices.push_back(*spec.inject);
  const std::string shape = fmt::format("{}x{}", spec.shape.count, spec.shape.width);
  const std::string ranked = fmt::format("{}, {} {}", shape, spec.shape.rank, types_of(matrices));
  const double streams = kFloat * spec.shape.values();
  const double row = kFloat * spec.shape.width;
  const double operand = kOperand * spec.shape.width;
  return {{"streams start", ranked, product(matrices, row + streams + operand)},
          {"streams", ranked, product(matrices, row + 2 * streams + operand)},
          {"streams write", shape, Linear{.row_bytes = row + 2 * streams}},
          {"streams read", ranked, product(matrices, streams + operand)},
          {"streams average", shape, Linear{.row_bytes = streams + row}}};
}

Sites ngram_lookup_sites(const NgramLookupSpec& spec) {
  const NgramShape& shape = spec.shape;
  const double looked_up = shape.all_heads() * spec.table.front().row_bytes();
  return {{"n-gram lookup", fmt::format("{}x{}", shape.all_heads(), shape.head_size),
           Linear{.row_bytes = looked_up + kOperand * shape.width()}}};
}

// Each row reads three earlier ones, which a short lane finds in its slot.
Sites ngram_injection_sites(const NgramInjectionSpec& spec) {
  const StreamShape& streams = spec.streams;
  return {{"n-gram injection", fmt::format("{}x{}", streams.count, streams.width),
           Linear{.weights = kFloat * (NgramShape::kConvTaps + 3) * streams.values(),
                  .lane_bytes = kFloat * NgramShape::kConvTaps * streams.values(),
                  .row_bytes = kFloat * (3 * streams.values() + streams.width)}}};
}

Sites logit_sites(const char* op, int logits) {
  return {{op, std::to_string(logits), Linear{.row_bytes = kFloat * logits, .of_outputs = true}}};
}

Sites block_attention_sites(const BlockAttentionSpec& spec) {
  const BlockAttentionShape& shape = spec.shape;
  const double stored = (kFloat + kHalf) * shape.context_width() * std::ssize(spec.layers);
  Sites sites{{"block attention store", heads_of(shape), Linear{.row_bytes = stored}}};
  for (const BlockAttentionSpec::Layer& layer : spec.layers) {
    const auto work = [shape, window = layer.window](const StepSize& step) {
      Work work{step.rows() * (kFloat * shape.input_width() + kOperand * shape.output_width())};
      for (const StepSize::Part& lane : step.lanes) {
        const int context = std::min(lane.position, window - 1);
        work.bytes += kHalf * shape.context_width() * context;
        work.flops += 4.0 * shape.output_width() * lane.rows * (context + lane.rows);
      }
      return work;
    };
    sites.push_back({"block attention", heads_of(shape), work});
  }
  return sites;
}

Sites block_convolution_sites(const BlockConvolutionShape& shape) {
  const auto site = [&](double value_bytes) -> Site {
    return {"convolution", fmt::format("{}x{}", shape.taps, shape.width),
            Linear{.weights = kFloat * shape.taps * shape.width,
                   .row_bytes = value_bytes * shape.width + kFloat * shape.coefficients() / 2}};
  };
  return {site(2 * kOperand), site(kFloat + kAddAndNorm)};
}

Sites draft_steps_sites() {
  return {{.op = "derive step", .derive = &StepSize::committed, .phase = Phase::kCommit},
          {.op = "derive step", .derive = &StepSize::block, .phase = Phase::kDraft},
          {.op = "derive step", .derive = &StepSize::single, .phase = Phase::kDraft}};
}

}  // namespace lockstep::profile
