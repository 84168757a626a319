// From the text of an argument, which has no type, to the JSON value that its schema asks for.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "chat/tools/loose_json.h"
#include "chat/tools/types.h"

namespace lockstep {

// What has been sent cannot be taken back, so JSON that may yet turn out broken is held until it
// is this long.
inline constexpr size_t kHeldJsonBytes = 128;

// With `exact`, a text that may be a string is never repaired into something else.
std::string typed_value(std::string_view text, const ValueType& type, bool exact);

// The same as the text comes: a string is written at once, and a long array element by element.
class ValueWriter {
 public:
  // The type must outlive this.
  ValueWriter(const ValueType& type, bool exact);
  ValueWriter(const ValueWriter&) = delete;
  ValueWriter& operator=(const ValueWriter&) = delete;

  void push(std::string_view text, std::string& out);
  void finish(std::string& out);
  // Writes what is held, and leaves the value open.
  void cut(std::string& out);

 private:
  void send_elements(size_t end, std::string& out);

  const ValueType& type_;
  bool exact_;
  LooseJson json_;
  std::string held_;
  size_t elements_end_ = 0;  // in the output of json_, of the elements that are whole
  size_t sent_ = 0;          // of that output
  bool broken_ = false;      // the text is no JSON
  bool is_text_ = false;     // an open string has been written, and the rest goes into it
};

}  // namespace lockstep
