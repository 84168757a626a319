// probe_tasks reads a JSON array of requests from standard input, and prints their results:
//
//   {"case": LINE, "replies": [{"answer"?, "calls"?}]} -> each reply's fault, or the refusal
//   {"pairs": [[KIND, PASSED, REFERENCE_PASSED]]}      -> {KIND: [P_VALUE, SIGNIFICANT]}
#include <exception>
#include <iostream>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "tasks/scoring.h"
#include "tasks/tally.h"

namespace lockstep::tasks {
namespace {

using Json = nlohmann::json;

Json faults(const Json& request) {
  const std::vector<Case> cases = read_cases(request.at("case").get<std::string>(), "file");
  Json found = Json::array();
  for (const Json& given : request.at("replies")) {
    Reply reply{.answer = given.value("answer", "")};
    for (const Json& call : given.value("calls", Json::array()))
      reply.calls.push_back({"", call.at(0), call.at(1)});
    found.push_back(find_fault(cases.front().expected, reply));
  }
  return found;
}

Json tests(const Json& request) {
  std::vector<Pair> pairs;
  for (const Json& pair : request.at("pairs"))
    pairs.push_back({pair.at(0).get_ref<const std::string&>(), pair.at(1), pair.at(2)});
  Json found;
  for (const Tally& sum : tally(pairs, 0.05))
    found[std::string(sum.kind)] = {sum.p_value, sum.significant};
  return found;
}

Json answer(const Json& request) {
  try {
    return request.contains("pairs") ? tests(request) : faults(request);
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace
}  // namespace lockstep::tasks

int main() {
  using lockstep::tasks::Json;
  try {
    Json results = Json::array();
    for (const Json& request : Json::parse(std::cin))
      results.push_back(lockstep::tasks::answer(request));
    std::cout << results << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
