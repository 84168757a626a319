// Finds the turns of a rendered conversation, and the places where a later prompt is likely to part
// from it. It goes by the origin of the prompt's bytes, so it serves any template, in linear time.
#pragma once

#include <span>
#include <vector>

#include "chat/normalise.h"
#include "chat/reply.h"
#include "engine/request.h"
#include "text/jinja/template.h"
#include "text/tokenizer.h"

namespace lockstep {

struct PromptLayout {
  CacheHints hints;                          // without a scope
  std::vector<MessageStart> message_starts;  // ascending
};

// `shown` was made of `given`, and the origins in `rendered` are places in `shown`.
PromptLayout lay_out(std::span<const Message> given, std::span<const ShownMessage> shown,
                     const jinja::Rendered& rendered, const Encoding& encoding,
                     const Tokenizer& tokenizer);

}  // namespace lockstep
