"""Mixtures of experts and Flash-Next, as `transformers` makes and runs them."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import safetensors.torch
from support import family

each_family = pytest.mark.parametrize("name", family.FAMILIES)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("family")
    family.write_family(folder)
    return folder


def test_every_layer_and_the_logits(build, models, tmp_path):
    subprocess.run(
        [
            build / "test_engine",
            "--gtest_filter=FamilyReference*",
            f"--gtest_output=json:{tmp_path / 'report.json'}",
        ],
        env=os.environ | {"TEST_FAMILY": str(models)},
        check=True,
    )
    (suite,) = json.loads((tmp_path / "report.json").read_text())["testsuites"]
    on_the_cpu = [test["result"] for test in suite["testsuite"] if "/cpu" in test["name"]]
    assert on_the_cpu == ["COMPLETED"] * 4


@each_family
def test_verify_passes_with_lookup_drafts_and_the_cache(lockstep, models, name, tmp_path):
    # A head of six tokens, so that replies repeat themselves and lookup has something to propose.
    folder = shutil.copytree(models / name, tmp_path / name)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    head = tensors["lm_head.weight"]
    head[:3] *= 50
    head[3:6], head[6:] = -head[:3], 0
    safetensors.torch.save_file(tensors, folder / "model.safetensors")

    flags = "--draft", "lookup", "--max-tokens", 48, "--threads", 1
    report = lockstep.json("verify", folder, *flags)
    assert report["same"]
    chain = next(check for check in report["checks"] if "chain" in check["name"])
    assert 0 < chain["accepted_tokens"] < chain["drafted_tokens"]
    hits = [check["cache"]["hits"] for check in report["checks"] if check.get("cache")]
    assert hits == [4, 4, 4]


@each_family
def test_a_gguf_file_answers_as_its_folder_does(lockstep, models, quantized, name):
    def logprobs(*model):
        prompt = "The capital of France is Paris. " * 12
        flags = "--raw", "--temperature", 0, "--max-tokens", 8, "--top-logprobs", 5
        reply = lockstep.json("run", *model, prompt, *flags)
        assert len(reply["prompt_tokens"]) > 64
        return {entry["token"]: entry["logprob"] for entry in reply["top_logprobs"][0]}

    wanted, got = logprobs(models / name), logprobs(quantized(models / name, "q8_0"))
    both = sorted(wanted.keys() & got.keys())
    assert len(both) >= 4
    assert np.allclose([got[token] for token in both], [wanted[token] for token in both], atol=0.2)


def test_flash_next_has_no_mtp_drafts(lockstep, models):
    error = lockstep.error("run", models / "qwen4_exp", "Hi", "--draft", "mtp")
    assert "hyper-connections" in error and "--draft lookup" in error


@pytest.mark.parametrize(
    "change, named",
    [
        ({"num_experts_per_tok": 9}, "expert_used_count"),
        ({"indexer_budget": 30}, "top_k"),
        ({"indexer_compress_ratio": 8}, "compress_ratios"),
        ({"hc_lowrank": 16}, "output_hc_down"),
        ({"ngram_size": 5, "heads_per_ngram": 1}, "ngram_size"),
    ],
)
def test_settings_that_do_not_fit_are_named(lockstep, models, tmp_path, change, named):
    folder = shutil.copytree(models / "qwen4_exp", tmp_path / "model")
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert named in lockstep.error("info", folder)
