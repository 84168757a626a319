// The grammar of a reply from where it stops being free to its end.
#pragma once

#include <memory>
#include <string>

#include "chat/guide/demands.h"
#include "grammar/grammar.h"

namespace lockstep {

// One grammar serves every place where it can take over: a text begins with one of these bytes.
enum class Entry : char {
  kValue,    // the response schema's value
  kAnswer,   // that, or calls, as the demands allow
  kOpening,  // an answer, or else <think>, after which the grammar is left
  kCall,     // just after the first <tool_call>
};

// Fails with BadSchema on the response schema, and never because of a tool's.
std::shared_ptr<const grammar::Grammar> compile_answer(const Demands& demands);

// All that compile_answer() reads of the demands.
std::string answer_key(const Demands& demands);

}  // namespace lockstep
