#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace lockstep::cli {

// Reads server-sent events from a body that arrives in any pieces. Lines end in LF, CRLF or CR.
// Comments, and every field but `data`, are passed over.
class EventReader {
 public:
  // The data of each event that these bytes complete. Fails on an event of more than 1 MiB.
  std::vector<std::string> push(std::string_view bytes);

 private:
  void end_line(std::vector<std::string>& events);

  std::string line_;
  std::string data_;  // a line feed follows each of its lines
  bool after_return_ = false;
};

}  // namespace lockstep::cli
