#pragma once

#include "chat/request.h"
#include "server/fields.h"

namespace lockstep::server {

// The conversation of a request in the form of Chat Completions: its messages, and all else that
// changes how they are rendered.
Conversation read_chat_conversation(const Field& root);

}  // namespace lockstep::server
