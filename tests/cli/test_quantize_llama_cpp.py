"""llama.cpp reads what `quantize` writes. Skipped unless `llama-server` is on the PATH."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time

import gguf as gguf_package
import pytest

SERVER = shutil.which("llama-server")
pytestmark = pytest.mark.skipif(SERVER is None, reason="llama-server is not on the PATH")

NEAR_TIE = 0.25  # between log-probabilities; llama.cpp rounds activations to 8 bits
TOKENS = 24


@contextlib.contextmanager
def llama_cpp(model):
    """Serves the model on a socket of its own, and gives a function that posts to it."""
    with tempfile.TemporaryDirectory() as home, open(f"{home}/log", "w+") as log:
        address = f"{home}/llama.sock"
        flags = "--host", address, "--ctx-size", "512", "--parallel", "1", "--threads", "1"
        command = SERVER, "--model", model, *flags, "--no-warmup", "--jinja"
        env = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
        process = subprocess.Popen(command, stdout=log, stderr=log, env=env)

        def post(path, **body):
            with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.settimeout(120)
                connection.sock.connect(address)
                connection.request("POST", path, json.dumps(body))
                return json.load(connection.getresponse())

        try:
            deadline = time.monotonic() + 120
            while True:
                with contextlib.suppress(OSError):
                    if "tokens" in post("/tokenize", content="x"):
                        break
                log.seek(0)
                assert process.poll() is None and time.monotonic() < deadline, log.read()[-2000:]
                time.sleep(0.1)
            yield post
        finally:
            process.kill()
            process.wait()


def assert_same_greedy_text(lockstep, model, questions):
    flags = "--temperature", 0, "--kv", "f16", "--context", 512, "--top-logprobs", 2
    flags += "--think", "off", "--max-tokens", TOKENS
    compared = 0
    with llama_cpp(model) as post:
        for question in questions:
            ours = lockstep.json("run", model, question, *flags)
            prompt = post(
                "/apply-template",
                messages=[{"role": "user", "content": question}],
                chat_template_kwargs={"enable_thinking": False},
            )["prompt"]
            assert post("/tokenize", content=prompt)["tokens"] == ours["prompt_tokens"]
            theirs = post(
                "/completion", prompt=prompt, n_predict=TOKENS, temperature=0, return_tokens=True
            )["tokens"]
            for token, (best, second) in zip(theirs, ours["top_logprobs"], strict=False):
                if token != best["token"]:
                    assert best["logprob"] - second["logprob"] < NEAR_TIE, question
                    break
                compared += 1
            else:
                assert theirs == ours["tokens"]
    assert compared >= 16


@pytest.mark.parametrize("mix", ["q8_0", "iq4_xs", "q4_k_m", "q6_k"])
def test_the_pocket_model(lockstep, quantized, folder, mix):
    questions = "Count from 7 to 21.", "What is 38 + 47?", "What is the capital of Japan?"
    assert_same_greedy_text(lockstep, quantized(folder, mix), questions)


@pytest.mark.parametrize("mix", ["q8_0", "q4_k_m"])
def test_smollm(lockstep, quantized, smollm, mix):
    # Open questions start with a near-tie, which would leave nothing to compare.
    questions = (
        "What is the capital of France?",
        "Repeat this: The quick brown fox jumps over the lazy dog.",
    )
    assert_same_greedy_text(lockstep, quantized(smollm, mix), questions)


@pytest.mark.parametrize("mix", ["iq4_xs", "q4_k_m"])
def test_a_deep_model_gets_the_types_of_llama_quantize(quantized, make_model, tmp_path, mix):
    def types_of(path):
        return {each.name: each.tensor_type for each in gguf_package.GGUFReader(path).tensors}

    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_key_value_heads": 1}
    _, source = make_model("qwen3", num_hidden_layers=17, **sizes)
    theirs = tmp_path / "m.gguf"
    command = "llama-quantize", "--allow-requantize", quantized(source, "q8_0"), theirs, mix, "1"
    subprocess.run(command, check=True, capture_output=True)
    assert types_of(quantized(source, mix)) == types_of(theirs)
