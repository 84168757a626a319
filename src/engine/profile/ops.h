// Ops that tell a Recorder where each call of another begins and ends.
#pragma once

#include <memory>
#include <type_traits>
#include <vector>

#include "engine/profile/recorder.h"
#include "ops/experts.h"
#include "ops/hyper_connection.h"
#include "ops/kv_cache.h"
#include "ops/ngram.h"

namespace lockstep::profile {

template <class Interface>
class Marking : public Interface {
 public:
  Marking(Recorder& recorder, std::unique_ptr<Interface> inner, Sites sites)
      : recorder_(recorder), inner_(std::move(inner)) {
    for (Site& site : sites) {
      site.route = inner_->route();
      sites_.push_back(recorder.keep(std::move(site)));
    }
  }

  std::string_view route() const final { return inner_->route(); }
  Interface& inner() const { return *inner_; }

 protected:
  // It lasts for the statement, as in  marked()->run(step).
  struct Call {
    ~Call() { recorder.end_op(); }
    Interface* operator->() const { return op; }

    Recorder& recorder;
    Interface* op;
  };

  Call marked(int site = 0) {
    recorder_.begin_op(sites_[site]);
    return {recorder_, inner_.get()};
  }

 private:
  Recorder& recorder_;
  std::unique_ptr<Interface> inner_;
  std::vector<const Site*> sites_;
};

template <class Interface>
struct MarkingWithState : Marking<Interface> {
  using Marking<Interface>::Marking;
  void list_regions(int slot, std::vector<Region>& regions) const final {
    this->inner().list_regions(slot, regions);
  }
};

template <class Interface>
using MarkingBase = std::conditional_t<std::is_base_of_v<SlotState, Interface>,
                                       MarkingWithState<Interface>, Marking<Interface>>;

// For the ops whose only call is run(). The others follow.
template <class Interface, class Run = decltype(&Interface::run)>
struct Marked;

template <class Interface, class... Arguments>
struct Marked<Interface, void (Interface::*)(Arguments...)> final : MarkingBase<Interface> {
  using Base = MarkingBase<Interface>;
  using Base::Base;
  void run(Arguments... arguments) override { this->marked()->run(arguments...); }
};

struct MarkedAttention final : Marking<Attention>, KvCache {
  using Marking::Marking;
  void run(const Step& step, const Rows& in, Operand& out) override {
    marked(0)->run(step, in, out);
  }
  void store(const Step& step, const Rows& in) override { marked(1)->store(step, in); }
  void save_page(int32_t page, std::span<std::byte> to) const override {
    cache_of(inner()).save_page(page, to);
  }
  void restore_page(int32_t page, std::span<const std::byte> from) override {
    cache_of(inner()).restore_page(page, from);
  }
};

struct MarkedExperts final : Marking<Experts> {
  using Marking::Marking;
  void run(const Step& step, const Operand& x, Rows& out) override { marked(0)->run(step, x, out); }
  void add(const Step& step, const Operand& x, Rows& residual, Operand& normed) override {
    marked(1)->add(step, x, residual, normed);
  }
};

struct MarkedHyperConnection final : Marking<HyperConnection> {
  using Marking::Marking;
  void start(const Step& step, const Rows& first, Streams streams, Operand& x) override {
    marked(0)->start(step, first, streams, x);
  }
  void run(const Step& step, const Rows& branch, Streams streams, Operand& x) override {
    marked(1)->run(step, branch, streams, x);
  }
  void write(const Step& step, const Rows& branch, Streams streams) override {
    marked(2)->write(step, branch, streams);
  }
  void read(const Step& step, Streams streams, Operand& x) override {
    marked(3)->read(step, streams, x);
  }
  void average(const Step& step, const Rows& values, Rows& mean) override {
    marked(4)->average(step, values, mean);
  }
};

struct MarkedSampler final : Marking<Sampler> {
  using Marking::Marking;
  void start(int slot, const Sampling& sampling, std::span<const Token> prompt,
             std::span<const Token> reply) override {
    inner().start(slot, sampling, prompt, reply);
  }
  void run(const Step& step, const Rows& logits) override { marked()->run(step, logits); }
  std::span<const Draw> draws() const override { return inner().draws(); }
  std::span<const Verdict> verdicts() const override { return inner().verdicts(); }
};

struct MarkedBlockAttention final : MarkingWithState<BlockAttention> {
  using MarkingWithState::MarkingWithState;
  void store(const Step& step, const Rows& in) override { marked(0)->store(step, in); }
  void run(const Step& step, int layer, const Rows& in, Operand& out) override {
    marked(1 + layer)->run(step, layer, in, out);
  }
};

struct MarkedBlockConvolution final : Marking<BlockConvolution> {
  using Marking::Marking;
  void before(const Step& step, const Operand& x, const Rows& coefficients, Operand& out) override {
    marked(0)->before(step, x, coefficients, out);
  }
  void after(const Step& step, const Rows& u, const Rows& coefficients, Rows& residual,
             Operand& normed) override {
    marked(1)->after(step, u, coefficients, residual, normed);
  }
};

struct MarkedSelector final : Marking<Selector> {
  using Marking::Marking;
  void choose_block(const Step& step, const Rows& logits, const Rows* hidden) override {
    marked()->choose_block(step, logits, hidden);
  }
  void choose_level(const Step& step, int level, const Rows& logits) override {
    marked()->choose_level(step, level, logits);
  }
  std::span<const DraftLevel, kMaxDrafts> levels(int n) const override { return inner().levels(n); }
};

struct MarkedDraftSteps final : Marking<DraftSteps> {
  using Marking::Marking;
  const Step& committed(const Step& step) override { return marked(0)->committed(step); }
  const Step& block(const Step& step, Token mask) override { return marked(1)->block(step, mask); }
  const Step& single(const Step& step, int level) override {
    return marked(2)->single(step, level);
  }
};

struct MarkedClock final : Marking<Clock> {
  using Marking::Marking;
  void mark(int index) override { marked()->mark(index); }
  double seconds(int from, int to) const override { return inner().seconds(from, to); }
};

}  // namespace lockstep::profile
