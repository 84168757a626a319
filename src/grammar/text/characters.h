// Sets of code points, and the names that patterns have for them.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::grammar::text {

using Characters = std::vector<std::pair<int, int>>;  // the first and last of each range

Characters in_order(Characters ranges);  // and apart
Characters all_but(const Characters& ranges);

// What \d, \D, \s, \S, \w or \W stands for.
std::optional<Characters> shorthand(int letter);
// What \p{name} stands for: a general category, "Any" or "ASCII".
std::optional<Characters> property(std::string_view name);

// Nothing unless the text is UTF-8.
std::optional<std::u32string> decoded(std::string_view text);

}  // namespace lockstep::grammar::text
