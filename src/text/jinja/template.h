// Jinja for chat templates, as `transformers` configures `jinja2`: trim_blocks, lstrip_blocks,
// loop controls, its own `tojson`, `raise_exception`, `strftime_now` and the `generation` tag.
// Templates are untrusted; text/jinja/limits.h states what one may spend.
#pragma once

#include <cstddef>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace lockstep::jinja {

// What `raise_exception` throws: the template refuses its input. The message is the template's.
class Raised : public Error {
 public:
  using Error::Error;
};

// Where a byte came from: the place of an item in the traced list, or one of these.
using Origin = int;
inline constexpr Origin kOtherData = -1;
inline constexpr Origin kTemplate = -2;  // or its constants

// The bytes from `begin` up to, but without, `end`.
struct Range {
  size_t begin = 0;
  size_t end = 0;
  Origin origin = kOtherData;

  bool operator==(const Range&) const = default;
};

struct Rendered {
  std::string text;
  // The parts of `text` that came from strings and keys in `data`: sorted, none empty, and no two
  // of one origin touching. The rest was written by the template or came from `constants`.
  std::vector<Range> from_data;
};

struct Program;

// A parsed template. It is cheap to copy, and several threads may render it at once.
class Template {
 public:
  // Fails, naming the line, on bad syntax and on a tag that is not supported.
  explicit Template(std::string_view source);

  // Both arguments are objects whose members become variables; `data` wins where both have a name.
  // Throws Raised if the template refuses, and Error with the line for any other failure.
  // `traced` may name a list in `data`, whose items are then told apart in Rendered::from_data.
  Rendered render(const nlohmann::ordered_json& data, const nlohmann::ordered_json& constants,
                  std::optional<std::string_view> traced = {}) const;

 private:
  std::shared_ptr<const Program> program_;
};

}  // namespace lockstep::jinja
