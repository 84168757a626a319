// probe_language reads a JSON array of requests from standard input, and prints their machines:
//
//   {"language", "least"?, "most"?, "closer"?}                           -> machine
//   {"integers", "fractions", "minimums", "maximums", "multiples_of"}    -> machine
//
// A language is ["any"], ["of", strings], ["matching", pattern], ["format", name],
// ["~", language], or ["&", language, language]. A machine is
// {"least", "most", "states": [[accepts, [[first, last, counts, target]]]]}, or {"error"}.
#include "grammar/text/language.h"

#include <exception>
#include <iostream>
#include <nlohmann/json.hpp>

#include "grammar/grammar.h"
#include "grammar/text/number.h"

namespace lockstep::grammar {
namespace {

using Json = nlohmann::json;

Language language_of(const Json& term) {
  const std::string kind = term.at(0);
  if (kind == "any") return Language::any();
  if (kind == "of") return Language::of(term.at(1).get<std::vector<std::string>>());
  if (kind == "~") return language_of(term.at(1)).opposite();
  if (kind == "&") return language_of(term.at(1)).common(language_of(term.at(2)));
  const std::string text = term.at(1);
  if (kind == "format") return Language::format(text).value();
  return Language::matching(text);
}

Machine machine_of(const Json& request) {
  if (request.contains("language")) {
    const Language language = language_of(request.at("language"));
    const int least = request.value("least", 0);
    const int most = request.value("most", kUnbounded);
    const std::string closer = request.value("closer", "");
    return closer.empty() ? language.as_json(least, most) : language.as_plain(least, most, closer);
  }
  NumberSet set{request.at("integers"), request.at("fractions")};
  for (const Json& bound : request.at("minimums")) set.minimums.push_back({bound[0], bound[1]});
  for (const Json& bound : request.at("maximums")) set.maximums.push_back({bound[0], bound[1]});
  set.multiples_of = request.at("multiples_of");
  return number_machine(set);
}

Json answer(const Json& request) {
  try {
    const Machine machine = machine_of(request);
    Json states = Json::array();
    for (const Machine::State& state : machine.states) {
      Json edges = Json::array();
      for (const Machine::Edge& edge : state.edges) {
        edges.push_back({edge.first, edge.last, edge.counts, edge.target});
      }
      states.push_back({state.accepts, std::move(edges)});
    }
    return {{"least", machine.least}, {"most", machine.most}, {"states", std::move(states)}};
  } catch (const Error& error) {
    return {{"error", error.what()}};
  }
}

}  // namespace
}  // namespace lockstep::grammar

int main() {
  using namespace lockstep::grammar;
  try {
    for (const Json& request : Json::parse(std::cin)) std::cout << answer(request) << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
