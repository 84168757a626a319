import json
import subprocess
import sys
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest

TOOL = Path(__file__).resolve().parents[2] / "tools" / "plot_bench.py"


def plot(*paths):
    return subprocess.run([sys.executable, TOOL, *paths], capture_output=True, text=True)


def write(path, *rows, **more):
    names = "kind", "length", "depth", "lanes", "tokens_per_second"
    results = [dict(zip(names, row, strict=True)) | more for row in rows]
    path.write_text(json.dumps({"device": "a card", "results": results}))
    return path


def read_back(svg):
    """For each panel and line, the points as a reader would take them from the axes' labels."""
    panels = []
    for panel in ET.fromstring(svg).iterfind(".//{*}g[@transform]"):
        *labels, _ = panel.findall("{*}text[@text-anchor='middle']")
        sizes = {label.get("x"): label.text for label in labels}
        top = float(panel.findall("{*}text[@text-anchor='end']")[-1].text.replace(",", ""))
        grid = [float(line.get("y1")) for line in panel.findall("{*}line")]
        low, high = max(grid), min(grid)
        panels.append(
            {
                line.findtext("{*}text"): {
                    sizes[dot.get("cx")]: top * (low - float(dot.get("cy"))) / (low - high)
                    for dot in line.findall("{*}circle")
                }
                for line in panel.findall("{*}g")
            }
        )
    return panels


def test_points_lie_where_the_axes_say(tmp_path):
    plain = write(
        tmp_path / "plain.json",
        ("decode", 128, 0, 16, 1650),
        ("decode", 128, 0, 1, 160),
        ("prefill", 512, 0, 1, 9000),
        ("prefill", 8192, 0, 1, 10500),
        ("prefill", 512, 4096, 1, 7000),
    )
    forced = write(tmp_path / "<b>&é.json", ("decode", 128, 0, 4, 900), forced=True)
    svg = plot(plain, forced).stdout
    assert read_back(svg) == [
        {
            "plain": pytest.approx({"1": 160, "16": 1650}, abs=1),
            "<b>&é (forced acceptance)": pytest.approx({"4": 900}, abs=1),
        },
        {
            "plain, depth 0": pytest.approx({"512": 9000, "8,192": 10500}, abs=5),
            "plain, depth 4,096": pytest.approx({"512": 7000}, abs=5),
        },
    ]
    assert "a card" in svg


def test_a_real_report(lockstep, gguf, tmp_path):
    report = lockstep.json("bench", gguf, "--prefill", 0, "--decode", 2, "--repeat", 1)
    (path := tmp_path / "pocket.json").write_text(json.dumps(report))
    speed = report["results"][0]["tokens_per_second"]
    assert read_back(plot(path).stdout) == [{"pocket": pytest.approx({"1": speed}, rel=0.001)}]


def test_what_is_no_report(tmp_path):
    (tmp_path / "table").write_text("kind  length")
    (tmp_path / "info").write_text("{}")
    for path, cause in [
        (tmp_path / "absent", "cannot read"),
        (tmp_path / "table", "is no report"),
        (tmp_path / "info", "no field 'results'"),
        (write(tmp_path / "zero", ("decode", 8, 0, 0, 1)), "not above 0"),
        (write(tmp_path / "turns"), "no prefill or decode case"),
    ]:
        done = plot(path)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
        assert cause in done.stderr
