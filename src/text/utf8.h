#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace lockstep {

// Fails unless `text` is UTF-8. The message starts with `what`, and gives the byte offset.
void require_utf8(std::string_view text, std::string_view what);

// The text in Unicode's normal form C. It must be UTF-8.
std::string to_nfc(std::string_view text);

// Turns a stream of bytes into valid UTF-8, the same text however the stream is cut. Each longest
// run of bytes that begins a character and does not finish it becomes one U+FFFD, as does each
// byte that begins none: Unicode's recommendation, and what Python's errors="replace" does.
class Utf8Decoder {
 public:
  // The text that is now certain. An unfinished character is held back.
  std::string push(std::string_view bytes);
  // What was held back, at the end of the stream.
  std::string finish();

 private:
  std::string held_;
};

}  // namespace lockstep
