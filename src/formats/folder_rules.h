// How each tensor of a Hugging Face folder relates to its counterpart in a Checkpoint.
#pragma once

#include <string_view>

#include "formats/architectures.h"

namespace lockstep::folder {

enum class Values {
  kKept,
  kF32,
  kNorm,   // F32, with the hybrids' 1 added
  kDecay,  // F32, -exp
};

// Where a tensor has GDN value heads.
enum class Heads { kNone, kRows, kRowsAfterKeys, kColumns, kOneRowEach, kOneColumnEach };

struct Rule {
  std::string_view from;  // in a folder
  std::string_view to;    // in a Checkpoint
  Values values = Values::kKept;
  Heads heads = Heads::kNone;
};

// What comes before a rule's names: nothing, that of the MTP head, or that of a layer.
enum class Scope { kModel, kMtp, kLayer };

// The rule that has `name` on the given side, if there is one.
const Rule* find_rule(const Architecture& architecture, Scope scope, std::string_view Rule::* side,
                      std::string_view name);

}  // namespace lockstep::folder
