"""Random schemas. Each maker takes a random.Random."""

import itertools

NAMES = ["id", "name", "name2", "tags", "size", "é", "a b", 'q"x', "type", "items", "😀", "a/b"]
CHARACTERS = 'abcXYZ019 _-"\\/\n\t<>{}[]é中😀'
SCALARS = [None, True, False, 0, 1, -7, 2.5, "", "red", "re", "grün", 'a"b', "two\nlines"]
CONSTANTS = [*SCALARS, [], [1, "a"], {"z": 1, "a": [None]}]
TEXTS = [
    ({"pattern": r"^[A-Z]{2}-[0-9]{3}$"}, ["AB-123", "ZZ-000"]),
    ({"pattern": r"b+c"}, ["bc", "abbcd"]),
    ({"pattern": r"^(yes|no)( please)?$", "maxLength": 9}, ["yes", "no please"]),
    ({"pattern": r"^[a-z]+$", "minLength": 3}, ["abc", "abcdefgh"]),
    ({"format": "date"}, ["2024-02-29", "1999-12-31"]),
    ({"format": "date-time"}, ["2024-01-31T23:59:59Z", "2001-02-03T04:05:06.5+01:00"]),
    ({"format": "time"}, ["04:05:06Z"]),
    ({"format": "uuid"}, ["123e4567-e89b-42d3-a456-426614174000"]),
    ({"format": "email"}, ["ann.lee@example.com"]),
    ({"format": "ipv4"}, ["192.0.2.255"]),
    ({"format": "ipv6"}, ["2001:db8::1"]),
    ({"format": "uri"}, ["https://example.com/a?b=c#d"]),
    ({"format": "colour"}, ["anything"]),
]


def text(rng, least=0, most=8):
    return "".join(rng.choices(CHARACTERS, k=rng.randint(least, most)))


def leaf(rng):
    least = rng.randint(0, 4)
    most = least + rng.randint(0, 5)
    low = rng.randint(-300, 300)
    high = low + rng.randint(15, 2000)
    step = rng.choice([2, 3, 5, 7])
    listed = rng.sample(CONSTANTS, rng.randint(1, 5))
    keywords, examples = rng.choice(TEXTS)
    return rng.choice(
        [
            ({}, lambda: rng.choice(CONSTANTS)),
            ({"type": "boolean"}, lambda: rng.random() < 0.5),
            ({"type": "string", "description": "Any text"}, lambda: text(rng)),
            ({"type": ["string", "null"]}, lambda: rng.choice([None, text(rng)])),
            (
                {"type": "string", "minLength": least, "maxLength": most},
                lambda: text(rng, least, most),
            ),
            ({"type": "string", **keywords}, lambda: rng.choice(examples)),
            ({"type": "integer"}, lambda: rng.randint(-(10**12), 10**12)),
            ({"type": "number"}, lambda: rng.uniform(-1, 1) * 10 ** rng.randint(-9, 20)),
            (
                {"type": "integer", "exclusiveMinimum": low, "maximum": high},
                lambda: rng.choice([low + 1, high, rng.randint(low + 1, high)]),
            ),
            (
                {"type": "number", "minimum": low / 4, "exclusiveMaximum": high / 4},
                lambda: rng.randrange(low * 2, high * 2) / 8,
            ),
            (
                {"type": "integer", "multipleOf": step, "minimum": low},
                lambda: (high // step) * step,
            ),
            ({"enum": listed}, lambda: rng.choice(listed)),
            ({"const": listed[0]}, lambda: listed[0]),
        ]
    )


def array(rng, depth):
    prefix = [typical(rng, depth - 1) for _ in range(rng.choice([0, 0, 1, 3]))]
    rest = typical(rng, depth - 1)
    least = rng.randint(0, 2)
    most = least + rng.randint(0, 3)
    schema = {"type": "array", "items": rest[0], "minItems": least}
    if prefix:
        schema["prefixItems"] = [each for each, _ in prefix]
    if rng.random() < 0.6:
        schema["maxItems"] = most
    return schema, lambda: [make() for _, make in (prefix + [rest] * 5)[: rng.randint(least, most)]]


def record(rng, depth):
    members = {name: typical(rng, depth - 1) for name in rng.sample(NAMES, rng.randint(0, 5))}
    required = [name for name in reversed(members) if rng.random() < 0.5]
    schema = {
        "type": "object",
        "required": required,
        "properties": {name: each for name, (each, _) in members.items()},
    }
    extra = rng.choice([None, None, (False, None), leaf(rng)])
    if extra:
        schema["additionalProperties"] = extra[0]
    make_extra = extra[1] if extra else lambda: "free"
    if make_extra:
        members |= {name: (None, make_extra) for name in ["nam", "name22"]}
    return schema, lambda: {
        name: make()
        for name, (_, make) in members.items()
        if name in required or rng.random() < 0.5
    }


def union(rng, depth):
    branches = [typical(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    return {"anyOf": [each for each, _ in branches]}, lambda: rng.choice(branches)[1]()


def typical(rng, depth):
    """A schema, and a function that makes its instances with their keys in the schema's order."""
    if depth == 0 or rng.random() < 0.3:
        return leaf(rng)
    return rng.choice([record, record, array, union])(rng, depth)


# Schemas that combine keywords in any way are judged on every value of a small world.
ATOMS = [None, True, False, -1, 0, 1, 1.5, 2, 3, 6, "", "a", "b", "ab", "abc"]
WORLD = [
    *ATOMS,
    *(list(items) for n in range(4) for items in itertools.product([1, 2, "a"], repeat=n)),
    *(
        {key: value for key, value in zip("abc", values, strict=True) if value is not ...}
        for values in itertools.product([..., 1, 2, "a"], repeat=3)
    ),
    *({"a": inner} for inner in [None, [], [1], {}, {"a": 1}, {"b": "a"}, {"a": {"a": 2}}]),
    *([inner] for inner in [None, [], [1], ["a"], {}, {"a": 1}]),
]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def tangled(rng, depth, nested=False):
    """`nested` is true below an object or an array, where the schema may refer to its root."""
    if rng.random() < 0.08:
        return {"$ref": "#"} if nested and rng.random() < 0.6 else rng.random() < 0.7

    def same():
        return tangled(rng, depth - 1, nested)

    def inner():
        return tangled(rng, depth - 1, True)

    def keys():
        return rng.sample("abc", rng.randint(1, 2))

    def number(*names):
        return {rng.choice(names): rng.randint(0, 2)}

    plain = [
        lambda: {"type": rng.choice(TYPES)},
        lambda: {"type": rng.sample(TYPES, 3)},
        lambda: {"enum": rng.sample(ATOMS, 4) + rng.sample(WORLD, 2)},
        lambda: {"const": rng.choice([1, 2, "a"])},
        lambda: number("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
        lambda: number("minLength", "maxLength", "minItems", "maxItems"),
        lambda: number("minProperties", "maxProperties"),
        lambda: {"multipleOf": rng.choice([2, 3])},
        lambda: {"pattern": rng.choice(["^a", "b", "^.$"])},
        lambda: {"required": keys()},
        lambda: {"dependentRequired": {rng.choice("abc"): keys()}},
    ]
    deep = [
        lambda: {"properties": {key: inner() for key in keys()}},
        lambda: {"properties": {key: inner() for key in keys()}, "additionalProperties": inner()},
        lambda: {"patternProperties": {rng.choice(["^[ab]", "[bc]"]): inner()}},
        lambda: {"propertyNames": same()},
        lambda: {"items": inner()},
        lambda: {"prefixItems": [inner(), inner()]},
        lambda: {"allOf": [same(), same()]},
        lambda: {"anyOf": [same(), same()]},
        lambda: {"oneOf": [same() for _ in range(rng.randint(2, 3))]},
        lambda: {"not": same()},
        lambda: {"if": same(), "then": same(), "else": same()},
        lambda: {"dependentSchemas": {rng.choice("abc"): same()}},
    ]
    schema = {}
    for _ in range(rng.randint(1, 2)):
        schema |= rng.choice(deep if rng.random() < depth * 0.4 else plain)()
    return schema
