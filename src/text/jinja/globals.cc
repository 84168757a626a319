#include <array>
#include <ctime>

#include "text/jinja/builtins.h"
#include "text/jinja/limits.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

namespace lockstep::jinja {
namespace {

constexpr size_t kMaxMessageCharacters = 1000;

Value range(const Arguments& arguments) {
  const auto [first, second, step] = arguments.bind("start", "stop", "step");
  const Integer start = second.is_given() ? first.integer() : 0;
  const Integer stop = second.given_or(first).integer();
  const Integer stride = step.given_or(Integer{1}).integer();
  if (stride == 0) fail("the step of a range is zero");
  List numbers;
  for (Integer i = start; stride > 0 ? i < stop : i > stop; i += stride) numbers.append(i);
  return numbers;
}

Value raise_exception(const Arguments& arguments) {
  const Text message = to_text(arguments.bind("message")[0]);
  const std::string_view bytes = message.view();
  throw Raised(std::string(bytes.substr(0, skip_characters(bytes, kMaxMessageCharacters))));
}

Value strftime_now(const Arguments& arguments) {
  const Text format = arguments.bind("format")[0].text();
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 1024> bytes{};
  spend_search(format.size() + bytes.size());
  const size_t size =
      std::strftime(bytes.data(), bytes.size(), std::string(format.view()).c_str(), &local);
  if (size == 0 && !format.empty()) fail("the date is longer than {} bytes", bytes.size() - 1);
  Text date;
  date.append({bytes.data(), size}, format.data_ranges().empty() ? kTemplate : kOtherData);
  return date;
}

}  // namespace

Dict make_dict(const Arguments& arguments) {
  std::vector<Dict::Entry> entries;
  const Value base = Arguments{arguments.positional}.bind("mapping")[0];
  if (base.is_given()) entries.assign(base.dict().entries().begin(), base.dict().entries().end());
  for (const auto& [name, value] : arguments.named) {
    Text key;
    key.append(name);
    entries.emplace_back(key, value);
  }
  return Dict(std::move(entries));
}

std::optional<Value> find_global(std::string_view name) {
  if (name == "dict") return Function{make_dict};
  if (name == "raise_exception") return Function{raise_exception};
  if (name == "range") return Function{range};
  if (name == "strftime_now") return Function{strftime_now};
  return {};
}

}  // namespace lockstep::jinja
