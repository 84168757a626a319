"""The whole program against `transformers` in FP32."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

EXACT = "--temperature", 0, "--kv", "f16", "--context", 512
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def reference_logprobs(model, reply):
    """A row for each token of the reply, given all that came before it."""
    with torch.no_grad():
        logits = model(torch.tensor([reply["prompt_tokens"] + reply["tokens"][:-1]])).logits
    return logits[0, len(reply["prompt_tokens"]) - 1 :].log_softmax(-1)


def assert_greedy(expected, reply):
    """Every token is the reference's own, but for near-ties."""
    best = expected.topk(2)
    sure = best.values[:, 0] - best.values[:, 1] >= 0.1
    assert sure.sum() > len(sure) / 2
    assert torch.tensor(reply["tokens"])[sure].tolist() == best.indices[sure, 0].tolist()


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("llama", {"max_shard_size": "500KB"}),
        ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 128}),
    ],
    ids=["llama in shards", "llama3 rope", "qwen2", "qwen3"],
)
def test_random_models(lockstep, make_model, cases, kind, settings):
    model, path = make_model(kind, **settings)
    assert (len(list(path.glob("*.safetensors"))) > 1) == ("max_shard_size" in settings)
    prompt = cases["recall_long"]["messages"][0]["content"][:600]
    flags = "--raw", "--max-tokens", 24, "--top-logprobs", 20, *EXACT
    reply = lockstep.json("run", path, prompt, *flags)
    assert len(reply["prompt_tokens"]) > 128 and len(reply["tokens"]) == 24

    expected = reference_logprobs(model, reply)
    assert_greedy(expected, reply)
    for row, top in zip(expected, reply["top_logprobs"], strict=True):
        wanted = row[[entry["token"] for entry in top]].tolist()
        assert [entry["logprob"] for entry in top] == pytest.approx(wanted, abs=0.05)


@pytest.fixture(scope="module")
def smollm_reference(smollm):
    model = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(smollm)


@pytest.mark.parametrize(
    "system, user",
    [
        (None, "Why is the sky blue?"),
        ("Answer with code.", "Sum 1234 and 56 in Python,\n\tthen print “déjà vu” 🙂\n"),
    ],
    ids=["prose", "code"],
)
def test_smollm(lockstep, smollm, smollm_reference, system, user):
    model, tokenizer = smollm_reference
    flags = ("--system", system) if system else ()
    reply = lockstep.json("run", smollm, user, "--max-tokens", 40, *flags, *EXACT)

    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": user})
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
    assert reply["prompt_tokens"] == prompt["input_ids"]
    assert reply["text"] == tokenizer.decode(reply["tokens"], skip_special_tokens=True)

    expected = reference_logprobs(model, reply)
    assert_greedy(expected, reply)
    wanted = expected[range(len(expected)), reply["tokens"]].tolist()
    assert reply["logprobs"] == pytest.approx(wanted, abs=0.05)


@pytest.mark.parametrize("quant", ["q8_0", "iq4_xs"])
def test_smollm_answers_when_quantised(lockstep, smollm, quant):
    flags = "--quant", quant, "--temperature", 0, "--max-tokens", 16
    assert "Paris" in lockstep.output("run", smollm, "What is the capital of France?", *flags)
