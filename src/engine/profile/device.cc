#include "engine/profile/device.h"

#include <map>

#include "engine/profile/ops.h"

namespace lockstep::profile {
namespace {

// A back end knows only its own ops.
template <class Interface>
const Interface& unwrapped(const Interface& op) {
  return static_cast<const Marking<Interface>&>(op).inner();
}

class ProfiledBackend final : public WrappedBackend {
  using Inner = WrappedBackend;

 public:
  explicit ProfiledBackend(std::unique_ptr<Backend> inner)
      : Inner(std::move(inner)), recorder_(Inner::make_profiler()) {}

  Recorder& recorder() { return recorder_; }

  std::unique_ptr<Projection> make_projection(std::span<const Tensor> parts,
                                              std::span<const float> bias) override {
    return wrap<Marked<Projection>>(Inner::make_projection(parts, bias), projection_sites(parts));
  }
  std::unique_ptr<GatedProjection> make_gated_projection(const Tensor& gate,
                                                         const Tensor& up) override {
    return wrap<Marked<GatedProjection>>(Inner::make_gated_projection(gate, up),
                                         gated_projection_sites(gate, up));
  }
  std::unique_ptr<ResidualProjection> make_residual_projection(const Tensor& weights,
                                                               const Norm& norm) override {
    return wrap<Marked<ResidualProjection>>(Inner::make_residual_projection(weights, norm),
                                            residual_projection_sites(weights));
  }
  std::shared_ptr<const TokenTable> make_token_table(const Tensor& weights) override {
    auto table = Inner::make_token_table(weights);
    tables_[table.get()] = static_cast<const TensorInfo&>(weights);
    return table;
  }
  std::unique_ptr<Embedding> make_embedding(std::shared_ptr<const TokenTable> table,
                                            const Norm& norm) override {
    return wrap<Marked<Embedding>>(Inner::make_embedding(table, norm),
                                   embedding_sites(tables_.at(table.get())));
  }
  std::unique_ptr<Head> make_head(std::shared_ptr<const TokenTable> table) override {
    return wrap<Marked<Head>>(Inner::make_head(table), head_sites(tables_.at(table.get())));
  }
  std::unique_ptr<Attention> make_attention(const AttentionSpec& spec) override {
    return wrap<MarkedAttention>(Inner::make_attention(spec), attention_sites(spec.shape));
  }
  std::unique_ptr<GatedDelta> make_gated_delta(const GatedDeltaSpec& spec) override {
    return wrap<Marked<GatedDelta>>(Inner::make_gated_delta(spec), gated_delta_sites(spec.shape));
  }
  std::unique_ptr<Experts> make_experts(const ExpertsSpec& spec) override {
    return wrap<MarkedExperts>(Inner::make_experts(spec), experts_sites(spec));
  }
  std::unique_ptr<HyperConnection> make_hyper_connection(const HyperConnectionSpec& spec) override {
    return wrap<MarkedHyperConnection>(Inner::make_hyper_connection(spec),
                                       hyper_connection_sites(spec));
  }
  std::unique_ptr<NgramLookup> make_ngram_lookup(const NgramLookupSpec& spec) override {
    return wrap<Marked<NgramLookup>>(Inner::make_ngram_lookup(spec), ngram_lookup_sites(spec));
  }
  std::unique_ptr<NgramInjection> make_ngram_injection(const NgramInjectionSpec& spec) override {
    return wrap<Marked<NgramInjection>>(Inner::make_ngram_injection(spec),
                                        ngram_injection_sites(spec));
  }
  std::unique_ptr<Sampler> make_sampler(const SamplerShape& shape) override {
    logits_ = shape.logits;
    auto sampler = wrap<MarkedSampler>(Inner::make_sampler(shape), logit_sites("sampler", logits_));
    sampler_ = sampler.get();
    return sampler;
  }

  std::unique_ptr<Tap> make_tap() override {
    return wrap<Marked<Tap>>(Inner::make_tap(), {{"tap"}});
  }
  std::unique_ptr<Gather> make_gather(const Norm& norm) override {
    return wrap<Marked<Gather>>(Inner::make_gather(norm), {{"gather"}});
  }
  std::unique_ptr<BlockAttention> make_block_attention(const BlockAttentionSpec& spec) override {
    return wrap<MarkedBlockAttention>(Inner::make_block_attention(spec),
                                      block_attention_sites(spec));
  }
  std::unique_ptr<BlockConvolution> make_block_convolution(
      const BlockConvolutionSpec& spec) override {
    return wrap<MarkedBlockConvolution>(Inner::make_block_convolution(spec),
                                        block_convolution_sites(spec.shape));
  }
  std::unique_ptr<Selector> make_selector(const Sampler& sampler,
                                          const SelectorSpec& spec) override {
    return wrap<MarkedSelector>(Inner::make_selector(unwrapped(sampler), spec),
                                logit_sites("selector", logits_));
  }
  std::unique_ptr<DraftSteps> make_draft_steps(const Sampler& sampler,
                                               const Selector& selector) override {
    return wrap<MarkedDraftSteps>(Inner::make_draft_steps(unwrapped(sampler), unwrapped(selector)),
                                  draft_steps_sites());
  }

  std::unique_ptr<Clock> make_clock() override {
    return wrap<MarkedClock>(Inner::make_clock(), {{"clock"}});
  }
  std::unique_ptr<Program> make_program(Program::Pass pass) override {
    return std::make_unique<NotedProgram>(
        *this, Inner::make_program([this, pass = std::move(pass)](const Step& step) {
          recorder_.begin_pass();
          pass(step);
        }));
  }

 private:
  struct NotedProgram final : Program {
    NotedProgram(ProfiledBackend& backend, std::unique_ptr<Program> inner)
        : backend(backend), inner(std::move(inner)) {}

    void run(const Step& step) override {
      inner->run(step);
      const Sampler* sampler = backend.sampler_;
      backend.recorder_.end_step(step, sampler ? sampler->verdicts() : std::span<const Verdict>());
    }

    ProfiledBackend& backend;
    std::unique_ptr<Program> inner;
  };

  template <class Wrapper, class Interface>
  std::unique_ptr<Interface> wrap(std::unique_ptr<Interface> inner, Sites sites) {
    return std::make_unique<Wrapper>(recorder_, std::move(inner), std::move(sites));
  }

  Recorder recorder_;
  std::map<const TokenTable*, TensorInfo> tables_;
  const Sampler* sampler_ = nullptr;
  int logits_ = 0;
};

}  // namespace

std::unique_ptr<Backend> ProfiledDevice::open(const Capacity& capacity) {
  auto backend = std::make_unique<ProfiledBackend>(WrappedDevice::open(capacity));
  recorder_ = &backend->recorder();
  return backend;
}

}  // namespace lockstep::profile
