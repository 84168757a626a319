// The routes of the APIs. Each translates to the neutral request and back.
//
// What one throws before it has responded is answered through current_error(). After it has opened
// a stream, it reports errors in the stream itself.
#pragma once

#include "server/http/exchange.h"
#include "server/service.h"

namespace lockstep::server {

void chat_completions(const Service& service, Exchange& exchange);
void completions(const Service& service, Exchange& exchange);
void responses(const Service& service, Exchange& exchange);
void messages(const Service& service, Exchange& exchange);
void count_message_tokens(const Service& service, Exchange& exchange);
void list_models(const Service& service, Exchange& exchange);
void describe_model(const Service& service, Exchange& exchange);  // /v1/models/{id}
void tokenize(const Service& service, Exchange& exchange);
void detokenize(const Service& service, Exchange& exchange);

}  // namespace lockstep::server
