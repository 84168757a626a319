// Reads <function=NAME> <parameter=KEY> VALUE </parameter> ... </function>.
//
// Nothing in a value is escaped, so a tag there may be data, or may show that a closer was left
// out. Such a place is a doubt, and the text from the first doubt on is held. If the value then
// ends in good form, with the tags in it paired, all of that was data. If the model stops first,
// the doubt was the end, and the rest of the reply is read again, taking each doubt as an end.
#pragma once

#include <cstddef>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "chat/tools/cursor.h"
#include "chat/tools/types.h"
#include "chat/tools/value.h"

namespace lockstep {

// One reads all such calls of a reply.
class TaggedCalls {
 public:
  // The rules must outlive this.
  explicit TaggedCalls(const CallRules& rules) : rules_(rules) {}

  // Reads as far as it can. A call begins with the cursor at its <function=.
  CallStatus read(Cursor& in, bool wrapped, ReplyPieces& out);
  bool begun() const { return signature_ != nullptr; }

 private:
  struct Boundary {
    enum class Kind { kData, kDoubt, kEnd };

    Kind kind = Kind::kData;
    int nesting = 0;  // 1 for <parameter=KEY>, -1 for </parameter>
    size_t end = 0;   // of what is left out if the value ends here, or else may be passed over
  };

  CallStatus read_name(Cursor& in, bool wrapped, ReplyPieces& out);
  bool read_parameters(Cursor& in);
  void begin_value(std::string_view key);
  bool read_value(Cursor& in);
  void write_value(std::string_view text, size_t end);
  Boundary boundary(Cursor& look) const;
  Boundary after_closer(Cursor& look, bool in_form) const;
  bool call_goes_on(Cursor& look) const;
  std::string_view key_of(std::string_view written) const;

  const CallRules& rules_;
  const Signature* signature_ = nullptr;  // of the open call
  std::set<std::string, std::less<>> keys_;
  std::string arguments_;  // that are yet to be sent

  std::optional<ValueWriter> value_;
  std::string_view newline_;  // that followed the value's opener, if any did
  size_t value_at_ = 0;
  size_t written_ = 0;  // the text up to here has gone to value_
  int nesting_ = 0;
  bool repeated_ = false;  // the value's key has been given before
  bool in_doubt_ = false;  // since written_

  // Set for the second reading: where the reply's last </parameter> ends.
  std::optional<size_t> last_closer_;
};

}  // namespace lockstep
