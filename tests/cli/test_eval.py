"""`eval` against stored figures, and against `transformers` and NumPy."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

SHORT = "--context", 64, "--windows", 3


@pytest.fixture(scope="module")
def text(pocket):
    return pocket / "reference" / "heldout.txt"


@pytest.fixture(scope="module")
def pair(make_model):
    """A random model and a disturbed copy, each with its folder."""
    reference, reference_path = make_model("llama")
    model, path = make_model("llama")
    with torch.no_grad():
        for weights in model.parameters():
            weights *= 1 + 0.1 * torch.randn_like(weights)
    model.save_pretrained(path)
    return (model, path), (reference, reference_path)


def logprobs(model, windows, scored):
    with torch.no_grad():
        return model(windows).logits[:, -scored - 1 : -1].double().log_softmax(-1).numpy()


def losses(logprobs, windows):
    followed = windows[:, -logprobs.shape[1] :, None].numpy()
    return -np.take_along_axis(logprobs, followed, -1)[..., 0]


def mean(values):
    """Of a row for each window, with its standard error."""
    return values.mean(), values.mean(1).std(ddof=1) / np.sqrt(len(values))


def perplexity(losses):
    value, error = mean(losses)
    return np.exp(value), np.exp(value) * error


def p99(values):
    draws = np.random.default_rng(0).integers(len(values), size=(4000, len(values)))
    resampled = np.quantile(values[draws], 0.99, axis=(1, 2), method="inverted_cdf")
    return np.quantile(values, 0.99, method="inverted_cdf"), resampled.std()


def assert_figure(figure, expected, within, error_within):
    assert figure["value"] == pytest.approx(expected[0], rel=within)
    assert figure["standard_error"] == pytest.approx(expected[1], rel=error_within)


@pytest.mark.parametrize(
    "name, flags, scored", [("second_half", (), 255), ("all_positions", ("--scored", 511), 511)]
)
def test_the_pocket_model_has_its_reference_perplexity(lockstep, folder, text, name, flags, scored):
    stored = json.loads(text.with_name("perplexity.json").read_text())
    report = lockstep.json("eval", folder, "--text", text, "--kv", "f16", *flags)
    assert report["perplexity"]["value"] == pytest.approx(stored[name], abs=0.003)
    assert report["text"] == {
        "tokens": stored["tokens"],
        "context": 512,
        "windows": stored["windows"],
        "scored_tokens": stored["windows"] * scored,
    }
    assert report["reference"] is None and report["comparison"] is None


def test_every_figure_is_that_of_transformers(lockstep, pair, text):
    (model, path), (reference, reference_path) = pair
    flags = "--context", 200, "--scored", 150, "--windows", 12, "--kv", "f16"
    report = lockstep.json("eval", path, "--reference", reference_path, "--text", text, *flags)

    tokens = AutoTokenizer.from_pretrained(path).encode(text.read_text())
    windows = torch.tensor(tokens[: 12 * 200]).view(12, 200)
    p, q = logprobs(reference, windows, 150), logprobs(model, windows, 150)
    divergence = (np.exp(p) * (p - q)).sum(-1)
    excess = losses(q, windows) - losses(p, windows)

    comparison = report["comparison"]
    assert_figure(report["perplexity"], perplexity(losses(q, windows)), 1e-3, 0.01)
    assert_figure(report["reference"]["perplexity"], perplexity(losses(p, windows)), 1e-3, 0.01)
    assert_figure(comparison["perplexity_ratio"], perplexity(excess), 1e-3, 0.01)
    assert_figure(comparison["kl_mean"], mean(divergence), 1e-3, 0.01)
    assert_figure(comparison["kl_p99"], p99(divergence), 3e-3, 0.1)
    assert_figure(comparison["top_token_agreement"], mean(p.argmax(-1) == q.argmax(-1)), 0.01, 0.1)


def test_the_divergence_is_from_the_reference(lockstep, pair, folder, text):
    """A trained and a random model diverge very differently in the two directions."""
    model, path = pair[0]
    report = lockstep.json("eval", path, "--reference", folder, "--text", text, *SHORT)
    tokens = AutoTokenizer.from_pretrained(path).encode(text.read_text())
    windows = torch.tensor(tokens[: 3 * 64]).view(3, 64)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    p, q = logprobs(reference, windows, 31), logprobs(model, windows, 31)
    expected = (np.exp(p) * (p - q)).sum(-1).mean()
    assert report["comparison"]["kl_mean"]["value"] == pytest.approx(expected, rel=0.01)
    assert (np.exp(q) * (q - p)).sum(-1).mean() != pytest.approx(expected, rel=0.1)


def test_a_model_does_not_diverge_from_itself(lockstep, gguf, text):
    done = lockstep("eval", gguf, "--reference", gguf, "--text", text, *SHORT, "--json")
    assert "the same model under the same settings" in done.stderr
    figures = json.loads(done.stdout)["comparison"].values()
    assert [tuple(each.values()) for each in figures] == [(1, 0), (0, 0), (0, 0), (1, 0)]


def test_the_reference_differs_only_as_told(lockstep, folder, gguf, text):
    def compare(model, *flags):
        report = lockstep.json("eval", model, "--text", text, *SHORT, *flags)
        assert 0 < report["comparison"]["kl_mean"]["value"] < 0.2
        return [(side["quant"], side["kv"]) for side in (report, report["reference"])]

    quantised = folder, "--quant", "q8_0", "--kv", "f16"
    assert compare(*quantised, "--reference-kv", "q8") == [("q8_0", "f16"), ("q8_0", "q8")]
    assert compare(*quantised, "--reference-quant", "none") == [("q8_0", "f16"), (None, "f16")]
    assert compare(*quantised, "--reference", folder) == [("q8_0", "f16"), (None, "f16")]
    assert compare(gguf, "--reference", folder) == [(None, "q8"), (None, "q8")]


def test_threads_chunks_and_line_ends_change_nothing(lockstep, gguf, text):
    flags = "eval", gguf, "--reference-kv", "f16", "--context", 300, "--windows", 2
    plain = lockstep.json(*flags, "--text", text)
    windows = b"\xef\xbb\xbf" + text.read_bytes().replace(b"\n", b"\r\n")
    other = lockstep.json(*flags, "--threads", 1, "--prefill-chunk", 64, stdin=windows)
    for field in "perplexity", "comparison", "text":
        assert plain[field] == other[field]


def test_the_table_has_the_figures(lockstep, gguf, text):
    flags = "eval", gguf, "--text", text, "--reference-kv", "f16", "--context", 64, "--windows", 1
    divergence = lockstep.json(*flags)["comparison"]["kl_mean"]
    assert divergence["standard_error"] is None
    table = lockstep.output(*flags)
    assert re.search(rf"KL divergence, mean +{divergence['value']:.7f} +-\n", table)
    assert "take at least 10" in table


def test_a_terminal_shows_progress(terminal, gguf, text):
    session = terminal("eval", gguf, "--text", text, "--reference-kv", "f16", *SHORT)
    for shown in "loading the reference", "loading the model", "top-token agreement":
        session.expect(shown)
    assert session.wait() == 0
    session = terminal("eval", gguf)
    session.expect("give --text FILE")
    assert session.wait() == 2


def test_what_cannot_be_measured(lockstep, gguf, text, tmp_path):
    assert "has 0 tokens, but one window takes 512" in lockstep.error("eval", gguf)
    assert "absent.txt" in lockstep.error("eval", gguf, "--text", "absent.txt")
    assert "only 511" in lockstep.error("eval", gguf, "--scored", 512, code=2)
    assert "at least 4" in lockstep.error("eval", gguf, "--context", 1, code=2)
    assert "--draft" in lockstep.error("eval", gguf, "--draft", "mtp", code=2)
    flags = "eval", gguf, "--text", text, "--reference-kv", "f16", "--quiet"
    assert "set TMPDIR" in lockstep.error(*flags, env={"TMPDIR": tmp_path / "absent"})


def test_a_reference_that_cannot_serve(lockstep, gguf, folder_copy, make_model, text):
    def refusal(reference):
        return lockstep.error("eval", gguf, "--text", text, "--reference", reference, "--quiet")

    assert "the reference cannot be used: no such file" in refusal("absent.gguf")
    assert "2112 tokens, but the model's has 2048" in refusal(
        make_model("llama", vocab_size=2112)[1]
    )

    weights = load_file(folder_copy / "model.safetensors")
    weights["model.language_model.embed_tokens.weight"][2047] = float("nan")
    save_file(weights, folder_copy / "damaged")
    shutil.move(folder_copy / "damaged", folder_copy / "model.safetensors")
    assert "the reference's output is not a finite number" in refusal(folder_copy)

    tokenizer = json.loads((folder_copy / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (folder_copy / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert f'token {ids["b"]} is "b", not "a"' in refusal(folder_copy)
