// The input's parts are a template and, if it has any, its variables as a JSON object.
#include "support.h"
#include "text/jinja/template.h"

void lockstep::fuzz::run(std::string_view input) {
  static const auto constants = parse_object(R"({"bos_token": "<s>", "eos_token": "</s>"})");
  const jinja::Template parsed(take_part(input));
  const jinja::Rendered rendered =
      parsed.render(*parse_object(input.empty() ? "{}" : input), *constants);

  size_t least = 0;
  for (const jinja::Range& range : rendered.from_data) {
    check(least <= range.begin && range.begin < range.end && range.end <= rendered.text.size(),
          "the ranges of data lie in the text, sorted and apart");
    least = range.end + 1;
  }
}
