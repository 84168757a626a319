"""The grammars of schemas, against Python's jsonschema."""

import itertools
import json
import random
import re
import subprocess

import jsonschema
import pytest
from schema_examples import EXAMPLES, INTEGER, STRING, Step, closed
from schema_makers import NAMES, WORLD, record, tangled, typical

CLOSERS = ['"', "}", "]", ",", ":", "\n</parameter>", ">\n", "bc", "@", "."]
# Every byte, and tokens that span several parts of a value or end within a character.
PIECES = [bytes([byte]) for byte in range(256)] + [
    piece.encode()
    for piece in [
        *CLOSERS[5:8],
        *NAMES,
        *'{" ": ", ":" "," "} "] }, ], [] {} [{ }] "" \\" \\n \\u00 \\ud83d 00 12 -1 .5 e+'.split(),
        *["true", "false", "null", '": "', ', "', "\n  ", "    ", "<parameter=", "</", "中"],
    ]
]
PIECES += [b'"\xe4\xb8', b'\xad"']
STYLES = [{"separators": (",", ":"), "ensure_ascii": False}, {}, {"indent": 2}, {"indent": "\t"}]


@pytest.fixture(scope="module")
def probe(build):
    def run(cases):
        request = {
            "pieces": [list(piece) for piece in PIECES],
            "closers": [PIECES.index(closer.encode()) for closer in CLOSERS],
            "cases": [
                {"form": "schema", "walks": 0, "texts": [], **case}
                | ({} if type(case["schema"]) is str else {"schema": json.dumps(case["schema"])})
                for case in cases
            ],
        }
        done = subprocess.run(
            [build / "probe_grammar"], input=json.dumps(request), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def validator(schema):
    kind = jsonschema.validators.validator_for(schema)
    return kind(schema, format_checker=kind.FORMAT_CHECKER)


def generated(maker, count):
    rng = random.Random(1)
    made = [maker(rng, 3) for _ in range(count)]
    return [(schema, [make() for _ in range(4)]) for schema, make in made]


def check(probe, examples, form, write, read):
    """Every walk must be valid, and every way to write an instance must be accepted."""
    cases = [
        {"schema": schema, "form": form, "walks": 8, "texts": [t for i in given for t in write(i)]}
        for schema, given in examples
    ]
    for (schema, given), case, result in zip(examples, cases, probe(cases), strict=True):
        assert "refusal" not in result, schema
        assert result["walks"], schema
        judge = validator(schema)
        for instance in given + [read(walk, schema) for walk in result["walks"]]:
            judge.validate(instance)
        for text, accepted in zip(case["texts"], result["accepted"], strict=True):
            assert accepted, (schema, text)


def as_json(instance):
    return [json.dumps(instance, **style) for style in STYLES]


def from_json(text, _schema):
    return json.loads(text)


def as_tags(instance):
    texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in instance.items()}
    return ["".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in texts.items())]


def types_of(schema, root):
    """The types that a schema names, integers being numbers."""
    if "$ref" in schema:
        return types_of(root["$defs"][schema["$ref"].split("/")[-1]], root)
    if branches := schema.get("anyOf", schema.get("oneOf")):
        return set().union(*(types_of(branch, root) for branch in branches))
    if "const" in schema or "enum" in schema:
        return {type_of(value) for value in schema.get("enum", [schema.get("const")])}
    named = schema.get("type", list(map(type_of, [None, True, 1, "", [], {}])))
    return {
        name.replace("integer", "number") for name in ([named] if type(named) is str else named)
    }


def type_of(value):
    names = {bool: "boolean", int: "number", float: "number", str: "string", list: "array"}
    return "null" if value is None else names.get(type(value), "object")


def from_tags(text, schema):
    """A value is JSON if it is JSON of an admitted type other than string, and otherwise text."""
    tag = re.compile(r"<parameter=([^>\n]+)>\n(?:(.*?)\n)??</parameter>\n", re.DOTALL)
    assert tag.sub("", text) == ""
    arguments = {}
    for key, value in tag.findall(text):
        own = schema.get("properties", {}).get(key, schema.get("additionalProperties", {}))
        arguments[key] = value
        value = {"None": "null", "True": "true", "False": "false"}.get(value, value)
        try:
            if type_of(json.loads(value)) in types_of(own, schema) - {"string"}:
                arguments[key] = json.loads(value)
        except ValueError:
            pass
    return arguments


def test_responses(probe):
    check(probe, EXAMPLES + generated(typical, 250), "schema", as_json, from_json)


@pytest.mark.parametrize(
    ("form", "write", "read"), [("json", as_json, from_json), ("tags", as_tags, from_tags)]
)
def test_arguments(probe, form, write, read):
    check(probe, EXAMPLES[:4] + EXAMPLES[-2:] + generated(record, 100), form, write, read)


def orders(value):
    if not isinstance(value, dict):
        return [json.dumps(value)]
    return [json.dumps(dict(items)) for items in itertools.permutations(value.items())]


def test_any_mix_of_keywords_is_exact_or_refused(probe):
    rng = random.Random(2)
    schemas = [tangled(rng, 3) for _ in range(200)]
    texts = [text for value in WORLD for text in orders(value)]
    results = probe([{"schema": schema, "walks": 3, "texts": texts} for schema in schemas])
    relaxed = probe([{"schema": schema, "form": "json", "texts": texts} for schema in schemas])
    refused = 0
    for schema, result, arguments in zip(schemas, results, relaxed, strict=True):
        valid = validator(schema).is_valid
        expected = [value for value in WORLD if valid(value)]
        allowed = set(itertools.compress(texts, arguments["accepted"]))
        for value in expected:
            assert not isinstance(value, dict) or allowed.intersection(orders(value)), schema
        if re.search("cannot be enforced|too complex", result.get("refusal", "")):
            refused += 1
            continue
        accepted = set(itertools.compress(texts, result.get("accepted", [])))
        assert [v for v in WORLD if accepted.intersection(orders(v))] == expected, schema
        for walk in result.get("walks", []):
            assert valid(json.loads(walk)), (schema, walk)
    assert refused < len(schemas) * 0.4


@pytest.mark.parametrize(("form", "write"), [("json", as_json), ("tags", as_tags)])
def test_arguments_come_in_any_order_and_once(probe, form, write):
    schema = closed(**dict.fromkeys("abcdefgh", INTEGER)) | {"required": ["c", "f"]}
    keys = {"hgfedcba": True, "fc": True, "cafb": True, "c": False, "abf": False, "cfz": False}
    texts = [write(dict.fromkeys(each, 1))[0] for each in keys]
    twice = write(dict.fromkeys("cfz", 1))[0].replace("z", "c")
    [result] = probe([{"schema": schema, "form": form, "texts": [*texts, twice]}])
    assert result["accepted"] == [*keys.values(), False]


def test_a_tagged_string_is_never_read_as_an_invalid_value(probe):
    text_or_integer = closed(a={"type": ["string", "integer"]})
    by_kind = {"anyOf": [closed(a=STRING, b=STRING), closed(a=INTEGER, c=STRING)]}
    patterned = {"patternProperties": {"a": STRING}}
    cases = [
        (text_or_integer, {"a": "1.5"}, True),
        (text_or_integer, {"a": "007"}, True),
        (closed(a={"type": ["string", "integer"], "minimum": 9}), {"a": "3"}, False),
        (closed(a={"enum": ["3", 4]}), {"a": "3"}, True),
        (by_kind, {"a": "x", "b": "3"}, True),
        (by_kind, {"a": "3", "b": "x"}, False),
        (patterned, {"ab": "nul"}, True),
        (patterned, {"ab": "null"}, False),
    ]
    results = probe([{"schema": s, "form": "tags", "texts": as_tags(i)} for s, i, _ in cases])
    assert [result["accepted"][0] for result in results] == [case[2] for case in cases]


def test_single_texts(probe):
    cases = [
        ({"properties": {"a": INTEGER}}, '{"a":1,"a":"again"}', False),
        ({"properties": {"a": INTEGER}}, '{"\\u0061":"escaped"}', False),
        ({"properties": {"a": {}, "b": {}}}, '{"b":1,"a":1}', False),
        ({**STRING, "nullable": True}, "null", True),
        ({**STRING, "maxLength": None, "contains": {}, "x-mine": {"not": {}}}, '"a"', True),
        ({}, "[\n" + " " * 80 + "1]", True),
        ({}, "[\n" + " " * 81 + "1]", False),
        ({}, "[\n\n1]", False),
        ({}, " 1", False),
        ({"multipleOf": 0.01}, "19.99", True),
        ({"multipleOf": 0.01}, "19.999", False),
        ({"multipleOf": 0.01, "enum": [0.07, 0.075]}, "0.07", True),
        ({"multipleOf": 0.01, "enum": [0.07, 0.075]}, "0.075", False),
        ({"pattern": r"^\p{L}{2,5000}$"}, json.dumps("é" * 5000), True),
        ({"pattern": r"^\p{L}{2,5000}$"}, json.dumps("é" * 5001), False),
        ({"pattern": r"^\p{L}{2,5000}$"}, '"é"', False),
        ({"pattern": r"^\p{L}{2,5000}$"}, '"é1"', False),
        ({"pattern": r"^(ab){2}$"}, '"abab"', True),
        ({"pattern": r"^a{2}|b{3}$"}, '"aax"', True),
        (Step.model_json_schema(), '{"do":{"kind":"k7","at":["2020-01-01"]}}', True),
        (Step.model_json_schema(), '{"do":{"n7":1}}', False),
    ]
    results = probe([{"schema": schema, "texts": [text]} for schema, text, _ in cases])
    assert [result["accepted"][0] for result in results] == [case[2] for case in cases]


def chain(length, link):
    definitions = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$defs": definitions | {f"d{length}": {"required": ["a"]}}, "$ref": "#/$defs/d0"}


def either(n):
    return {"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]}


REFUSALS = [
    (closed(a={"contains": STRING}), '"contains" at "#/properties/a/contains"'),
    (
        closed(**{"a/\n": {"uniqueItems": True}}),
        '"uniqueItems" at "#/properties/a~1\\n/uniqueItems"',
    ),
    ({"oneOf": [{"multipleOf": 2}, {"multipleOf": 3}]}, '"oneOf" at "#/oneOf"'),
    ({"oneOf": [closed(a={"format": "email"}), closed(a=STRING)]}, '"oneOf" at "#/oneOf"'),
    ({"not": {"additionalProperties": INTEGER}}, '"not" at "#/not"'),
    ({"if": {"items": INTEGER}, "then": {"minItems": 2}}, '"if" at "#/if"'),
    ({"allOf": [{}], "unevaluatedProperties": False}, '"unevaluatedProperties"'),
    ({"minProperties": 2}, '"minProperties"'),
    ({"pattern": r"(a+)\1"}, '"pattern"'),
    ({"patternProperties": {"(": {}}, "additionalProperties": False}, '"patternProperties"'),
    ({"multipleOf": 1234567.891}, '"multipleOf"'),
    ({"$dynamicRef": "#a"}, '"$dynamicRef"'),
    ({"$ref": "other.json#/a"}, '"$ref" at "#/$ref"'),
    ({"$ref": "#/$defs/absent"}, "points to nothing"),
    ({"anyOf": [{"$ref": "#"}, STRING]}, "leads back to itself"),
    ({"$ref": "#"}, "leads back to itself"),
    ({"type": "text"}, '"type"'),
    ({"minLength": -1}, '"minLength"'),
    ({"required": "a"}, "a string in place of an array"),
    ({"items": 3}, '"items"'),
    (False, "no value satisfies"),
    (closed(a={"$ref": "#"}), "no value satisfies"),
    ({**INTEGER, "minimum": 1.2, "maximum": 1.8}, "no value satisfies"),
    ({**STRING, "enum": [1]}, "no value satisfies"),
    ("", "not valid JSON"),
    ('{"type": "null", "type": "string"}', '"#/type" twice'),
    ('{"items":' * 5000 + "{}" + "}" * 5000, "nests more than 128"),
    ({"properties": {f"p{n}": {} for n in range(100_000)}}, "longer than"),
    ({"patternProperties": {f"x{n}y": INTEGER for n in range(30)}}, "patternProperties overlap"),
    ({"enum": [0] * 50_000}, "more than 50000 values"),
    ({"allOf": [either(n) for n in range(40)]}, "alternatives"),
    (chain(40, lambda ref: {"anyOf": [ref, ref]}), "alternatives"),
    (chain(2000, lambda ref: {"allOf": [ref]}), "more than 100 schemas"),
    ({"allOf": [{"not": {"pattern": f"^a{n}|a[ab]{{11}}$"}} for n in range(60)]}, "too complex"),
    ({"oneOf": [{"const": n} for n in range(10_000)]}, "too complex"),
    ({"properties": {f"p{n}": {"pattern": f"a[ab]{{30}}{n}$"} for n in range(3000)}}, '"pattern"'),
]


def test_refusals_name_their_cause(probe):
    results = probe([{"schema": schema} for schema, _ in REFUSALS])
    for (_, cause), result in zip(REFUSALS, results, strict=True):
        assert cause in result.get("refusal", "")


@pytest.mark.parametrize("form", ["json", "tags"])
def test_arguments_are_never_refused(probe, form):
    results = probe([{"schema": schema, "form": form, "walks": 4} for schema, _ in REFUSALS])
    assert all(result["walks"] for result in results)


def test_arguments_keep_what_can_be_enforced(probe):
    schema = closed(
        a={**STRING, "pattern": r"(a+)\1", "maxLength": 2},
        b={"type": "array", "items": INTEGER, "uniqueItems": True, "contains": {"const": 9}},
        c={"oneOf": [INTEGER | {"multipleOf": 2}, INTEGER | {"multipleOf": 3}]},
        d={"$ref": "other.json"},
    )
    loose = {"a": "xy", "b": [1, 1], "c": 6, "d": None}
    texts = [json.dumps(loose | change) for change in [{}, {"a": "xyz"}, {"b": [""]}, {"c": 5}]]
    [result] = probe([{"schema": schema, "form": "json", "texts": texts}])
    assert result["accepted"] == [True, False, False, False]
