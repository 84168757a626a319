"""Numeric ranges and divisors, against exact fractions and against doubles."""

import json
import math
import random
from fractions import Fraction

import pytest
from language_machines import machines

BOUNDS = """0 -0.0 1 -1 5 10 99 100 0.1 0.3 -0.5 1.0 2.50 12.345 1e2 1.5E+3 1e-7 -2.5e-5 0.001 1e16
1e23 -1e23 9007199254740993 9223372036854775807 -9223372036854775808 1e-400 5e-324 1e400 -1e400
1.7976931348623157e308 123456789012345678901234567890""".split()


def number_set(rng, bounds, divisors=()):
    def some():
        return [[rng.choice(bounds), rng.random() < 0.4] for _ in range(rng.choice([0, 1, 1, 2]))]

    integers, fractions = rng.choice([(True, True), (True, True), (True, False), (False, True)])
    ends = {"minimums": some(), "maximums": some()}
    return {"integers": integers, "fractions": fractions, "multiples_of": divisors, **ends}


def holds(numbers, text, read):
    value = read(text)
    if abs(value) == math.inf or not numbers["integers" if value % 1 == 0 else "fractions"]:
        return False
    for key, sign in ("minimums", 1), ("maximums", -1):
        for bound, exclusive in numbers[key]:
            if sign * value < sign * read(bound) or (exclusive and value == read(bound)):
                return False
    return all(Fraction(text) % Fraction(divisor) == 0 for divisor in numbers["multiples_of"])


def valid(numbers, text):
    """Whether it is in the set when read exactly, as Python reads it, and as JavaScript does."""
    return all(holds(numbers, text, read) for read in (Fraction, json.loads, float))


def candidates(rng, numbers):
    ends = [float(bound) for bound, _ in numbers["minimums"] + numbers["maximums"]]
    for end in filter(math.isfinite, [0.0, *ends]):
        yield from (end, math.nextafter(end, math.inf), math.nextafter(end, -math.inf))
        yield from (end * 10, end / 10, end + rng.uniform(-1, 1), round(end + rng.random(), 2))
        yield from range(int(end) - 2, int(end) + 3)
    for _ in range(20):
        yield rng.uniform(-1, 1) * 10 ** rng.randint(-30, 30)
        yield rng.randint(-(10 ** rng.randint(0, 18)), 10 ** rng.randint(0, 18))


def left_out(numbers, value):
    """What number.h says that it leaves out."""
    if isinstance(value, int):
        return abs(value) > 10**308 - 1 or (abs(value) > 2**53 and near_bound(numbers, value))
    if not numbers["integers"] and abs(value - round(value)) < 1e-13 * abs(value):
        return True
    return not numbers["fractions"] or (value == 0 and math.copysign(1, value) < 0)


def near_bound(numbers, value):
    bounds = numbers["minimums"] + numbers["maximums"]
    return any(exclusive and math.isclose(value, float(bound)) for bound, exclusive in bounds)


def test_ranges(build):
    rng = random.Random(1)
    made = [
        f"{rng.uniform(-9, 9):.{rng.randint(0, 17)}f}e{rng.randint(-12, 12)}" for _ in range(30)
    ]
    sets = [number_set(rng, BOUNDS + made) for _ in range(400)]
    accepted = 0
    for numbers, machine in zip(sets, machines(build, sets), strict=True):
        for text in machine.samples(rng, 40):
            assert valid(numbers, text), (numbers, text)
        for value in filter(lambda value: abs(value) < 1e308, candidates(rng, numbers)):
            text = json.dumps(value)
            if machine.accepts(text):
                assert valid(numbers, text), (numbers, text)
                accepted += 1
            else:
                assert not valid(numbers, text) or left_out(numbers, value), (numbers, text)
    assert accepted > 4000


@pytest.mark.parametrize(
    "divisors",
    ["1", "7", "60", "1e3", "86400", "0.125", "2.5", "5.0", "4 6", "0.1", "0.01", "0.15"],
)
def test_multiples(build, divisors):
    rng = random.Random(2)
    sets = [number_set(rng, BOUNDS[:16], divisors.split()) for _ in range(8)]
    step = math.prod(map(Fraction, divisors.split()))
    for numbers, machine in zip(sets, machines(build, sets), strict=True):
        for text in machine.samples(rng, 50):
            assert valid(numbers, text), (numbers, text)
        for value in (step * n / 4 for n in range(-100, 100)):
            text = json.dumps(int(value) if value % 1 == 0 else float(value))
            assert machine.accepts(text) == valid(numbers, text), (numbers, text)
