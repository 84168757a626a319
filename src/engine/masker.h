#pragma once

#include <exception>
#include <span>
#include <vector>

#include "engine/sequence.h"
#include "ops/step.h"

namespace lockstep {

// Puts the sequences' guides between a step and the sampler. A guide that fails on a row ends its
// request only if the reply reaches that row, as it would have without drafts.
class Masker final : public MaskSource {
 public:
  explicit Masker(const Capacity& capacity);

  // Gives the step its masks, unless all its draws are free. The sequences must not move until the
  // last call of follow().
  void attach(Step& step, std::span<Sequence> running);
  bool write(int output, TokenMask mask) noexcept override;
  // An output's draw joins its reply.
  void follow(int output, Token token);

 private:
  struct Row {
    Guide* guide = nullptr;
    DraftTree::Path path;
    bool restricted = false;
    std::exception_ptr failure;
  };

  std::vector<const Sequence*> slots_;
  std::vector<Row> rows_;  // of each output
};

}  // namespace lockstep
