"""Markdown for the web page: what models ordinarily write, and what might hurt."""

ORDINARY = [
    "One line\nand the next.\n\nA hard  \nbreak, and another\\\none.",
    "# One\n## Two ##\ntext\n###### Six\n####### seven\n#tag\n\nUnder\n===\nlined\n---",
    "*a* **b** ***c*** _d_ __e__ ~~f~~ **g *h* i** *j **k** l* **m:** n*o*p **(q)**, *r**s**t*",
    "snake_case_name, 2 * 3 * 4, a ~ b, **open, \\*plain\\*, C:\\dir, 5 < 6 &amp; &#65;&#x42; AT&T",
    "`a` ``b ` c`` `` `d` `` `*e*` **`f`** `<g>` `open",
    '[a](https://a.test/x?y=1&z=2) [**b** `c`](http://b.test/p_(q) "t") <https://c.test/> [1] [d]',
    "[https://a.test/](https://a.test/), *[e](mailto:e@a.test)* and [a [b] c](https://a.test/)",
    "- a\n- b\n  - c\n    - d\n  - e\n- f\n\nafter",
    "1. a\n2. b\n   - c\n   - d\n3. e\nlazy\n\n7) f\n8) g",
    "Steps:\n1. **a**\n\n   more\n\n2. b\n\n10. c\n    - d",
    "* a\n\t* b\n+ c\n-\n- d\n\nIn\n1984. no list",
    "- a\n  - b\n\n  - c\n- d\n\n***\n- - -\n___",
    "1. Run:\n   ```sh\n   make\n\n     all\n   ```\n2. Done",
    "```python\ndef f():\n\treturn '*a*' < 1\n```\ntext\n~~~\n```\n~~~\n````\n```\nb\n```\n````",
    "text\n\n    code\n\n      more\n\nback\n\n```js\nunclosed",
    "> a\nlazy\n>\n> > b\n>\n> - c\n> - d\n>\n> ```\n> e\n> ```\n\n> f\n# g",
    "- > a\n  >\n- # b\n- - c",
    "Sizes:\n| a | b | c |\n|:--|:-:|--:|\n| *1* | `x \\| y` | 3 |\n| | 5 | 6 | 7 |\n\nafter",
    "a | b\n--- | ---\n1 | 2\n# end\n\na | b\nno | table",
    "- a\n\n  | b |\n  |---|\n  | c |\n- d",
    "<b>bold</b> <!-- c -->\n\n<div>\n*a*\n</div>",
    "日本語の**太字**と 😀 *é*\r\n\r\n- a\r\n- b\r\n",
]

# BAIT stands for an address on the test's own server.
HOSTILE = """<script>window.ran = 1</script>
<img src="BAIT" onerror="window.ran = 1"> <svg onload="window.ran = 1"> <iframe src="BAIT"></iframe>
<link rel="stylesheet" href="BAIT"> <style>@import "BAIT";</style>
<meta http-equiv="refresh" content="0; url=BAIT"> &lt;script&gt;window.ran = 1&lt;/script&gt;

![picture](BAIT) [good](BAIT) [a](javascript:window.ran=1) [b](JaVaScRiPt:window.ran=1)
[c](&#106;avascript:window.ran=1) [d](data:text/html,x) [e](/bait) [f](<BAIT" onclick="ran=1>)
<javascript:window.ran=1> ![g](data:image/png;base64,AAAA)

```"><img/src=BAIT>
</code></pre><img src="BAIT">
```

| <img src="BAIT"> |
|---|
| <script>window.ran = 1</script> |
"""

# Each would take minutes, or overflow the stack, if work were quadratic or nesting unbounded.
N = 100_000
COSTLY = [
    *(piece * N for piece in [">", "+ ", "[", "[a](", "[](\\)", "*a_ ", "a** ", "<http://", "a\n"]),
    "*a " * N + "a* " * N,
    "*" * N + "a" + "*" * N,
    "# a" + " " * N + "#b\n[a](" + " " * N + "b",
    "".join("`" * length + "a" for length in range(1, 1000)),
    "a|" * N + "\n" + "-|" * N + "\n" + "a\n" * 1000,
]
