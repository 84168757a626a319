#include "chat/json_reader.h"

#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/jinja/limits.h"

namespace lockstep {
namespace {

using Json = nlohmann::ordered_json;

// Values are walked recursively. This leaves room for the levels of a conversation around one.
constexpr size_t kMaxDepth = 128;
static_assert(kMaxDepth + 8 < jinja::kMaxNesting);

// An ordered object searches all its keys for each new one, and copies all that it holds whenever
// it grows. This does neither, and keeps what it has read when the text breaks off.
class Builder final : public nlohmann::json_sax<Json> {
 public:
  bool too_deep() const { return too_deep_; }

  Json take() {
    skipped_ = 0;
    while (open_.size() > 1) close();
    return open_.front().values.empty() ? Json() : std::move(open_.front().values.front());
  }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override { return add(value); }
  bool number_unsigned(uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string& /*digits*/) override { return add(value); }
  bool string(std::string& value) override { return add(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*size*/) override { return open(true); }
  bool start_array(size_t /*size*/) override { return open(false); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(std::string& key) override {
    if (skipped_ == 0) open_.back().keys.push_back(std::move(key));
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    return false;
  }

 private:
  struct Members {
    bool is_object = false;
    std::vector<std::string> keys;
    Json::array_t values;
  };

  bool add(Json value) {
    if (skipped_ == 0) open_.back().values.push_back(std::move(value));
    return true;
  }

  bool open(bool is_object) {
    if (open_.size() > kMaxDepth) {
      too_deep_ = true;
      ++skipped_;
    } else {
      open_.push_back({is_object});
    }
    return true;
  }

  bool close() {
    if (skipped_ > 0) {
      --skipped_;
      return add(nullptr);
    }
    Members members = std::move(open_.back());
    open_.pop_back();
    if (!members.is_object) return add(std::move(members.values));
    // As in Python, a key that comes twice keeps its first place and its last value.
    Json::object_t object;
    object.reserve(members.values.size());
    std::map<std::string_view, Json*> places;
    for (size_t index = 0; index < members.values.size(); ++index) {
      Json*& place = places[members.keys[index]];
      if (place == nullptr) place = &object.emplace_back(members.keys[index], nullptr).second;
      *place = std::move(members.values[index]);
    }
    return add(std::move(object));
  }

  std::vector<Members> open_ = std::vector<Members>(1);  // the first holds the document
  size_t skipped_ = 0;                                   // levels that are open past kMaxDepth
  bool too_deep_ = false;
};

// Escapes control characters within strings, and closes a string that is cut off.
std::string with_strings_mended(std::string_view text) {
  std::string mended;
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    if (in_string && text[at] == '\\') {
      const std::string_view rest = text.substr(at + 1);
      const bool pair = rest.size() > 2 && rest[0] == 'u' && (rest[1] == 'd' || rest[1] == 'D') &&
                        std::string_view("89abAB").find(rest[2]) != std::string_view::npos;
      const size_t length = pair ? 11 : rest.starts_with('u') ? 5 : 1;
      if (rest.size() < length) break;
      mended += text.substr(at++, 2);
    } else if (in_string && static_cast<unsigned char>(text[at]) < ' ') {
      mended += fmt::format("\\u{:04x}", static_cast<int>(text[at]));
    } else {
      in_string = in_string != (text[at] == '"');
      mended += text[at];
    }
  }
  return in_string ? mended + '"' : mended;
}

}  // namespace

Json read_object(std::string_view text, std::string_view what) {
  Builder builder;
  const bool whole = Json::sax_parse(text, &builder);
  Json object = builder.take();
  if (!whole || !object.is_object()) fail("{} are not a JSON object", what);
  if (builder.too_deep()) fail("{} nest more than {} deep", what, kMaxDepth);
  return object;
}

Json salvage_object(std::string_view text) {
  Builder builder;
  Json::sax_parse(with_strings_mended(text), &builder);
  Json object = builder.take();
  if (!object.is_object()) return Json::object();
  return object;
}

}  // namespace lockstep
