#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "chat/reply.h"
#include "chat/request.h"

namespace lockstep {

// What a request asks of its reply. It refers to the request's strings.
struct Demands {
  enum class Calls {
    kForbidden,  // though the prompt shows tools
    kFree,       // the model's own affair, as is a request without tools
    kHeld,       // one that begins is held to `callees`
    kRequired,   // the answer is nothing else
  };
  struct Callee {
    std::string_view name;
    std::string_view schema;  // empty leaves the arguments free
  };

  bool has_grammar() const { return schema || calls >= Calls::kHeld; }
  bool any() const { return schema || calls != Calls::kFree || think_budget; }

  Reasoning reasoning = Reasoning::kNone;
  std::optional<int> think_budget;  // unset if the reply cannot reason
  std::optional<std::string_view> schema;
  std::string_view answer_start;  // what the prompt already holds of the schema's value
  Calls calls = Calls::kFree;
  CallSyntax syntax = CallSyntax::kNone;
  std::vector<Callee> callees;  // those whose schemas most deserve to be followed come first
  bool single = false;
  bool endless = false;  // no token ends the reply
};

// Fails, naming what is wrong with a conversation's tools, choice of tool or thinking budget.
void check_demands(const Conversation& conversation);

// The other arguments are what the template made of the request.
Demands demands_of(const ChatRequest& request, Reasoning reasoning, std::string_view answer_start,
                   CallSyntax syntax);

}  // namespace lockstep
