// The one kind of step: a ragged batch of lanes.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/numbers.h"
#include "base/token_mask.h"
#include "ops/store.h"
#include "ops/tree.h"

namespace lockstep {

inline constexpr int kPageTokens = 64;

// Tokens of one sequence: a chunk of its prompt, or its last token and some drafts.
//
// A step commits every row but the drafts. A draft is computed as if its path were the sequence's
// own, to the bit, and an op logs what it needs to commit the row later. The slot's next step names
// the drafts that were accepted, and ops commit those before they do anything else.
struct Lane {
  int slot = 0;       // where the sequence's recurrent and sampling state lie; unique in a step
  int position = 0;   // of the first row. At 0 the sequence starts, whatever the slot held
  int first_row = 0;  // lanes lie in the step's rows one after another, with no gap
  int rows = 0;       // at least one
  // Position p is cached in page pages[p / kPageTokens]. They cover this step's rows too, and in a
  // lane that looks ahead, Step::lookahead positions more.
  std::span<const int32_t> pages;

  bool replying = false;  // every row after the first is a draft, and every row has an output
  Tree tree;              // of a reply's rows. Row i lies at position + tree.depth(i)
  RowSet accepted = 0;    // in a reply: a path of the slot's last step, up to `position`

  bool looks_ahead = false;  // a drafter is to guess what follows this step's last draw
  Token next = 0;            // what follows a chunk that does not end in a draw

  std::span<const Snapshot> snapshots;  // ascending; only of a chunk that starts on the grid

  int position_of(int row) const { return position + (replying ? tree.depth(row) : row); }

  // Calls visit(piece, snapshot) for the stretches into which its snapshots cut it, in order. The
  // snapshot is the one that is due after the piece, or null.
  template <class Visit>
  void for_each_piece(const Visit& visit) const {
    Lane piece = *this;
    for (const Snapshot& snapshot : snapshots) {
      piece.rows = first_row + snapshot.rows - piece.first_row;
      visit(piece, &snapshot);
      piece.position += piece.rows;
      piece.first_row += piece.rows;
    }
    piece.rows = first_row + rows - piece.first_row;
    if (piece.rows > 0) visit(piece, nullptr);
  }
};

// A row whose logits are wanted.
struct Output {
  static constexpr Token kDraw = -1;

  int row = 0;
  int slot = 0;
  int position = 0;  // of the token that the row predicts
  // Or a token to score. In a reply it stands for the row's draw. Of a prompt's rows only the
  // lane's last may draw.
  Token token = kDraw;
};

// Limits what a step's outputs may draw. The sampler asks as late as it can, on the thread that
// runs the step, so that masks are made while a device computes the logits.
class MaskSource {
 public:
  // Writes every word of the mask of an output that draws, with at least one token in it. Or writes
  // nothing and returns false, if the output may draw any token.
  virtual bool write(int output, TokenMask mask) noexcept = 0;

 protected:
  ~MaskSource() = default;
};

struct Step {
  std::vector<Token> tokens;    // one a row
  std::vector<Lane> lanes;      // those that reply come first
  std::vector<Output> outputs;  // in the order of their rows
  int lookahead = 0;            // positions to guess; zero exactly if no lane looks ahead
  std::vector<int> sources;     // one a row, in a step that DraftSteps made
  MaskSource* masks = nullptr;  // null if every draw is free

  int rows() const { return static_cast<int>(tokens.size()); }
};

// The most that a back end is asked to hold.
struct Capacity {
  int rows = 0;     // in a step
  int outputs = 0;  // in a step
  int slots = 0;
  int context = 0;  // positions in a sequence
  int pages = 0;    // in each attention layer's cache
  int drafts = 0;   // in a lane; up to kMaxDrafts
};

}  // namespace lockstep
