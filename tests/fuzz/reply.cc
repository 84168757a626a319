// The input's parts are a letter for each option that is on, the schema of a tool named f, a stop
// string or nothing, and the model's output.
#include <functional>
#include <utility>

#include "chat/reply_parser.h"
#include "support.h"

namespace lockstep::fuzz {
namespace {

using Kind = ReplyPiece::Kind;

struct Reply {
  // Neighbours of one kind are joined, unless they are the names of calls.
  void add(const ReplyPieces& more) {
    for (const auto& [kind, text] : more) {
      check(!text.empty() && is_utf8(text), "a piece is UTF-8, and not empty");
      if (kind == Kind::kCall || pieces.empty() || pieces.back().first != kind) {
        pieces.emplace_back(kind, "");
      }
      pieces.back().second += text;
    }
  }

  bool operator==(const Reply&) const = default;

  std::vector<std::pair<Kind, std::string>> pieces;
  bool cut = false;
  std::optional<std::string> stop_string;
};

void check_order(const Reply& reply) {
  const auto& pieces = reply.pieces;
  for (size_t i = 0; i < pieces.size(); ++i) {
    const auto& [kind, text] = pieces[i];
    const bool last = i + 1 == pieces.size();
    if (kind == Kind::kReasoning) {
      check(i == 0, "the reasoning comes first");
    } else if (kind == Kind::kCall) {
      check(last ? reply.cut : pieces[i + 1].first == Kind::kArguments, "a call has arguments");
    } else if (kind == Kind::kArguments) {
      check(i > 0 && pieces[i - 1].first == Kind::kCall, "arguments follow their call");
      check((last && reply.cut) || is_json_object(text), "whole arguments are a JSON object");
    }
  }
}

}  // namespace

void run(std::string_view input) {
  const std::string_view options = take_part(input);
  const auto on = [&](char letter) { return options.find(letter) != options.npos; };
  const Tool tools[] = {{.name = "f", .parameters = std::string(take_part(input))}, {.name = "g"}};
  const CallRules rules = {.tools = on('t') ? std::make_shared<const ToolTypes>(tools) : nullptr,
                           .single = on('s'),
                           .exact = on('x')};
  const Reasoning reasoning = on('r') ? (on('b') ? Reasoning::kBegun : Reasoning::kOpen)
                                      : (on('o') ? Reasoning::kOptional : Reasoning::kNone);
  std::vector<std::string> stops;
  if (const std::string_view stop = take_part(input); !stop.empty()) {
    require_utf8(stop, "the stop string");
    stops.emplace_back(stop);
  }

  // `length` gives that of a piece from its first byte. No output is an error.
  const auto parse = [&](const std::function<size_t(uint8_t)>& length) noexcept {
    ReplyParser parser(reasoning, stops, rules);
    Reply reply;
    for (size_t at = 0; at < input.size(); at += length(input[at])) {
      reply.add(parser.push(input.substr(at, length(input[at]))));
    }
    reply.add(parser.finish(on('c') ? Ending::kCut : Ending::kStop));
    reply.cut = parser.in_call();
    reply.stop_string = parser.stop_string();
    return reply;
  };
  const Reply whole = parse([&](uint8_t) { return input.size(); });
  check_order(whole);
  check(parse([](uint8_t) { return 1; }) == whole, "the result is the same byte by byte");
  check(parse([&](uint8_t byte) { return 1 + (byte + input.size()) % 13; }) == whole,
        "the result is the same in uneven pieces");
}

}  // namespace lockstep::fuzz
