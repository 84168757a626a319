#include <gmock/gmock.h>

#include "chat/parsed_reply.h"

namespace lockstep {
namespace {

// The JSON that a parameter's text becomes.
std::string value_under(const std::string& schema, const std::string& text, bool exact = false) {
  Reading read = {.rules = rules_for(schema)};
  read.rules.exact = exact;
  const std::string arguments = read(tagged_call({{"p", text}})).calls.at(0).second;
  return arguments.substr(5, arguments.size() - 6);
}

std::string with_parameter(const std::string& type, const std::string& definitions = "") {
  return R"({"properties": {"p": )" + type + R"(}, "$defs": {)" + definitions + "}}";
}

TEST(ToolTypes, GiveValuesTheirMeaning) {
  const std::vector<std::pair<std::string, Calls>> cases = {
      {R"({"type": "string"})", {{"5", R"("5")"}, {"[1]", R"("[1]")"}, {"\"a\"", R"("\"a\"")"}}},
      {R"({"type": "integer"})",
       {{" 5 ", "5"},
        {"\"5\"", "5"},
        {"+05", "5"},
        {"50.00", "50"},
        {"5.5", "5.5"},
        {"123456789012345678901", "123456789012345678901"},
        {"1e999", R"("1e999")"},
        {"five", R"("five")"}}},
      {R"({"type": "number"})", {{"-.5", "-0.5"}, {"5.", "5"}, {"1.0", "1.0"}, {"-", R"("-")"}}},
      {R"({"type": "boolean"})", {{"True", "true"}, {"FALSE", "false"}, {"'1'", "true"}}},
      {R"({"type": "array"})",
       {{"['a\"', None, {b: True},]", R"(["a\"",null,{"b":true}])"},
        {R"(["\d\u00e9\ud83d\ude00\ud83d\u12"])", "[\"\\\\dé😀\uFFFD\\\\u12\"]"},
        {"[[1, 2]", "[[1,2]]"},
        {"\"[1]\"", "[1]"},
        {"[1] or so", R"("[1] or so")"},
        {repeated("[", 99), '"' + repeated("[", 99) + '"'}}},
      {R"({"type": ["string", "null"]})", {{"null", "null"}, {"None", "null"}, {"5", R"("5")"}}},
      {R"({"anyOf": [{"type": "string"}, {"type": "integer"}]})",
       {{"5", "5"}, {"007", R"("007")"}, {"1e-3", R"("1e-3")"}, {"true", R"("true")"}}},
      {R"({"oneOf": [{"type": "null"}, {"$ref": "#/$defs/a%20b~1"}]})",
       {{"", "null"}, {"'2'", "2"}}},
      {R"({"allOf": [{"type": ["string", "integer"]}, {"type": "string"}]})", {{"5", R"("5")"}}},
      {R"({"enum": ["1", 2, "up"]})", {{"1", R"("1")"}, {"2", "2"}, {"\"up\"", R"("up")"}}},
      {R"({"const": "true"})", {{"true", R"("true")"}}},
      {R"({"type": "string", "nullable": true})", {{"null", "null"}}},
      {"true", {{"{\"a\": 1, \"a\": 2}", R"({"a":1})"}, {"a b", R"("a b")"}}},
  };
  for (const auto& [type, values] : cases) {
    const std::string schema = with_parameter(type, R"("a b/": {"type": "integer"})");
    for (const auto& [text, json] : values) EXPECT_EQ(value_under(schema, text), json) << type;
  }
}

TEST(ToolTypes, NothingThatAGuideWroteIsRepaired) {
  const std::string schema = with_parameter(R"({"type": ["string", "null", "boolean", "array"]})");
  EXPECT_EQ(value_under(schema, " None", true), R"(" None")");
  EXPECT_EQ(value_under(schema, "['a']", true), R"("['a']")");
  EXPECT_EQ(value_under(schema, "null", true), "null");
  // These are how the templates spell constants.
  EXPECT_EQ(value_under(schema, "None", true), "null");
  EXPECT_EQ(value_under(schema, "True", true), "true");
}

TEST(ToolTypes, ParametersAreFoundBehindReferences) {
  for (const char* schema :
       {R"({"$ref": "#/d", "d": {"allOf": [{"$ref": "#"}, {"properties": {"p": {"const": ""}}}]}})",
        R"({"additionalProperties": {"type": "string"}})",
        R"({"properties": {"p": {"$ref": "#s"}, "q": {"$anchor": "s", "type": "string"}}})",
        R"({"properties": {"p": {"$ref": "S"}, "q": {"$id": "S", "type": "string"}}})"}) {
    EXPECT_EQ(value_under(schema, "5"), R"("5")") << schema;
  }
}

// Each would overflow the stack, or take years, if it were followed naively.
TEST(ToolTypes, HostileSchemasAdmitAnything) {
  const auto chain = [](int length, const std::string& link) {
    std::string definitions = R"("0": {"enum": [5, "a"]})";
    for (int i = 1; i <= length; ++i) {
      const std::string ref = R"({"$ref": "#/$defs/)" + std::to_string(i - 1) + "\"}";
      definitions += ",\"" + std::to_string(i) + "\": {\"" + link + "\": [";
      definitions.append(ref).append(",").append(ref).append("]}");
    }
    return with_parameter(R"({"$ref": "#/$defs/)" + std::to_string(length) + "\"}", definitions);
  };
  for (const std::string& schema : std::vector<std::string>{
           "", "{", "[]", R"({"properties": [1]})", chain(30, "anyOf"), chain(20000, "allOf"),
           with_parameter(repeated(R"({"anyOf": [)", 50000) + "{}" + repeated("]}", 50000)),
           with_parameter(R"({"$ref": "#/properties/p"})"), with_parameter(R"({"$ref": "#/no/~"})"),
           with_parameter(R"({"$ref": 1, "type": [{}], "enum": 2, "anyOf": [], "allOf": {}})")}) {
    EXPECT_EQ(value_under(schema, "5"), "5") << schema.substr(0, 80);
  }
}

}  // namespace
}  // namespace lockstep
