import json
import re
import resource
import signal

import pytest

SHAPES = "auto width", "chain of 8", "tree of 8+4"
CACHES = "device cache", "disk cache", "host cache"
PLAIN = ["batched", "prefill chunk 64"]


@pytest.fixture(scope="module")
def verify(gguf):
    return "verify", gguf, "--max-tokens", 24, "--threads", 1


def names(report):
    return [check["name"] for check in report["checks"]]


def test_every_check_passes(lockstep, verify, pocket, tmp_path):
    report = lockstep.json(*verify, "--draft", pocket / "dflash2", env={"TMPDIR": str(tmp_path)})
    assert not list(tmp_path.iterdir())
    drafting = [
        f"{name}, {way}" for name in ("lookup", "MTP", "DFlash2") for way in SHAPES + CACHES
    ]
    assert names(report) == PLAIN + drafting
    assert report["same"] and len(report["requests"]) == 6
    for check in report["checks"]:
        assert check["same"] and check["difference"] is None
        if check["name"] in PLAIN:
            assert (check["drafted_tokens"], check["weak"]) == (0, False)
        elif cache := check["cache"]:
            assert cache["tier"] in check["name"] and cache["hits"] == cache["expected_hits"] == 4
            assert cache["reused_tokens"] >= 14 * 64 and check["drafted_tokens"] > 0
        elif "auto" not in check["name"]:
            assert 0 < check["accepted_tokens"] < check["drafted_tokens"] and not check["weak"]
    chain, tree = report["checks"][-5:-3]
    assert tree["drafted_tokens"] > chain["drafted_tokens"]


def test_a_cache_that_serves_nothing_fails_it(lockstep, verify):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    done = lockstep(*verify, "--draft", "off", preexec_fn=limit_files)
    assert done.returncode == 1 and "too few requests" in done.stderr
    assert re.search(r"device cache +same, 4 of 4 hits", done.stdout)
    assert re.search(r"disk cache +same, ONLY 0 of 4 hits", done.stdout)


def test_wrong_tokens_fail_it(lockstep, verify):
    forced = *verify, "--draft", "mtp", "--force-accepted", 3, "--cache", "off"
    done = lockstep(*forced, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["same"]) == (1, False) and "differs" in done.stderr
    batched, _, _, chain, *_ = report["checks"]
    found = chain["difference"]
    assert batched["same"] and not chain["same"] and found["expected"] != found["actual"]

    done = lockstep(*forced)
    request = f"request {found['request']} ({report['requests'][found['request']]})"
    values = f"the {found['field']} is {found['actual']}, not {found['expected']}"
    assert done.returncode == 1 and re.search(r"MTP, chain of 8 +DIFFERENT", done.stdout)
    assert f"{request}, position {found['position']}: {values}" in done.stdout


def test_a_drafter_with_nothing_accepted_is_a_weak_check(lockstep, verify):
    text = lockstep.output(*verify, "--draft", "lookup", "--draft-width", 1, "--cache", "off")
    assert re.search(
        r"lookup, chain of 1 +same, 0 of 0 drafts accepted, so this check is weak", text
    )
    assert "MTP" not in text


def test_random_weights_and_a_prompt_file(lockstep, make_model, tmp_path):
    (path := tmp_path / "prompt.txt").write_bytes(b"\xef\xbb\xbfone two\r\n" + b"one two\r\n" * 30)
    asked = "verify", make_model("llama")[1], "--prompt-file", path
    report = lockstep.json(*asked, "--raw")
    assert report["requests"] == ["prompt file, greedy", "prompt file, seeded"] and report["same"]
    assert names(report) == PLAIN + [f"lookup, {shape}" for shape in SHAPES + CACHES]
    assert names(lockstep.json(*asked, "--draft", "off", "--cache", "off")) == PLAIN

    assert "MTP" in lockstep.error(*asked, "--draft", "mtp")
    assert "need a context of" in lockstep.error(*asked, "--context", 50, code=2)
    path.write_text("\n")
    assert "is empty" in lockstep.error(*asked, code=2)
