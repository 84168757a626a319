#!/usr/bin/env python3
"""Draw decode speed against lanes, and prefill speed against prompt length, as an SVG.

    lockstep bench model.gguf --prefill 128,512,2048 --lanes 1,4,16 --json > plain.json
    plot_bench.py plain.json drafted.json > speed.svg

Each report's lines are named after its file. Needs only the standard library.
"""

import argparse
import json
import math
import sys
import xml.etree.ElementTree as ET
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

WIDTH, HEIGHT = 480, 300  # of a panel, without its legend
LEFT, RIGHT, TOP, BOTTOM = 64, 456, 40, 256  # of its plot
ROW = 18
COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333"
DASHES = "none", "6 3", "2 3"

Lines = dict[str, dict[int, float]]  # speeds by a line's name and x


@dataclass
class Case:
    source: str
    kind: str
    sizes: dict[str, int]
    speed: float


@dataclass
class Panel:
    kind: str
    size: str
    title: str
    axis: str


PANELS = (
    Panel("decode", "lanes", "Decode, tokens a second of all lanes", "lanes"),
    Panel("prefill", "length", "Prefill, tokens a second", "prompt length, tokens"),
)


def read_report(path: Path, name: str) -> tuple[list[Case], str]:
    """The cases and the device."""
    report = json.loads(path.read_bytes())
    cases = []
    for row in report["results"]:
        sizes = {size: int(row[size]) for size in ("length", "depth", "lanes")}
        speed = float(row["tokens_per_second"])
        if min(sizes["length"], sizes["lanes"]) < 1 or not 0 < speed < math.inf:
            raise ValueError("a length, lane count or speed is not above 0")
        source = f"{name} (forced acceptance)" if row.get("forced") else name
        cases.append(Case(source, row["kind"], sizes, speed))
    return cases, str(report["device"])


def lines_of(panel: Panel, cases: list[Case]) -> Lines:
    """A line's name has the other sizes that tell it from the rest."""
    cases = [case for case in cases if case.kind == panel.kind]
    others = [size for size in ("length", "depth", "lanes") if size != panel.size]
    varied = [size for size in others if len({case.sizes[size] for case in cases}) > 1]
    lines: Lines = defaultdict(dict)
    for case in cases:
        name = ", ".join([case.source, *(f"{size} {case.sizes[size]:,}" for size in varied)])
        lines[name][case.sizes[panel.size]] = case.speed
    return lines


def add(parent: ET.Element, tag: str, text: str | None = None, **attributes: Any) -> ET.Element:
    spelled = {
        name.replace("_", "-"): f"{value:.1f}" if isinstance(value, float) else str(value)
        for name, value in attributes.items()
    }
    element = ET.SubElement(parent, tag, spelled)
    element.text = text and "".join(c if c.isprintable() else "?" for c in text)
    return element


def speed_ticks(most: float) -> list[float]:
    """From 0 to at least `most`, in up to six round steps."""
    power = 10.0 ** math.floor(math.log10(most / 6))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if 6 * power * factor >= most)
    return [step * i for i in range(math.ceil(most / step) + 1)]


def draw_panel(group: ET.Element, panel: Panel, lines: Lines, styles: list[str]) -> None:
    sizes = sorted({size for line in lines.values() for size in line})
    ticks = speed_ticks(max(max(line.values()) for line in lines.values()))

    def x_of(size: int) -> float:
        share = math.log(size / sizes[0], sizes[-1] / sizes[0]) if len(sizes) > 1 else 0.5
        return LEFT + 12 + share * (RIGHT - LEFT - 24)

    def y_of(speed: float) -> float:
        return BOTTOM - speed / ticks[-1] * (BOTTOM - TOP)

    add(group, "text", panel.title, x=LEFT, y=TOP - 16, font_weight="bold", font_size=14)
    for tick in ticks:
        y = y_of(tick)
        add(group, "line", x1=LEFT, x2=RIGHT, y1=y, y2=y, stroke="#ddd" if tick else "#555")
        add(group, "text", f"{tick:,.10g}", x=LEFT - 6, y=y + 4, text_anchor="end")
    free = -math.inf  # where the last label ends
    for size in sizes:
        label, x = f"{size:,}", x_of(size)
        add(group, "line", x1=x, x2=x, y1=BOTTOM, y2=BOTTOM + 4, stroke="#555")
        if x - 4 * len(label) >= free:
            add(group, "text", label, x=x, y=BOTTOM + 18, text_anchor="middle")
            free = x + 4 * len(label)
    axis = f"{panel.axis} (log scale)"
    add(group, "text", axis, x=(LEFT + RIGHT) / 2, y=BOTTOM + 36, text_anchor="middle")

    for row, (name, line) in enumerate(lines.items()):
        dash, colour = divmod(styles.index(name), len(COLOURS))
        pen: dict[str, Any] = {
            "stroke": COLOURS[colour],
            "stroke_width": 2,
            "stroke_dasharray": DASHES[dash % len(DASHES)],
        }
        drawn = add(group, "g", fill=COLOURS[colour])
        points = [(x_of(size), y_of(speed)) for size, speed in sorted(line.items())]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        add(drawn, "polyline", points=path, fill="none", **pen)
        for x, y in points:
            add(drawn, "circle", cx=x, cy=y, r=3)
        y = HEIGHT + ROW * (row + 0.5)
        add(drawn, "line", x1=LEFT, x2=LEFT + 24, y1=y, y2=y, **pen)
        add(drawn, "text", name, x=LEFT + 32, y=y + 4, fill="#222")


def draw(panels: list[tuple[Panel, Lines]], caption: str) -> str:
    height = HEIGHT + ROW * (max(len(lines) for _, lines in panels) + 2)
    width = WIDTH * len(panels)
    svg = ET.Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}")
    add(svg, "rect", width=width, height=height, fill="white")
    page = add(svg, "g", font_family="sans-serif", font_size=12, fill="#222")
    # A line of the same name looks the same in both panels.
    styles = list(dict.fromkeys(name for _, lines in panels for name in lines))
    for i, (panel, lines) in enumerate(panels):
        draw_panel(add(page, "g", transform=f"translate({i * WIDTH})"), panel, lines, styles)
    add(page, "text", caption, x=LEFT, y=height - 12, fill="#666")
    ET.indent(svg)
    return ET.tostring(svg, encoding="unicode")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("reports", nargs="+", type=Path, help="outputs of `lockstep bench --json`")
    paths: list[Path] = parser.parse_args().reports
    distinct = len({path.stem for path in paths}) == len(paths)
    cases: list[Case] = []
    devices = set()
    for path in paths:
        try:
            more, device = read_report(path, path.stem if distinct else str(path))
        except OSError as error:
            sys.exit(f"error: cannot read {path}: {error.strerror}")
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
            cause = f"it has no field {error}" if isinstance(error, KeyError) else error
            sys.exit(f"error: {path} is no report of `lockstep bench MODEL --json`: {cause}")
        cases += more
        devices.add(device)
    panels = [(panel, lines) for panel in PANELS if (lines := lines_of(panel, cases))]
    if not panels:
        sys.exit("error: the reports have no prefill or decode case")
    caption = "; ".join(sorted(devices))
    sys.stdout.buffer.write(f"{draw(panels, caption)}\n".encode())


if __name__ == "__main__":
    main()
