// The steps of a drafter. They depend on what the sampler has just accepted, so a back end derives
// them where it runs, and a whole round needs no word from the host.
//
// Each call takes the step that the Program was given, once the sampler has run, and ends the step
// before it: later ops run for the result, which lasts until the next call. The result is for ops
// alone, since a back end need not fill it in on the host. Its lanes keep their order, slots and
// pages, and hold plain rows: none is replying, and none names accepted drafts.
//
// Below, a lane's anchor is the last token that it drew, and F is that token's position.
#pragma once

#include "ops/op.h"
#include "ops/step.h"

namespace lockstep {

class DraftSteps : public Op {
 public:
  // For every lane, the rows that now belong to its sequence: a prompt's chunk, or a reply's first
  // row and accepted drafts. A row's token is the one that follows it, and its source is its row in
  // `step`. There are no outputs. A chunk keeps its snapshots.
  virtual const Step& committed(const Step& step) = 0;

  // For each lane that looks ahead, 1 + step.lookahead rows from F on: the anchor, then masks. Each
  // mask has an output, whose position is the row's own.
  virtual const Step& block(const Step& step, Token mask) = 0;

  // For each lane that looks ahead, one row at F - 1 + level, with an output. At level 0 its token
  // is the anchor, and its source the row of `step` that drew it. From then on its token is what
  // the selector chose at the level before, and its source is its own index.
  virtual const Step& single(const Step& step, int level) = 0;
};

}  // namespace lockstep
