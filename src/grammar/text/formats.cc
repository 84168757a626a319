// The string formats of JSON Schema. Left out: the year 0000, leap seconds, a lower-case T or Z,
// numbers of over nine digits, quoted or bracketed parts of an email address, and long host names.
#include <fmt/core.h>

#include <mutex>
#include <string>

#include "grammar/text/language.h"

namespace lockstep::grammar {
namespace {

std::string date() {
  return "((000[1-9]|00[1-9]\\d|0[1-9]\\d\\d|[1-9]\\d{3})-"
         "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|"
         "(\\d\\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)-02-29)";
}

std::string time_of_day() {
  return fmt::format(R"({0}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{0}))", R"(([01]\d|2[0-3]):[0-5]\d)");
}

std::string duration() {
  const std::string_view n = R"(\d{1,9})";
  const std::string time = fmt::format("T({0}H({0}M({0}S)?)?|{0}M({0}S)?|{0}S)", n);
  return fmt::format("P(({0}Y({0}M({0}D)?)?|{0}M({0}D)?|{0}D)({1})?|{1}|{0}W)", n, time);
}

std::string label(int longest) {
  return fmt::format(R"([A-Za-z\d]([A-Za-z\d-]{{0,{}}}[A-Za-z\d])?)", longest - 2);
}

// Three long labels and four short ones stay within 253 characters, with no count of the whole.
std::string hostname() {
  return fmt::format(R"({0}(\.{0}(\.{0}(\.{1}){{0,4}})?)?)", label(63), label(14));
}

std::string email() {
  return fmt::format(R"({0}(\.{0})*@{1}(\.{1})+)", R"([\w!#$%&'*+/=?^`{|}~-]+)",
                     R"([A-Za-z\d]([A-Za-z\d-]*[A-Za-z\d])?)");
}

std::string ipv4() {
  return fmt::format(R"(({0}\.){{3}}{0})", R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))");
}

std::string ipv6() {
  const std::string_view group = R"([\dA-Fa-f]{1,4})";
  const auto up_to = [&](int most) {
    return most == 0 ? "" : fmt::format("({0}(:{0}){{0,{1}}})?", group, most - 1);
  };
  std::string forms = fmt::format("({0}:){{6}}({0}:{0}|{1})|::{2}", group, ipv4(), up_to(7));
  for (int before = 1; before <= 7; ++before) {
    forms += fmt::format("|({}:){{{}}}:{}", group, before, up_to(7 - before));
  }
  for (int after = 0; after <= 5; ++after) {
    forms += fmt::format("|{}::({}:){{{}}}{}", up_to(5 - after), group, after, ipv4());
  }
  return forms;
}

std::string uuid() { return fmt::format("{0}{{8}}(-{0}{{4}}){{3}}-{0}{{12}}", R"([\dA-Fa-f])"); }

std::string uri(bool relative_too) {
  const auto plain_or = [](std::string_view more) {
    return fmt::format(R"(([\w.~!$&'()*+,;={}-]|%[\dA-Fa-f]{{2}}))", more);
  };
  const std::string path = plain_or(":@/") + "*";
  const std::string authority = fmt::format(R"(//({}*@)?({}*|\[({})\])(:\d*)?(/{})?)",
                                            plain_or(":"), plain_or(""), ipv6(), path);
  const std::string_view scheme = R"([A-Za-z][A-Za-z\d+.-]*:)";
  const std::string rootless = plain_or(":@") + path;
  const std::string start = relative_too
                                ? fmt::format("({0})?({1}|/({2})?|)|{0}{2}|{3}+(/{4})?", scheme,
                                              authority, rootless, plain_or("@"), path)
                                : fmt::format("{}({}|/?({})?)", scheme, authority, rootless);
  return fmt::format(R"(({0})(\?{1}*)?(#{1}*)?)", start, plain_or(":@/?"));
}

struct Format {
  std::string_view name;
  std::string (*pattern)();
  std::once_flag once;
  std::optional<Language> language;
};

}  // namespace

std::optional<Language> Language::format(std::string_view name) {
  static Format formats[] = {{"date", date},
                             {"time", time_of_day},
                             {"date-time", [] { return date() + "T" + time_of_day(); }},
                             {"duration", duration},
                             {"email", email},
                             {"hostname", hostname},
                             {"ipv4", ipv4},
                             {"ipv6", ipv6},
                             {"uuid", uuid},
                             {"uri", [] { return uri(false); }},
                             {"uri-reference", [] { return uri(true); }}};
  for (Format& format : formats) {
    if (format.name != name) continue;
    std::call_once(format.once,
                   [&] { format.language = matching("^(" + format.pattern() + ")$"); });
    return format.language;
  }
  return std::nullopt;
}

}  // namespace lockstep::grammar
