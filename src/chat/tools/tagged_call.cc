#include "chat/tools/tagged_call.h"

#include <algorithm>
#include <utility>

namespace lockstep {
namespace {

// Of <function="NAME">, say.
std::string_view unquoted(std::string_view name) {
  constexpr std::string_view kAround = " \t\"'";
  const size_t first = name.find_first_not_of(kAround);
  if (first == std::string_view::npos) return name;
  return name.substr(first, name.find_last_not_of(kAround) + 1 - first);
}

bool sees_next_call(Cursor& look) { return look.sees(kCallTag) || look.sees(kFunctionTag); }

// Whether what comes can follow a call's name or one of its parameters.
bool sees_structure(Cursor& look) {
  look.skip();
  return look.at_end() || look.take_named(kParameterTag) || look.sees(kFunctionEndTag) ||
         look.sees(kCallEndTag) || sees_next_call(look);
}

}  // namespace

CallStatus TaggedCalls::read(Cursor& in, bool wrapped, ReplyPieces& out) {
  if (signature_ == nullptr) {
    const CallStatus status = read_name(in, wrapped, out);
    if (signature_ == nullptr) return status;
  }
  const bool whole = read_parameters(in);
  if (whole) {
    arguments_ += keys_.empty() ? "{}" : "}";
    signature_ = nullptr;
    keys_.clear();
  } else if (in.ending == Ending::kCut && value_ && !repeated_) {
    write_value(in.text, in_doubt_ ? in.text.size() : in.at);
    value_->cut(arguments_);
  }
  add_piece(ReplyPiece::Kind::kArguments, arguments_, out);
  arguments_.clear();
  return whole ? CallStatus::kWhole : CallStatus::kOpen;
}

CallStatus TaggedCalls::read_name(Cursor& in, bool wrapped, ReplyPieces& out) {
  Cursor look = in;
  const std::optional<std::string_view> written = look.take_named(kFunctionTag);
  if (!written) return look.starved ? CallStatus::kOpen : CallStatus::kNoCall;
  const std::string_view name = rules_.tools->declares(*written) ? *written : unquoted(*written);
  if (!wrapped && !rules_.tools->declares(name)) return CallStatus::kNoCall;

  const size_t end = look.at;
  const bool is_call = sees_structure(look);
  if (look.starved && in.ending != Ending::kCut) return CallStatus::kOpen;
  if (!is_call && !look.starved) return CallStatus::kNoCall;
  in.at = end;
  signature_ = &rules_.tools->signature(name);
  add_piece(ReplyPiece::Kind::kCall, name, out);
  return CallStatus::kOpen;
}

// True once the call has ended.
bool TaggedCalls::read_parameters(Cursor& in) {
  while (!value_ || read_value(in)) {
    Cursor look = in;
    look.skip();
    const std::optional<std::string_view> key = look.take_named(kParameterTag);
    if (!key) {
      if (look.take(kFunctionEndTag)) {
        in.at = look.at;
        return true;
      }
      return !look.starved;
    }
    newline_ = look.take("\n") ? "\n" : look.take("\r\n") ? "\r\n" : "";
    if (look.starved) return false;
    value_at_ = written_ = in.at = look.at;
    begin_value(key_of(*key));
  }
  return false;
}

void TaggedCalls::begin_value(std::string_view key) {
  repeated_ = !keys_.emplace(key).second;
  if (!repeated_) arguments_ += (keys_.size() == 1 ? '{' : ',') + json_string(key) + ':';
  value_.emplace(signature_->type(key), rules_.exact);
  nesting_ = 0;
}

// True once the value has ended.
bool TaggedCalls::read_value(Cursor& in) {
  while (true) {
    if (in.at == in.text.size() && in.ending == Ending::kStop) {
      if (!in_doubt_) break;
      const size_t last = in.text.rfind(kParameterEndTag);
      last_closer_ = last == std::string_view::npos ? 0 : last + kParameterEndTag.size();
      in.at = written_;
      in_doubt_ = false;
    }
    Cursor look = in;
    const Boundary found = boundary(look);
    if (look.starved) return false;
    const bool good_end = found.kind == Boundary::Kind::kEnd && nesting_ == 0;
    if (good_end || (found.kind != Boundary::Kind::kData && last_closer_)) {
      write_value(in.text, in.at);
      in.at = found.end;
      break;
    }
    in_doubt_ |= found.kind != Boundary::Kind::kData;
    nesting_ = std::max(0, nesting_ + found.nesting);
    in.at = std::max(in.at + 1, found.end);
    if (!in_doubt_) write_value(in.text, in.at);
  }
  if (!repeated_) value_->finish(arguments_);
  value_.reset();
  in_doubt_ = false;
  return true;
}

void TaggedCalls::write_value(std::string_view text, size_t end) {
  if (!repeated_) value_->push(text.substr(written_, end - written_), arguments_);
  written_ = end;
}

TaggedCalls::Boundary TaggedCalls::boundary(Cursor& look) const {
  const size_t from = look.at;
  const bool line_start = look.take("\n") || (newline_ == "\r\n" && look.take("\r\n")) ||
                          (from == value_at_ && !newline_.empty());
  if (rules_.exact) {
    if (!line_start || !look.take(kParameterEndTag)) return {};
    return {.kind = Boundary::Kind::kEnd, .end = look.at};
  }
  const bool indented = line_start && look.skip(" \t");
  if (look.take(kParameterEndTag)) {
    return after_closer(look, newline_.empty() || (line_start && !indented));
  }
  const bool after_tag = in_doubt_ && look.text[from - 1] == '>';
  if (!line_start && !after_tag && !newline_.empty()) return {};
  if (look.at_end())
    return {.kind = indented ? Boundary::Kind::kData : Boundary::Kind::kDoubt,
            .end = indented ? 0 : look.at};

  // The closer may be missing before this tag. An opener is passed over, to be counted once.
  const size_t tag_at = look.at;
  const bool opener = look.take_named(kParameterTag).has_value();
  const size_t tag_end = look.at;
  look.at = tag_at;
  if (call_goes_on(look)) {
    return {.kind = Boundary::Kind::kDoubt,
            .nesting = opener ? 1 : 0,
            .end = last_closer_ ? tag_at : tag_end};
  }
  return opener ? Boundary{.nesting = 1, .end = tag_end} : Boundary{};
}

// A closer is `in_form` where the template puts it, or anywhere if the value began on its opener's
// line.
TaggedCalls::Boundary TaggedCalls::after_closer(Cursor& look, bool in_form) const {
  Boundary found = {.nesting = -1, .end = look.at};
  if (in_form) {
    if (sees_structure(look)) {
      found.kind = Boundary::Kind::kEnd;
    } else if (!last_closer_ || *last_closer_ == found.end) {
      found.kind = Boundary::Kind::kDoubt;  // prose may follow a call that lacks its last tags
    }
  } else {
    look.skip();
    if (look.at_end() || call_goes_on(look)) found.kind = Boundary::Kind::kDoubt;
  }
  return found;
}

// Whether what comes makes sense as the call's next tag, and so is unlikely to be data.
bool TaggedCalls::call_goes_on(Cursor& look) const {
  if (const std::optional<std::string_view> written = look.take_named(kParameterTag)) {
    const std::string_view key = key_of(*written);
    const auto& declared = signature_->parameters;
    return !keys_.contains(key) && (declared.empty() || declared.contains(key));
  }
  return look.sees(kFunctionEndTag) || look.sees(kCallEndTag);
}

std::string_view TaggedCalls::key_of(std::string_view written) const {
  return rules_.exact || signature_->parameters.contains(written) ? written : unquoted(written);
}

}  // namespace lockstep
