// Errors, limits and provenance. The language itself is compared with jinja2 in test_jinja.py.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <thread>

#include "base/mapped_file.h"
#include "text/jinja/limits.h"
#include "text/jinja/template.h"

namespace lockstep::jinja {
namespace {

using Json = nlohmann::ordered_json;
using ::testing::HasSubstr;
using ::testing::StrEq;
using ::testing::ThrowsMessage;

Rendered render(const std::string& source, const Json& data = Json::object()) {
  return Template(source).render(data, {{"bos", "<s>"}});
}

std::string failure(const std::string& source, const Json& data = Json::object()) {
  try {
    render(source, data);
  } catch (const Error& error) {
    return error.what();
  }
  return "no failure";
}

std::string repeated(const std::string& text, size_t times) {
  std::string result;
  for (size_t i = 0; i < times; ++i) result += text;
  return result;
}

// The output, with what came from the data between « and ».
std::string marked(const std::string& source) {
  auto [text, ranges] =
      render(source, Json::parse(R"({"u": " a<b>é ", "d": {"k": ["x\ny", 1]}, "empty": ""})"));
  for (auto range = ranges.rbegin(); range != ranges.rend(); ++range) {
    text.insert(range->end, "»").insert(range->begin, "«");
  }
  return text;
}

TEST(Jinja, ProvenanceSurvivesEveryOperation) {
  const std::pair<const char*, const char*> cases[] = {
      {"[{{ bos }}{{ u }}{{ empty }}]", "[<s>« a<b>é »]"},
      {"{{ u ~ u + '|' ~ u | trim }}", "« a<b>é  a<b>é »|«a<b>é»"},
      {"{{ ('xy' ~ u ~ 'z')[1:5] }}", "y« a<»"},
      {"{{ ('x' ~ u ~ 'z')[::-1] }}", "z« é>b<a »x"},
      {"{{ ('x' ~ u).split('<') | join('+') }}", "x« a»+«b>é »"},
      {"{{ u.split()[0] * 2 }}", "«a<b>éa<b>é»"},
      {"{{ u | replace('b', bos) }}", "« a<»<s>«>é »"},
      {"{{ 'x-y'.replace('-', u[1]) }}", "x«a»y"},
      {"{{ ('x' ~ u) | upper }}", "X« A<B>É »"},
      {"{{ '({})'.format(u) }}{{ (u ~ '{}').format('x') }}", "(« a<b>é »)« a<b>é »x"},
      {"{{ d | tojson }}", R"({"«k»": ["«x\ny»", 1]})"},
      {"{{ d }}", R"({'«k»': ['«x\ny»', 1]})"},
      {"{{ d.k[0] | indent(1) }}", "«x»\n «y»"},
      {"{% for k in d %}{{ k }}.{% endfor %}", "«k»."},
      {"{% macro m(t) %}<{{ t }}>{% endmacro %}{{ m(m(u[1])) | trim }}", "<<«a»>>"},
      {"{% set t %}{{ u[1] }}.{% endset %}{{ t ~ t }}", "«a».«a»."},
      {"{% set t = '.' ~ u[1] %}{{ t ~ u[3] }}{{ t ~ '!' }}{{ t }}", ".«ab».«a»!.«a»"},
      {"{{ strftime_now(u) }}", "« a<b>é »"},
  };
  for (const auto& [source, expected] : cases) EXPECT_EQ(marked(source), expected) << source;
}

TEST(Jinja, DataHidesAConstantOfTheSameName) {
  EXPECT_THAT(render("{{ bos }}", {{"bos", "x"}}).from_data, testing::ElementsAre(Range{0, 1}));
}

TEST(Jinja, TellsTheItemsOfATracedListApart) {
  const Template joined("{{ (m[1].t ~ m[0] ~ m[0] ~ other[0]) | upper }}");
  const Json data = Json::parse(R"({"m": ["a", {"t": "bc"}], "other": ["d"]})");
  EXPECT_THAT(joined.render(data, Json::object(), "m").from_data,
              testing::ElementsAre(Range{0, 2, 1}, Range{2, 4, 0}, Range{4, 5, kOtherData}));
}

TEST(Jinja, WindowsFilesRenderTheSame) {
  EXPECT_EQ(render("\xEF\xBB\xBF{% if 1 %}\r\na\r\n{{ 'b\r\n' }}{% endif %}\r\n").text, "a\nb\n");
}

TEST(Jinja, ARefusalCarriesTheTemplatesOwnMessage) {
  EXPECT_THAT([] { render("\n{{ raise_exception('No.') }}"); },
              ThrowsMessage<Raised>(StrEq("No.")));
}

TEST(Jinja, FailuresNameTheLineAndTheCause) {
  const std::pair<const char*, const char*> cases[] = {
      {"\n{% include 'x' %}", "line 2: the tag 'include' is not supported"},
      {"{#\n#}\r\n{{ 1 | round }}", "line 3: the filter 'round' is not supported"},
      {"{{ '\n' }}{{ 1 is lower }}", "line 2: the test 'lower' is not supported"},
      {"{{ '%s' % 1 }}", "line 1: formatting with % is not supported"},
      {"{{ [] | join(x=1) }}", "line 1: the argument 'x' is not supported here"},
      {"{{ range(*[1]) }}", "line 1: unpacking arguments with * is not supported"},
      {"{% for x in [] recursive %}", "line 1: recursive loops are not supported"},
      {"\n{% if 1 %}\n\n", "line 2: 'endif' is missing for the block that starts here"},
      {"\n{{ 'a\n\n", "line 2: a string is not closed"},
      {"{{ 1 +\n}}", "line 2: expected a value, not '}}'"},
      {"\n\n{{ user.name }}", "line 3: cannot look into the undefined 'user'"},
      {"{{ [].append(1) }}", "line 1: cannot call the undefined 'append'"},
      {"{% macro m() %}\n{{ 1 }}{% endmacro %}\n{{ m() + 1 }}",
       "line 3: expected a string, not an integer"},
      {"{% set n = namespace() %}{% for x in [1] %}{% macro m() %}{% endmacro %}{% set n.m = m %}"
       "{% endfor %}{{ n.m() }}",
       "line 1: a macro is called after the end of the block that defines it"},
  };
  for (const auto& [source, expected] : cases) {
    EXPECT_EQ(failure(source), std::string("chat template, ") + expected);
  }
}

TEST(Jinja, DeepSourceIsRefused) {
  constexpr size_t kDeep = 50'000;
  const std::string end = repeated("}", kDeep + 2);
  for (const char* opener : {"(", "[", "{1:", "not ", "-", "f(", "a[", "1 if 1 else "}) {
    EXPECT_THAT(failure("{{ " + repeated(opener, kDeep) + end), HasSubstr("deeper than")) << opener;
  }
  for (const char* link : {"+1", ".a", "|f", "()", " or 1", " if 1"}) {
    EXPECT_THAT(failure("{{ a" + repeated(link, kDeep) + end), HasSubstr("deeper than")) << link;
  }
  EXPECT_THAT(failure(repeated("{% if 1 %}", kDeep)), HasSubstr("deeper than"));
  EXPECT_THAT(failure("{% set " + repeated("(", kDeep) + "%}"), HasSubstr("deeper than"));
  EXPECT_THAT(failure(std::string(kMaxSourceBytes + 1, 'a')), HasSubstr("larger than 1.0 MiB"));
  EXPECT_THAT(failure("{{ " + repeated("a", kMaxNameBytes + 1)), HasSubstr("name is longer"));
}

TEST(Jinja, DeepDataIsRefused) {
  const Json deep = Json::parse(repeated("[", 1000) + repeated("]", 1000));
  EXPECT_THAT(failure("", {{"x", deep}}), HasSubstr("input: nesting is deeper than"));
}

TEST(Jinja, RunawayTemplatesAreStopped) {
  const auto looped = [](const std::string& start, const std::string& next) {
    return "{% set n = namespace(x=" + start +
           ") %}{% for i in range(100000) %}{% set n.x = " + next + " %}{% endfor %}";
  };
  const std::pair<std::string, const char*> cases[] = {
      {"{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "deeper than"},
      {"{% macro m(a=m()) %}{% endmacro %}{{ m() }}", "deeper than"},
      {looped("[]", "[n.x]"), "deeper than"},
      {looped("{}", "{1: n.x}.get"), "deeper than"},
      {looped("2", "n.x * n.x"), "more than 64 bits"},
      {"{{ 3 ** 18446744073709551615 }}", "more than 64 bits"},
      {"{{ range(10 ** 18) }}", "a list grows beyond"},
      {"{{ [1] * 10 ** 18 }}", "a list grows beyond"},
      {"{{ 'a' * 10 ** 18 }}", "a string grows beyond"},
      {looped("'a' * 100000", "'b' ~ n.x"), "allocates more than"},
      {looped("'a' * 100000", "n.x if 'b' not in n.x"), "steps"},
  };
  for (const auto& [source, expected] : cases) {
    EXPECT_THAT(failure(source), HasSubstr(expected)) << source;
  }
}

TEST(Jinja, AChainOfNamespacesIsFreedWithoutRecursion) {
  EXPECT_EQ(render("{% set n = namespace() %}{% set n.x = n %}{% for i in range(200000) %}"
                   "{% set n.x = namespace(x=n.x) %}{% endfor %}ok")
                .text,
            "ok");
}

// Copying at each turn would allocate far beyond the budget.
TEST(Jinja, AppendingInALoopIsLinear) {
  EXPECT_EQ(render("{% set n = namespace(text='', list=[]) %}{% for i in range(100000) %}"
                   "{% set n.text = n.text ~ u ~ '.' %}{% set n.list = n.list + [[i]] %}"
                   "{% endfor %}{{ n.text | length, n.list | length }}",
                   {{"u", "123456789"}})
                .text,
            "(1000000, 100000)");
}

TEST(Jinja, TenThousandMessagesOf32MegabytesFitTheLimits) {
  const MappedFile source(LOCKSTEP_TEST_DATA "/pocket/target/chat_template.jinja");
  const std::string content(3200, 'x');
  Json data;
  for (int i = 0; i < 5000; ++i) {
    data["messages"].push_back({{"role", "user"}, {"content", content}});
    data["messages"].push_back({{"role", "assistant"}, {"content", "</think>" + content}});
  }
  const Rendered rendered = Template(source.text()).render(data, Json::object());
  EXPECT_GT(rendered.text.size(), 32'000'000);
  EXPECT_EQ(rendered.from_data.size(), 10'000);
}

TEST(Jinja, ThreadsShareATemplate) {
  const Template shared("{% for i in range(2000) %}{{ 'a' ~ u }}{% endfor %}");
  std::vector<std::jthread> threads;
  for (const std::string name : {"b", "c", "d"}) {
    threads.emplace_back([&shared, name] {
      EXPECT_EQ(shared.render({{"u", name}}, Json::object()).text, repeated("a" + name, 2000));
    });
  }
}

}  // namespace
}  // namespace lockstep::jinja
