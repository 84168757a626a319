#include "chat/tools/json_call.h"

#include <algorithm>
#include <utility>

#include "chat/tools/value.h"

namespace lockstep {
namespace {

bool names_arguments(std::string_view key) { return key == "arguments" || key == "parameters"; }

}  // namespace

JsonCall::JsonCall(const CallRules& rules)
    : rules_(rules), signature_(&rules.tools->signature("")), json_([this] {
        if (json_.levels().size() == 1) on_member();
        if (json_.levels().size() == 2 && in_arguments()) on_argument();
      }) {}

CallStatus JsonCall::read(Cursor& in, ReplyPieces& out) {
  while (!broken_) {
    Cursor look = in;
    const bool over = look.at_end() || (!json_.in_string() && look.sees(kCallEndTag));
    if (look.starved) {
      if (in.ending != Ending::kCut) return CallStatus::kOpen;
      if (arguments_) return end(true, out);
      send_so_far(0, out);
      if (!name_.empty() && !strange_) send("", out);
      return CallStatus::kOpen;
    }
    if (!over && json_.push(in.text[in.at])) {
      ++in.at;
      if (json_.whole()) return end(true, out);
      send_so_far(rules_.exact ? 0 : kHeldJsonBytes, out);
      continue;
    }
    const bool valid = over && json_.finish(true);
    if (valid || arguments_ || !begun_) return end(valid, out);
    broken_ = true;
  }
  add_piece(ReplyPiece::Kind::kArguments, in.text.substr(in.at), out);
  in.at = in.text.size();
  return CallStatus::kOpen;
}

void JsonCall::on_member() {
  const LooseJson::Level& call = json_.levels()[0];
  std::string value = json_.output().substr(call.value_at);
  if (call.key == "name" && value[0] == '"') {
    name_ = json_.string();
    signature_ = &rules_.tools->signature(name_);
  } else if (names_arguments(call.key) && !arguments_) {
    if (value[0] == '"') value = typed_value(json_.string(), {.kinds = ValueType::kObject}, false);
    arguments_ = value == "null" || value == "\"\"" ? "{}" : value;
    strange_ |= !arguments_->starts_with('{');
  } else {
    strange_ |= call.key != "id" && call.key != "type";
  }
}

// A string where none is admitted is read as the text of a tagged call would be, and a number
// where only a string is becomes one.
void JsonCall::on_argument() {
  const LooseJson::Level& arguments = json_.levels()[1];
  const ValueType& type = signature_->type(arguments.key);
  std::string& output = json_.output();
  const char first = output[arguments.value_at];
  std::string value;
  if (first == '"' && !type.admits(ValueType::kString)) {
    value = typed_value(json_.string(), type, false);
  } else if (type.kinds == ValueType::kString && (first == '-' || (first >= '0' && first <= '9'))) {
    value = json_string(output.substr(arguments.value_at));
  } else {
    return;
  }
  output.replace(arguments.value_at, std::string::npos, value);
}

bool JsonCall::in_arguments() const {
  const auto& levels = json_.levels();
  return levels.size() > 1 && levels[1].closer == '}' && names_arguments(levels[0].key) &&
         !arguments_;
}

void JsonCall::send_so_far(size_t least, ReplyPieces& out) {
  if (name_.empty() || strange_ || !in_arguments()) return;
  const auto& levels = json_.levels();
  size_t end = json_.settled();
  if (levels[1].keys.size() != typed_) {  // one look-up for each argument
    typed_ = levels[1].keys.size();
    takes_string_ = signature_->type(levels[1].key).admits(ValueType::kString);
  }
  if (levels.size() == 2 && json_.in_string_value() && !takes_string_) {
    end = std::min(end, levels[1].value_at);  // on_argument() will rewrite it
  }
  const size_t from = levels[0].value_at;
  if (end > from + least) send(std::string_view(json_.output()).substr(from, end - from), out);
}

CallStatus JsonCall::end(bool valid, ReplyPieces& out) {
  if (!begun_ && (!valid || strange_ || name_.empty())) return CallStatus::kNoCall;
  send(arguments_.value_or("{}"), out);
  return CallStatus::kWhole;
}

// `arguments` are all that there are so far.
void JsonCall::send(std::string_view arguments, ReplyPieces& out) {
  if (!std::exchange(begun_, true)) add_piece(ReplyPiece::Kind::kCall, name_, out);
  if (arguments.size() <= sent_) return;
  add_piece(ReplyPiece::Kind::kArguments, arguments.substr(sent_), out);
  sent_ = arguments.size();
}

}  // namespace lockstep
