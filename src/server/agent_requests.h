// From the requests of the two APIs that coding agents use to the neutral request.
#pragma once

#include "chat/request.h"
#include "server/fields.h"
#include "server/service.h"

namespace lockstep::server {

// Anthropic's Messages.
ChatRequest read_messages_request(const Field& root, const Service& service);

// OpenAI's Responses.
ChatRequest read_responses_request(const Field& root, const Service& service);

}  // namespace lockstep::server
