#include "cli/load/event_reader.h"

#include <utility>

#include "base/error.h"

namespace lockstep::cli {
namespace {

constexpr size_t kMaxEventBytes = 1 << 20;

}  // namespace

std::vector<std::string> EventReader::push(std::string_view bytes) {
  std::vector<std::string> events;
  for (const char byte : bytes) {
    const bool after_return = std::exchange(after_return_, byte == '\r');
    if (byte != '\r' && byte != '\n') {
      line_ += byte;
    } else if (byte == '\r' || !after_return) {
      end_line(events);
    }
  }
  if (line_.size() + data_.size() > kMaxEventBytes) fail("an event is longer than 1 MiB");
  return events;
}

void EventReader::end_line(std::vector<std::string>& events) {
  constexpr std::string_view kField = "data:";
  if (line_.starts_with(kField)) {
    data_.append(line_, kField.size() + (line_.starts_with("data: ") ? 1 : 0)) += '\n';
  } else if (line_.empty() && !data_.empty()) {
    data_.pop_back();
    events.push_back(std::exchange(data_, {}));
  }
  line_.clear();
}

}  // namespace lockstep::cli
