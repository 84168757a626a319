// The messages of a request, whichever API lists them.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "chat/request.h"
#include "server/fields.h"

namespace lockstep::server {

// `system`, unless it is empty, and then what `read_entry` adds for each entry. A message gets the
// index of the entry that began it. System messages lose Claude Code's billing line, which differs
// between requests and so would keep all that follows it out of the cache.
std::vector<Message> read_history(
    std::string system, const std::vector<Field>& entries,
    const std::function<void(const Field&, std::vector<Message>&)>& read_entry);

}  // namespace lockstep::server
