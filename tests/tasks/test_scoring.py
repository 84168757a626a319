"""How cases are read and replies scored, against `jsonschema` and exact arithmetic."""

import json
import random
import subprocess
from fractions import Fraction
from math import comb

import pytest
from jsonschema import Draft202012Validator


@pytest.fixture
def probe(build):
    def run(requests):
        done = subprocess.run(
            [build / "probe_tasks"], input=json.dumps(requests).encode(), capture_output=True
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def case(replies=(), **fields):
    return {"case": json.dumps({"prompt": "Q"} | fields), "replies": replies}


def answers(*texts):
    return [{"answer": text} for text in texts]


@pytest.mark.parametrize(
    ("expected", "right", "wrong"),
    [
        ({"answer": "New York"}, ["new  york", " **New\nYork**. "], ["In New York", "NewYork", ""]),
        ({"Answer": [4.0, "four"]}, ["4.", "Four!"], ["44", "4 four"]),
        ({"answer": "..."}, ["..."], ["", "!"]),
        (
            {"answer": 12, "match": "END"},
            ["5 + 7 = 12.", "It is **12**", "x=12"],
            ["112", "= -12", "0.12", "12 or 13"],
        ),
        (
            {"answer": "in\u00a0Reykjavi\u0301k"},
            ["In Reykjav\u00edk.", "in\u202f Reykjavi\u0301k\u00a0"],
            ["in Reykjavik"],
        ),
        (
            {"answer": 12, "match": "contains"},
            ["123, 12, 1", "Take 12. Then", "(12)"],
            ["12.5", "12,000", "a12", "120"],
        ),
    ],
)
def test_answers(probe, expected, right, wrong):
    faults = probe([case(answers(*right, *wrong), **expected)])[0]
    assert faults == [""] * len(right) + ["wrong answer"] * len(wrong)


TOOLS = [{"type": "function", "function": {"name": name}} for name in "fg"]


def test_calls(probe):
    f = ["f", '{"b": [1.0], "a": null}']
    wanted = [{"name": "f"}, {"function": {"name": "f", "arguments": '{"a": null, "b": [1]}'}}]
    replies = {
        "": [f, ["f", "{}"]],
        "no call": [],
        "wrong calls": [f, ["g", "{}"]],
        "wrong arguments": [["f", '{"b": ["1"], "a": null}'], ["f", '{"b": [1]}']],
    }
    twice = [{"name": "f", "arguments": {"a": None, "b": [1]}}] * 2
    assert probe(
        [
            case([{"calls": calls} for calls in replies.values()], tools=TOOLS, calls=wanted),
            case([{"calls": [f, f]}, {"calls": replies[""]}], tools=TOOLS, calls=twice),
            case([{"answer": "Hi"}, {"calls": [f]}], tools=TOOLS, calls=[]),
            case([{"answer": "Hi", "calls": [f]}], answer="Hi"),
        ]
    ) == [list(replies), ["", "wrong arguments"], ["", "wrong calls"], ["unwanted call"]]


NAMES = ["a", "b", "ab", "é"]
SCALARS = [None, True, False, 0, 1, 1.0, -3, 2.5, 6, "", "éé", "2024-02-29", "2023-02-29", *NAMES]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def some_value(rng, depth=2):
    kind = rng.randrange(3 if depth else 1)
    if kind == 0:
        return rng.choice(SCALARS)
    members = {name: some_value(rng, depth - 1) for name in rng.sample(NAMES, rng.randint(0, 3))}
    return members if kind == 1 else list(members.values())


def some_schema(rng, depth=3, below=False):
    """`below` is whether it applies to a part of the document, and so may refer to the root."""
    if depth == 0 or rng.random() < 0.1:
        return rng.choice([True, False, {"$ref": "#"} if below else {}])

    def same():
        return some_schema(rng, depth - 1, below)

    def inner():
        return some_schema(rng, depth - 1, True)

    makers = {
        "type": lambda: rng.choice([rng.choice(TYPES), rng.sample(TYPES, 3)]),
        "enum": lambda: [some_value(rng, 1) for _ in range(6)],
        "const": lambda: some_value(rng, 1),
        "multipleOf": lambda: rng.choice([2, 0.5]),
        "pattern": lambda: rng.choice(["^a", "b$", "^.$"]),
        "format": lambda: rng.choice(["date", "unknown"]),
        "required": lambda: rng.sample(NAMES, 1),
        "uniqueItems": lambda: True,
        "properties": lambda: {name: inner() for name in rng.sample(NAMES, 2)},
        "patternProperties": lambda: {"^a": inner()},
        "prefixItems": lambda: [inner()],
    }
    makers |= dict.fromkeys(["items", "contains", "additionalProperties", "propertyNames"], inner)
    makers |= dict.fromkeys(["not", "if", "then", "else"], same)
    makers |= dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: [same(), same()])
    bounds = [
        end + of for end in ("min", "max") for of in ("imum", "Length", "Items", "Properties")
    ]
    bounds += ["exclusiveMinimum", "exclusiveMaximum"]
    makers |= dict.fromkeys(bounds, lambda: rng.randint(0, 2))
    return {keyword: makers[keyword]() for keyword in rng.sample(list(makers), rng.randint(1, 4))}


def test_schemas_judge_as_jsonschema_does(probe):
    rng = random.Random(1)
    schemas = [some_schema(rng) for _ in range(1000)]
    values = [some_value(rng) for _ in range(40)]
    results = probe([case(answers(*map(json.dumps, values)), schema=each) for each in schemas])
    passed = 0
    for schema, faults in zip(schemas, results, strict=True):
        oracle = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
        for value, fault in zip(values, faults, strict=True):
            assert (fault == "") == oracle.is_valid(value), (schema, value)
            passed += fault == ""
    assert 10000 < passed < 30000


def test_answers_that_a_schema_meets(probe):
    deep = "[" * 100000 + "]" * 100000
    texts = "```json\n[0.3]\n```", "[0.35]", "[1] and so on", "```\n```", deep
    faults = probe([case(answers(*texts), schema={"items": {"multipleOf": 0.1}})])[0]
    assert faults == ["", "against the schema", "not JSON", "not JSON", "against the schema"]

    # Each level doubles the ways to the last.
    levels = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(100)}
    schema = {"$defs": levels | {"100": {"type": "null"}}, "$ref": "#/$defs/0"}
    assert probe([case(answers("null", "1"), schema=schema)]) == [["", "against the schema"]]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "give exactly one of answer, calls, schema"),
        ({"answer": "a", "schema": {}}, "give exactly one of"),
        ({"answer": "a", "messages": []}, "give either prompt or messages"),
        ({"answer": "a", "ANSWER": "b"}, "answer is given twice"),
        ({"anwser": "a"}, '"anwser" is not a field'),
        ({"answer": ["a", " "]}, "answer[1] is empty"),
        ({"answer": True}, "answer must be a string or a number"),
        ({"answer": "a", "match": "regex"}, "match must be exact, end or contains"),
        ({"calls": []}, "calls needs tools"),
        ({"calls": [{"name": "h"}], "tools": TOOLS}, "calls[0].name is not one of the tools"),
        ({"calls": [{"name": "f", "args": {}}], "tools": TOOLS}, "calls[0].args is neither"),
        ({"calls": [{"name": "f", "arguments": "{"}], "tools": TOOLS}, "must be a JSON object"),
        ({"schema": "object"}, "a schema must be an object"),
        ({"schema": {"items": {"type": "text"}}}, "type has a wrong value"),
        ({"schema": {"unevaluatedItems": False}}, "unevaluatedItems cannot be checked"),
        ({"schema": {"$ref": "#/$defs/a"}}, "leads nowhere"),
        ({"schema": {"$ref": "other.json"}}, "is outside it"),
    ],
)
def test_a_wrong_case_is_refused(probe, fields, cause):
    refusal = probe([case(**fields)])[0]
    assert refusal.startswith("file:1: ")
    assert cause in refusal


def changes(kind, lost, gained):
    same = [[kind, True, True], [kind, False, False]]
    return same + [[kind, False, True]] * lost + [[kind, True, False]] * gained


def test_p_is_the_share_of_splits_that_are_as_uneven(probe):
    splits = [(a, b) for a in range(12) for b in range(12)] + [(1100, 1000), (40, 900)]
    results = probe([{"pairs": changes("answer", *split)} for split in splits])
    for (lost, gained), result in zip(splits, results, strict=True):
        n = lost + gained
        ways = sum(comb(n, k) for k in range(n + 1) if abs(2 * k - n) >= abs(lost - gained))
        p = float(Fraction(ways, 2**n))
        assert result["all"] == [pytest.approx(p, rel=1e-9, abs=0), p <= 0.05]


def test_kinds_are_tested_apart_and_share_the_level(probe):
    mixed = [{"pairs": changes("calls", n, 0) + changes("answer", 20, 26)} for n in (6, 7)]
    six, seven = probe(mixed)
    assert (six["calls"][1], seven["calls"][1], seven["all"][1]) == (False, True, False)
