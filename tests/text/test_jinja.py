"""Our Jinja against jinja2, in the environment that transformers sets up."""

import json
import random
import subprocess

import pytest
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import _compile_jinja_template

DATA = {
    "s": " \u3000héllo, wörld 🙂\n",
    "odd": 'it\'s "x"\\ \x00\x1f\x7f\x85\xa0\u200b\u2028\U000e0001\t\b<&>',
    "n": 7,
    "big": 2**64 - 1,
    "floats": [1.0, -0.0, 0.1, 1e15, 1e16, 1e-4, 1e-5, 1.5e300],
    "nothing": None,
    "xs": [3, 1, 2],
    "words": ["b", "A", "a", "C"],
    "d": {"z": 1, "a": [True, None, {}], "é": {"k": []}},
    "schema": {"items": {"type": "string"}},
    "people": [
        {"name": "Bo", "age": 30, "pet": {"kind": "cat"}},
        {"name": "al", "age": 20, "pet": {"kind": "dog"}, "admin": True},
    ],
}

# One to a line. Each is printed as `{{ ... }}`.
EXPRESSIONS = r"""
1, -2, 1_000, 1.5, 2e3, 1E-2, true, False, none, None, big
floats, floats | tojson
odd, [odd, "it's", 'say "x"'], (1,), (), d
'a' "b", 'x\n\t\\\'\x41\u00e9\U0001F642\101\q', '}} {{ %}'
{'a': {'b': 1}}, {1: 2, 1.0: 3, none: 4, 'a': 5,}, [1, 2,]
1 + 2 * 3 - 4, 7 / 2, 7 // 2, -7 // 2, 7 % -3, -7 % 3, 7.5 // 2, -7.5 % 2, true + true
2 ** 10, 2 ** -1, 2 ** 3 ** 2, -n ** 2, +n, - - n, -n | abs, (-1.5) | abs
'a' + 'b', 1 ~ none ~ missing ~ [1] ~ 2 * 3, 'ab' * 3, 2 * [1], 'a' * -1, xs + xs, (1,) + (2,)
1 < 2 < 3, 1 < 2 > 3, 1 == 1.0, true == 1, 'a' < 'é', [1, 2] < [1, 3], [1] <= [1, 0], n != '7'
[1] == (1,), d == d, {'a': 1, 'b': 2} == {'b': 2, 'a': 1}, missing == other, missing == none
'llo' in s, '' in s, 2 in xs, 'z' in d, 1 not in d, 'a' in missing, 'a' in ('a', 'b')
0 or 'x', '' and 1, 1 and [], not 0, not n == 7, 0 or 0 and 1, {} or 0.0 or missing or 'last'
'a' if n else 'b', 'a' if not n else 'b' if 0 else 'c', ('a' if 0) is undefined
xs[0], xs[-1], xs[3], xs.1, [[1, 2]].0.1, d.z, d['é'].k, d.no, nothing.x, xs['a'], d[0]
s[2], s[3], s[-2], s[99], s | length, s[2:5], s[-4:], s[:-30], s[5:2], s[::-1], s[1::3]
xs[::-1], xs[1:], xs[:-1], xs[-9:9], xs[::2], xs[2:0:-1], xs[none:2], (1, 2)[1:], xs[big:]
schema['items'], schema.items is callable, d['items'] is defined, d.items() | list
d.get('z'), d.get('no'), d.get('no', 5), d.keys() | list, d.values() | list, d | list
s.strip(), s.lstrip(), s.rstrip(), 'éaéb'.strip('bé'), s.strip(none), odd.strip(), '  '.strip()
s.split(), s.split('l'), s.split('l', 1), ' a b  c '.split(none, 1), ''.split(), ''.split(',')
'a\nb\r\nc\x0b\u2028d\n'.splitlines(), ''.splitlines(), '-'.join(words)
s.replace('l', 'LL'), s.replace('l', '', 2), 'aé'.replace('', '-'), 'aaa'.replace('aa', 'a')
s.startswith(' '), s.endswith(('x', '\n')), s.startswith(('x', 'y')), s.endswith('')
s.find('w'), s.find('x'), s.count('l'), 'abc'.removeprefix('a'), 'abc'.removesuffix('x')
s.upper(), 'ÉA'.lower(), 'éA b'.capitalize(), "o'neil mc-x".title()
'{} and {}'.format(1, 'é'), '{1}{0}{{x}}{k}'.format('a', 'b', k=[1])
s | trim, 12 | trim, 'xax' | trim('x'), s | upper, 'AB cd' | lower, 'aB cd' | capitalize
"o'neil mc-x (a) b_c" | title, 121 | replace(1, 'x'), nothing | string, missing | string
missing | default('x'), nothing | default('x'), '' | d('x', true), 0 | default(boolean=true)
xs | length, d | count, missing | length, xs | first, xs | last, s | first, [] | first
xs | reverse | list, 'aé' | reverse, 'aé' | list, missing | list, d | items | list
missing | items | list, xs | join, xs | join(', '), people | join('/', attribute='name')
xs | sort, words | sort, words | sort(true), words | sort(case_sensitive=true), xs | sum
people | sort(attribute='age') | map(attribute='name') | list, people | sum(attribute='age')
xs | min, words | max, words | min, words | unique | list, d | dictsort
{'a': 2, 'b': 1} | dictsort(by='value'), {2: 0, 1: 0} | dictsort(reverse=true)
people | map(attribute='pet.kind') | list, people | map(attribute='admin', default=0) | list
words | map('upper') | join, words | map('replace', 'a', '_') | list, nothing | map('trim') | list
people | selectattr('admin') | list, people | rejectattr('admin', 'defined') | list
people | selectattr('age', '>', 25) | list, people | selectattr('name', 'equalto', 'al') | list
xs | select('odd') | list, xs | reject('in', [1]) | list, [0, 1, ''] | select | list
' 12 ' | int, '1.9' | int, 'x' | int, 'x' | int(5), -2.7 | int, true | int, nothing | int
'1.5' | float, n | float, 'x' | float
'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true), 'a\n\nb' | indent('>', blank=true)
d | tojson, odd | tojson, s | tojson(ensure_ascii=true), odd | tojson(ensure_ascii=true)
d | tojson(indent=2), xs | tojson(indent=0), xs | tojson(indent='\t'), big | tojson
d | tojson(separators=(',', ':'), sort_keys=true), {1: (2,), none: 0} | tojson
d | tojson | safe
n is odd, n is even, n is divisibleby 7, n is not divisibleby(2), n is eq 7, n is in xs
n is ge 7, n is lt 7, true is sameas true, 1 is sameas true, not n is string and n is number
range(3) | list, range(1, 7, 2) | list, range(3, 0, -1) | list, dict(a=1), dict(d, z=2)
strftime_now('%Y') | length, strftime_now is defined, strftime_now('100%%')
""".strip().splitlines()

TYPE_TESTS = (
    "boolean callable defined false float integer iterable mapping none number sequence string "
    "true undefined"
).split()

TEMPLATES = [
    *("{{ " + line + " }}" for line in EXPRESSIONS),
    *(
        "{% for v in [missing, none, true, false, 0, 1, 1.0, '', [], (), {}, range] %}"
        "{{ v is " + name + " }}{% endfor %}"
        for name in TYPE_TESTS
    ),
    "",
    "a { b } {\n\n",
    "{% if 0 %}a{% elif 0 %}b{% elif 1 %}c{% else %}d{% endif %}{% if 0 %}{% else %}e{% endif %}",
    "{% for x in xs %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first,"
    " loop.last, loop.length, loop.previtem, loop.nextitem, loop.cycle('a', 'b') }}{% endfor %}",
    "{% for x in xs if x > 1 %}{{ x, loop.length }}{% endfor %}{{ x }}",
    "{% for x in missing %}a{% else %}b{% endfor %}{% for c in 'aé' %}[{{ c }}]{% endfor %}",
    "{% for k, v in d.items() %}{{ k }}={{ v }}{% endfor %}{% for k in d %}{{ k }}{% endfor %}",
    "{% for a, (b, c) in [(1, 'xy')] %}{{ a, b, c }}{% endfor %}",
    "{% for a in xs %}{% for b in xs %}{% if b == 1 %}{% break %}{% endif %}{{ loop.index }}"
    "{% endfor %}{% if a == 1 %}{% continue %}{% endif %}{{ loop.index }}{% endfor %}",
    "{% set t = 0 %}{% for x in xs %}{{ t }}{% set t = t + x %}{{ t }}{% endfor %}{{ t }}",
    "{% if 1 %}{% set n = n + 1 %}{% endif %}{% set a, b = 1, 2 %}{{ n, a, b }}",
    "{% set ns = namespace({'t': ''}, l=[]) %}{% for x in xs %}{% set ns.t = ns.t ~ x %}"
    "{% set ns.l = ns.l + [x] %}{% endfor %}{{ ns.t, ns['l'], ns.no }}",
    "{% set a = s ~ 1 %}{% set b = a ~ 2 %}{% set c = a ~ 3 %}{{ a, b, c, b ~ b, b[:3] ~ 4, b }}",
    "{% set a = xs + [1] %}{% set b = a + [2] %}{% set c = a + [a] %}{{ a, b, c, b + b, b }}",
    "{% set t %} a{{ n }}{% set n = 1 %} {% endset %}{% set u | trim | upper %} b {% endset %}"
    "[{{ t }}][{{ u }}]{{ n }}",
    "{% filter upper | replace('A', 'x') %}a{{ s }}{% endfilter %}",
    "{% generation %}a{{ n }}{% set n = 1 %}{% endgeneration %}{{ n }}",
    "{% macro m(a, b=n, c=b + 1) %}{{ a, b, c }}{% endmacro %}{{ m(1), m(1, 2), m(c=0), m(1)[1] }}",
    "{% macro f(k) %}{{ k }}{% if k %}{{ f(k - 1) }}{% endif %}{% endmacro %}{{ f(50) }}",
    "{% macro m() %}{{ x }}{{ late }}{% set n = 0 %}{% endmacro %}{% set late = 1 %}"
    "{% for x in xs %}{{ m() }}{% endfor %}{{ n }}",
    "{% macro m(a=1) %}{{ a is defined }}{% endmacro %}{{ m(missing) }}",
    "{% if false %}{{ n | nonesuch }}{% endif %}",
    "{{ raise_exception('No: ' ~ n) }}",
]

FAILURES = [
    *(
        "{{ " + expression + " }}"
        for expression in (
            "missing.x;missing[0];missing();missing + 'a';'a' + 1;n + 'a';1 < 'a';1 / 0;1 % 0;"
            "n | length;nothing | length;xs[::0];s.split('');xs.append(1);d.update({});"
            "missing | tojson;xs | items | list;1 in s;n | nonesuch;n is nonesuch;(1;1 +;1 2;"
            "'\\xZ';range(a=1);range(1, 2, 0);s | trim(1, 2);'{'.format();'{}'.format();?"
        ).split(";")
    ),
    "{% for x in nothing %}{% endfor %}",
    "{% set a, b = xs %}",
    "{% set d.z = 1 %}",
    "{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}",
    "{% if 1 %}",
    "{% if 1 %}{% endfor %}",
    "{% break %}",
    "{# a",
    "{{ 'a }}",
    "{{ 1",
]


def render_all(build, cases):
    requests = json.dumps([{"template": source, "data": data} for source, data in cases])
    done = subprocess.run(
        [build / "probe_text"], input=requests.encode(), capture_output=True, check=True
    )
    return json.loads(done.stdout)


def reference(source, data):
    try:
        return {"text": _compile_jinja_template(source).render(**data)}
    except TemplateError as error:
        if type(error) is not TemplateError:
            raise
        return {"raised": str(error)}


def assert_agrees(build, cases):
    results = render_all(build, cases)
    for (source, data), result in zip(cases, results, strict=True):
        outcome = {key: value for key, value in result.items() if key != "from_data"}
        assert outcome == reference(source, data)
    return results


@pytest.mark.parametrize("source", TEMPLATES)
def test_language_feature(build, source):
    assert_agrees(build, [(source, DATA)])


@pytest.mark.parametrize("source", FAILURES)
def test_what_jinja2_refuses_fails_with_a_line(build, source):
    with pytest.raises(
        (TemplateError, TypeError, ValueError, LookupError, ArithmeticError, SyntaxError)
    ):
        reference(source, DATA)
    [result] = render_all(build, [(source, DATA)])
    assert result["error"].startswith("chat template, line 1: ")


def test_white_space_control(build):
    rng = random.Random(1)

    def text():
        pieces = [" ", "  ", "\t", "\n", "\n", "\r\n", "\r", "x", "\u00a0"]
        return "".join(rng.choices(pieces, k=rng.randrange(4)))

    def tag():
        before, after = rng.choices(["", "", "-", "+"], k=2)
        return rng.choice(
            [
                "{%" + before + " set a = 1 " + after + "%}",
                "{#" + before + " note " + after + "#}",
                "{{" + before + " 'p\r\n' " + after.replace("+", "") + "}}",
            ]
        )

    sources = ["".join(text() + tag() for _ in range(4)) + text() for _ in range(500)]
    assert_agrees(build, [(source, {}) for source in sources])


CONTROL = "<|im_end|>"
PIECES = ["Hi", " ", "\n", "\n\n", "né 🙂", '"q"\\', "<think>", "</think>", "{{ x }}", "\u3000"]


def some_text(rng):
    return "".join(rng.choices([*PIECES, "@" + CONTROL], k=rng.randrange(6)))


def some_value(rng, depth=0):
    values = [some_text(rng), rng.randint(-5, 5), rng.random(), True, False, None]
    if depth < 2:
        values += [[some_value(rng, depth + 1)], {some_text(rng): some_value(rng, depth + 1)}]
    return rng.choice(values)


def some_message(rng, role):
    parts = [{"type": "text", "text": some_text(rng)} for _ in range(rng.randrange(3))]
    wrapped = f"<tool_response>{some_text(rng)}</tool_response>"
    content = rng.choice([some_text(rng), some_text(rng), parts, wrapped, None])
    message = {"role": role, "content": content}
    if role == "assistant" and rng.random() < 0.5:
        message["reasoning_content"] = some_text(rng)
    if role == "assistant" and rng.random() < 0.5:
        message["tool_calls"] = [
            {"function": {"name": "f", "arguments": {key: some_value(rng) for key in "zab"[i:]}}}
            for i in range(rng.randrange(4))
        ]
    return message


def some_conversation(rng):
    roles = ["system"] * rng.randrange(2) + ["user"]
    roles += rng.choices(
        ["user", "assistant", "tool", "system", "critic"], [20, 30, 20, 1, 1], k=rng.randrange(8)
    )
    data = {"messages": [some_message(rng, role) for role in roles]}
    for switch in ("add_generation_prompt", "enable_thinking", "preserve_thinking"):
        if rng.random() < 0.7:
            data[switch] = rng.random() < 0.5
    if rng.random() < 0.5:
        function = {"name": "f", "description": some_text(rng), "parameters": some_value(rng)}
        data["tools"] = [{"type": "function", "function": function}] * rng.randrange(3)
    return data


def test_generated_conversations(build, pocket):
    source = (pocket / "target" / "chat_template.jinja").read_text()
    rng = random.Random(2)
    results = assert_agrees(build, [(source, some_conversation(rng)) for _ in range(400)])
    rendered = [result for result in results if "text" in result]
    assert 200 < len(rendered) < len(results)

    # In the data, and only there, the control token follows an "@".
    for result in rendered:
        text = result["text"].encode()
        from_data = sum(text[a:b].count(CONTROL.encode()) for a, b in result["from_data"])
        assert from_data == result["text"].count("@" + CONTROL)
