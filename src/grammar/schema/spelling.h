// The bytes of constants and of whitespace.
#pragma once

#include <string>
#include <vector>

#include "grammar/grammar.h"
#include "grammar/schema/document.h"

namespace lockstep::grammar {

// One machine, however many the words are, so that a matcher follows them all at once.
Node add_words(Builder& builder, std::vector<std::string> words);

// Adds the usual ways to write it in JSON.
void spell_string(std::string_view text, std::vector<std::string>& words);
void spell_scalar(const Value& scalar, std::vector<std::string>& words);

// Nothing, a space, or a line break and a bounded indentation: a model cannot loop on it.
Node add_gap(Builder& builder);

}  // namespace lockstep::grammar
