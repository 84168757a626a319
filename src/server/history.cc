#include "server/history.h"

#include <algorithm>
#include <string_view>
#include <utility>

namespace lockstep::server {
namespace {

// Gateways join blocks and put text of their own first, so any line may be one. The breaks that set
// it apart go with it.
void drop_billing_lines(std::string& text) {
  std::string kept;
  bool dropped = false;
  for (std::string_view rest = text; !rest.empty();) {
    const size_t next = std::min(rest.find_first_not_of('\n', rest.find('\n')), rest.size());
    dropped = rest.starts_with("x-anthropic-billing-header:");
    if (!dropped) kept += rest.substr(0, next);
    rest.remove_prefix(next);
  }
  if (dropped) kept.erase(kept.find_last_not_of('\n') + 1);
  text = std::move(kept);
}

}  // namespace

std::vector<Message> read_history(
    std::string system, const std::vector<Field>& entries,
    const std::function<void(const Field&, std::vector<Message>&)>& read_entry) {
  std::vector<Message> messages;
  drop_billing_lines(system);
  if (!system.empty()) {
    messages.push_back({.role = "system", .content = std::move(system), .index = -1});
  }
  for (size_t index = 0; index < entries.size(); ++index) {
    size_t added = messages.size();
    read_entry(entries[index], messages);
    for (; added < messages.size(); ++added) messages[added].index = static_cast<int>(index);
  }
  for (Message& message : messages) {
    const bool instructs = message.role == "system" || message.role == "developer";
    if (instructs) drop_billing_lines(message.content);
  }
  return messages;
}

}  // namespace lockstep::server
