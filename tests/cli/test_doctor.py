"""`doctor`, and what `info` says before it loads. tests/doctor has the routes that are wrong."""

import json
import re

import pytest

NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HOME": "", "PATH": ""}


@pytest.fixture(scope="module")
def report(lockstep):
    return lockstep.json("doctor")


def test_every_route_that_info_lists_passes(lockstep, gguf, report):
    routes = lockstep.json("info", gguf, "--plan-only")["routes"]
    assert report["ok"] and report["free_bytes"] > 0
    assert [(route["name"], route["result"]) for route in report["routes"]] == [
        ("portable", "passed"),
        *((route["name"], "passed" if route["usable"] else "unused") for route in routes),
    ]
    for route in report["routes"]:
        assert (route["difference"] or 0) <= (route["tolerance"] or 0) / 2


def test_the_lack_of_a_gpu_fails_only_where_one_is_asked_for(lockstep, gguf):
    routes = lockstep.json("info", gguf, "--plan-only", env=NO_GPU)["routes"]
    flags = "--disable-route", ",".join(route["name"] for route in routes)
    text = lockstep.output("doctor", *flags, env=NO_GPU)
    assert re.search(r"^no GPU +\w", text, re.MULTILINE) and "\nadvice" in text
    assert text.count("unused") == len(routes)

    done = lockstep("doctor", *flags, "--device", "cuda", "--json", env=NO_GPU)
    asked = json.loads(done.stdout)
    assert (done.returncode, asked["ok"], asked["gpu"]) == (1, False, None)
    assert done.stderr == f"error: cannot use CUDA: {asked['gpu_obstacle']}\n"
    assert asked["advice"][0] in text
    assert lockstep.json("doctor", *flags, "--device", "cpu", env=NO_GPU)["advice"] == []


def test_doctor_refuses_what_it_does_not_know(lockstep):
    assert "model.gguf" in lockstep.error("doctor", "model.gguf", code=2)
    assert "no route 'warp'" in lockstep.error("doctor", "--disable-route", "warp")


def test_the_fit_is_that_of_the_loaded_plan(lockstep, gguf):
    info = "info", gguf, "--device", "cpu", "--threads", 1, "--device-memory", "100MB"
    loaded, planned = lockstep.json(*info), lockstep.json(*info, "--plan-only")
    fit = planned["fit"]
    assert fit == loaded["fit"] and "ops" not in planned and "plan" not in planned
    assert (fit["fits"], fit["available_bytes"], fit["advice"]) == (True, 100e6, None)
    assert fit["needed_bytes"] == loaded["plan"]["total_bytes"]
    assert fit["context"] == loaded["plan"]["context"] <= fit["longest_context"]
    assert re.match(f"fits +yes: a context of {fit['context']} ", lockstep.output(*info))

    longest = fit["longest_context"]
    assert lockstep.json(*info, "--context", longest)["plan"]["context"] == longest
    assert "does not fit" in lockstep.error("run", *info[1:], "--context", longest + 1, "Hi")
    done = lockstep(*info, "--context", longest + 1)
    assert done.returncode == 1 and re.match("fits +no: ", done.stdout)
    assert f"use --context {longest} or less" in done.stderr


def test_a_model_that_does_not_fit_is_still_described(lockstep, gguf):
    done = lockstep("info", gguf, "--device-memory", "1MB", "--json")
    info = json.loads(done.stdout)
    fit = info["fit"]
    assert (done.returncode, fit["fits"], fit["longest_context"]) == (1, False, 0)
    assert fit["needed_bytes"] > info["file_bytes"] > fit["available_bytes"]
    assert "smaller model" in fit["advice"] and fit["advice"] in done.stderr
    assert info["architecture"] == "qwen35"
    size = f"{fit['needed_bytes'] // 1000 + 1}KB"
    enough = lockstep.json("info", gguf, "--device-memory", size, "--plan-only")
    assert enough["fit"]["context"] == fit["context"]
