"""Drafters through `run`, `info` and `bench`."""

import json
import re
import shutil

import pytest

COUNT = "Count from 7 to 21."
GREEDY = "--temperature", 0
SEEDED = "--temperature", 1, "--seed", 5, "--presence-penalty", 0.5, "--repetition-penalty", 1.1
DRAFTERS = "lookup", "mtp", "dflash1", "dflash2"


@pytest.fixture(scope="module")
def draft(pocket):
    return lambda name: ("--draft", pocket / name if name.startswith("dflash") else name)


@pytest.fixture(scope="module")
def run(lockstep, gguf):
    def reply(*flags):
        asked = COUNT, "--think", "on", "--top-logprobs", 2, "--context", 256, "--threads", 1
        return lockstep.json("run", gguf, *asked, *flags)

    return reply


@pytest.fixture(scope="module")
def drafter_of(lockstep, gguf):
    def describe(*flags, model=gguf, **options):
        return lockstep.json("info", model, "--context", 64, *flags, **options)["drafter"]

    return describe


def said(reply):
    fields = "tokens", "logprobs", "top_logprobs", "text", "reasoning", "finish_reason"
    return [reply[field] for field in fields]


def check_counts(reply):
    """A round gives its accepted guesses and one token more, unless the reply ends at a guess."""
    assert 0 < reply["accepted_tokens"] <= reply["drafted_tokens"]
    assert reply["rounds"] + reply["accepted_tokens"] - len(reply["tokens"]) in (-1, 0)


@pytest.mark.parametrize("sampling", [GREEDY, SEEDED], ids=["greedy", "seeded"])
def test_every_drafter_gives_the_same_reply(run, draft, sampling):
    plain = run(*sampling, *draft("off"))
    assert (plain["drafted_tokens"], plain["rounds"]) == (0, len(plain["tokens"]) - 1)
    for name in DRAFTERS:
        assert said(run(*sampling, *draft(name))) == said(plain), name
        for branches in 0, 3:
            reply = run(*sampling, *draft(name), "--draft-width", 6, "--draft-branches", branches)
            assert said(reply) == said(plain), (name, branches)
            assert reply["drafted_tokens"] <= (5 + branches) * reply["rounds"]
            check_counts(reply)


def test_a_reply_may_end_inside_a_block(run, draft):
    limits = [("--max-tokens", tokens) for tokens in range(9, 13)]
    for limit in *limits, ("--stop", ", 11"), ("--stop", "12, 1"), ("--context", 40):
        plain = run(*GREEDY, *limit, *draft("off"))
        reply = run(*GREEDY, *limit, *draft("dflash2"), "--draft-width", 8)
        assert said(reply) == said(plain), limit
        check_counts(reply)


def test_the_log_names_the_drafter_and_counts_its_guesses(lockstep, gguf, pocket, draft):
    done = lockstep("run", gguf, COUNT, *GREEDY, *draft("dflash2"), "--draft-width", 4, "--json")
    reply = json.loads(done.stdout)
    start, summary = done.stderr.splitlines()
    assert f"drafter: DFlash2 from {pocket / 'dflash2'}, width 4, " in start
    assert f"({reply['accepted_tokens']} of {reply['drafted_tokens']} drafts accepted)" in summary


def test_what_the_settings_come_to(drafter_of, make_model, tmp_path):
    def chosen(*flags, **options):
        drafter = drafter_of(*flags, **options)
        return tuple(drafter[key] for key in ("name", "width", "branches", "lookup"))

    assert chosen() == ("MTP", "auto", 0, True)
    assert chosen("--draft", "MTP", "--draft-width", 4) == ("MTP", 4, 0, False)
    assert chosen("--draft-width", 4, "--draft-lookup", "ON") == ("MTP", 4, 0, True)
    assert chosen("--draft-width", "Auto", "--draft-branches", 2) == ("MTP", "auto", 0, True)
    assert chosen(env={"LOCKSTEP_DRAFT": "Off"}) == ("off", "auto", 0, False)
    (config := tmp_path / "a.toml").write_text('draft = "Lookup"\ndraft_width = 5\n')
    assert chosen("--config", config, "--draft-branches", 2) == ("lookup", 5, 2, True)
    config.write_text("draft = false\n")
    assert chosen("--config", config)[0] == "off"
    headless = make_model("llama")[1]
    assert chosen(model=headless)[0] == "lookup"
    assert chosen("--draft-lookup", "off", model=headless)[0] == "off"


def test_info_shows_the_drafters_memory_and_routes(lockstep, gguf, draft):
    plain = lockstep.json("info", gguf, "--context", 64, *draft("off"))
    assert plain["drafter"]["ops"] == []
    for name in "mtp", "dflash2":
        info = lockstep.json("info", gguf, "--context", 64, *draft(name))
        for part in "weight_bytes", "kv_bytes":
            assert info["drafter"][part] == info["plan"][part] - plain["plan"][part]
        assert info["drafter"]["state_bytes"] + info["drafter"]["kv_bytes"] > 0
        _, text = lockstep.output("info", gguf, "--context", 64, *draft(name)).split("drafter's op")
        assert info["drafter"]["ops"] and all(op["op"] in text for op in info["drafter"]["ops"])


def test_a_drafter_in_16_bits_is_quantised(drafter_of, draft):
    def size(*flags):
        return drafter_of(*draft("dflash2"), *flags)["weight_bytes"]

    assert size("--draft-quant", "IQ4_XS") < size() < size("--draft-quant", "none")
    assert size() == size("--draft-quant", "q8_0")


@pytest.mark.parametrize(
    "flags, code, message",
    [
        (("--draft", "mpt"), 1, "mtp, lookup, off or a drafter: no such file or folder: 'mpt'"),
        (("--draft", "Acme/Drafter"), 1, "HF_HUB_OFFLINE"),
        (("--draft", ""), 2, "--draft must be auto, mtp"),
        (("--draft-width", 0), 2, "must be auto or a whole number from 1 to 16"),
        (("--draft-width", 17), 2, "must be auto or a whole number from 1 to 16"),
        (("--draft-width", 14, "--draft-branches", 3), 2, "make 17 rows"),
        (("--draft-quant", "q4_0"), 2, "must be one of q8_0|iq4_xs|none"),
        (("--force-accepted", 2), 2, "--force-accepted"),
    ],
)
def test_bad_settings_are_refused(lockstep, gguf, flags, code, message):
    assert message in lockstep.error("run", gguf, COUNT, *flags, code=code)


def test_a_drafter_that_does_not_fit_is_refused(lockstep, gguf, pocket, make_model, tmp_path):
    other = make_model("llama")[1]
    assert "MTP" in lockstep.error("run", other, COUNT, "--draft", "mtp")
    assert "drafter" in lockstep.error("run", other, COUNT, "--draft", pocket / "dflash2")
    assert "drafter" in lockstep.error("run", gguf, COUNT, "--draft", other)
    assert "drafter" in lockstep.error("run", pocket / "dflash2", COUNT)
    cut = shutil.copytree(pocket / "dflash2", tmp_path / "cut", copy_function=shutil.copyfile)
    weights = cut / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "truncated" in lockstep.error("run", gguf, COUNT, "--draft", cut)


@pytest.fixture(scope="module")
def bench(gguf):
    return "bench", gguf, "--prefill", 0, "--decode", 24, "--repeat", 2, "--threads", 1


def test_bench_drafts_only_when_asked_and_draws_the_same_tokens(lockstep, bench, draft):
    plain = lockstep.json(*bench, "--lanes", 3)
    drafting = lockstep.json(*bench, "--lanes", 3, *draft("mtp"))
    assert (plain["drafter"]["name"], drafting["drafter"]["name"]) == ("off", "MTP")
    (without,), (result,) = plain["results"], drafting["results"]
    assert without["round"] is None and result["digest"] == without["digest"]
    assert drafting["forced_accepted"] is None and not result["forced"]
    # Both are quotients, whose last bits may differ when every draft was accepted.
    assert 1 <= round(result["round"]["tokens"], 9) <= round(1 + result["round"]["drafted"], 9)


def test_bench_labels_forced_rounds_and_their_phases_add_up(lockstep, bench, draft):
    forced = *bench, *draft("dflash2"), "--draft-width", 8, "--force-accepted", 7
    report = lockstep.json(*forced, "--lanes", "1,3", "--depth", 300)
    assert report["forced_accepted"] == 7 and len(report["results"]) == 2
    for result in report["results"]:
        mean = result["round"]
        assert result["forced"] and result["digest"] is None
        assert (mean["drafted"], mean["tokens"]) == (7, 8)
        phases = [mean[f"{phase}_ms"] for phase in ("draft", "verify", "commit", "host")]
        assert min(phases) > 0 and sum(phases) == pytest.approx(mean["ms"])
        assert result["tokens_per_second"] == pytest.approx(result["lanes"] * 8000 / mean["ms"])

    text = lockstep.output(*forced)
    assert "forced to 7" in text and re.search(r"forced tok/s +ms/round +draft +verify", text)
    assert "needs a drafter" in lockstep.error(*bench, "--force-accepted", 2, code=2)
