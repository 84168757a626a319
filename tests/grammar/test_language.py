"""Patterns, spellings and formats, against Python's own modules, in both directions."""

import calendar
import datetime
import ipaddress
import itertools
import json
import random
import re
import unicodedata
import uuid

import pytest
from language_machines import machines

LETTERS = 'aaabbb0_ -\n\r/"\\\x7fé\u2028\uffff😀'
# Each as ECMA-262 writes it, and as `re` does with its flag ASCII.
ATOMS = [(atom, atom) for atom in r"a a b b 0 \d \D \w \W [ab] [^a] [^\w-] \/ \\ \n \x61 é".split()]
ATOMS += [
    (".", r"[^\n\r\u2028\u2029]"),
    ("[^]", r"[\s\S]"),
    (r"[\w-/]", r"[\w\-/]"),
    (r"\ud83d\ude00", "😀"),
    (r"[\u00e9-\u{1F600}]", "[é-😀]"),
    (r"\cJ", r"\n"),
]
QUANTIFIERS = ["", "", "", "", "*", "+", "?", "*?", "{2}", "{0,2}", "{2,}", "{1,3}?", "{0}"]


def joined(pairs, separator=""):
    return tuple(separator.join(pair[side] for pair in pairs) for side in (0, 1))


def term(rng, depth):
    if rng.random() < 0.12:
        return rng.choice([("^", "^"), ("$", r"\Z")])
    ours, theirs = rng.choice(ATOMS)
    if depth > 0 and rng.random() < 0.3:
        ours, theirs = options(rng, depth - 1)
        ours, theirs = f"({rng.choice(['', '?:', '?<name>'])}{ours})", f"(?:{theirs})"
    quantifier = rng.choice(QUANTIFIERS)
    return ours + quantifier, theirs + quantifier


def options(rng, depth):
    runs = [[term(rng, depth) for _ in range(rng.randint(0, 3))] for _ in range(rng.randint(1, 2))]
    return joined([joined(run) for run in runs], "|")


def pattern(rng):
    if rng.random() < 0.3:
        return options(rng, 1)
    openers = rng.choices(["(?=", "(?!"], k=rng.choice([0, 0, 1, 2])) + ["(?:"]
    groups = [joined([(opener, opener), options(rng, 1), (")", ")")]) for opener in openers]
    return joined([("^", "^"), *groups, rng.choice([("", ""), ("$", r"\Z"), ("$", r"\Z")])])


def text(rng):
    return "".join(rng.choices(LETTERS, k=rng.randint(0, 5)))


def language(rng, depth):
    """A term for the probe, and the test of a string that it stands for."""
    kind = rng.choice(["matching"] * 4 + ["of"] + ["~", "&"] * depth)
    if kind == "matching":
        ours, theirs = pattern(rng)
        return [kind, ours], lambda s: re.search(theirs, s, re.ASCII) is not None
    if kind == "of":
        strings = [text(rng) for _ in range(rng.randint(0, 30))]
        return [kind, strings], lambda s: s in strings
    a, in_a = language(rng, depth - 1)
    if kind == "~":
        return [kind, a], lambda s: not in_a(s)
    b, in_b = language(rng, depth - 1)
    return [kind, a, b], lambda s: in_a(s) and in_b(s)


def lengths(rng):
    least = rng.choice([0, 0, 0, 1, 3])
    return {"least": least, "most": least + rng.choice([0, 2, 12, 12, 12])}


def test_languages_in_json(build):
    rng = random.Random(1)
    cases = [language(rng, rng.choice([0, 1])) for _ in range(400)]
    requests = [{"language": ours, **lengths(rng)} for ours, _ in cases]
    accepted = 0
    for request, (_, holds), machine in zip(
        requests, cases, machines(build, requests), strict=True
    ):
        spellings = machine.samples(rng, 15)
        for string in [json.loads(s) for s in spellings] + [text(rng) for _ in range(30)]:
            spellings += [json.dumps(string), json.dumps(string, ensure_ascii=False)]
            spellings.append(json.dumps(string).replace("/", "\\/"))
        for spelling in spellings:
            string = json.loads(spelling)
            valid = request["least"] <= len(string) <= request["most"] and holds(string)
            assert machine.accepts(spelling) == valid, (request, spelling)
            accepted += valid
    assert accepted > 10_000


def test_languages_before_a_closer(build):
    rng = random.Random(2)
    closer = "\na/a"
    cases = [language(rng, 0) for _ in range(150)] + [(["any"], lambda s: True)] * 20
    requests = [{"language": ours, "closer": closer, **lengths(rng)} for ours, _ in cases]
    pieces = [closer[:n] for n in range(1, 5)] + list("ab/é")
    accepted = 0
    for request, (_, holds), machine in zip(
        requests, cases, machines(build, requests), strict=True
    ):
        made = ["".join(rng.choices(pieces, k=rng.randint(0, 4))) for _ in range(40)]
        for whole in machine.samples(rng, 15) + made + [s + closer for s in made]:
            string, found, rest = whole.partition(closer)
            fits = request["least"] <= len(string) <= request["most"]
            valid = bool(found) and not rest and fits and holds(string)
            assert machine.accepts(whole) == valid, (request, whole)
            accepted += valid
    assert accepted > 1000


def test_only_well_formed_characters(build):
    (machine,) = machines(build, [{"language": ["any"], "least": 1, "most": 1}])
    edges = (
        b"\x00\x1f\x20\x22\x5c\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0\xc1\xc2\xdf\xe0\xed\xef\xf0\xf4\xf5"
    )
    bodies = [bytes(b) for n in (1, 2, 3) for b in itertools.product(edges, repeat=n)]
    bodies += [bytes([*b, 0x80, 0xBF]) for b in itertools.product(edges, repeat=2)]
    bodies += [bytes([0x5C, letter]) for letter in range(128)]
    units = b"0000 0041 D7ff d800 DBFF dc00 DfFf E000 ffff 00g0 123".split()
    bodies += [b"\\u" + b"\\u".join(u) for n in (1, 2) for u in itertools.product(units, repeat=n)]
    for body in bodies:
        try:
            valid = len(json.loads(f'"{body.decode()}"').encode().decode()) == 1
        except ValueError:
            valid = False
        assert machine.accepts(b'"' + body + b'"') == valid, body


def test_general_categories(build):
    names = ["L", "Lu", "Nd", "P", "Zs"]
    requests = [{"language": ["matching", f"^\\p{{{name}}}$"]} for name in names]
    for name, machine in zip(names, machines(build, requests), strict=True):
        for character in map(chr, [*range(0x300), *range(0x300, 0x20000, 97)]):
            category = unicodedata.category(character)
            if category not in ("Cn", "Cs"):  # Unicode's versions differ in what is assigned
                assert machine.accepts(json.dumps(character)) == category.startswith(name)


def moment(rng):
    zone = datetime.timezone(datetime.timedelta(minutes=rng.randint(-1439, 1439)))
    elapsed = datetime.timedelta(rng.randrange(3_652_059), rng.randrange(86400), rng.randrange(2))
    return datetime.datetime(1, 1, 1, tzinfo=zone) + elapsed


def ipv6(rng):
    groups = [rng.choice([0, rng.getrandbits(16)]) for _ in range(8)]
    address = ipaddress.IPv6Address(":".join(f"{group:x}" for group in groups))
    return rng.choice([address.compressed, address.exploded, "::ffff:1.2.3.4", "1::2:9.9.0.255"])


# For each format, what fails on a string that is not of it, and what makes one that is.
FORMATS = {
    "date": (datetime.date.fromisoformat, lambda rng: moment(rng).date().isoformat()),
    "time": (datetime.time.fromisoformat, lambda rng: moment(rng).timetz().isoformat()),
    "date-time": (datetime.datetime.fromisoformat, lambda rng: moment(rng).isoformat()),
    "ipv4": (ipaddress.IPv4Address, lambda rng: str(ipaddress.IPv4Address(rng.getrandbits(32)))),
    "ipv6": (ipaddress.IPv6Address, ipv6),
    "uuid": (uuid.UUID, lambda rng: str(uuid.UUID(int=rng.getrandbits(128)))),
}


@pytest.mark.parametrize("name", FORMATS)
def test_formats(build, name):
    rng = random.Random(3)
    parse, make = FORMATS[name]
    (machine,) = machines(build, [{"language": ["format", name]}])
    for spelling in machine.samples(rng, 1000):
        parse(json.loads(spelling))
    for _ in range(1000):
        string = make(rng)
        assert machine.accepts(json.dumps(string)), string


def test_leap_years(build):
    (machine,) = machines(build, [{"language": ["format", "date"]}])
    for year in range(1, 10_000):
        assert machine.accepts(f'"{year:04}-02-29"') == calendar.isleap(year)
