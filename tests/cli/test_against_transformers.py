"""The whole program against `transformers` in FP32."""

import json

import gguf as gguf_package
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
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
TUNED_YARN = YARN | {"beta_fast": 4.0, "beta_slow": 0.25, "attention_factor": 1.3}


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


def assert_continues_as(model, lockstep, path, cases):
    prompt = cases["recall_long"]["messages"][0]["content"][:600]
    flags = "--raw", "--max-tokens", 24, "--top-logprobs", 20, *EXACT
    reply = lockstep.json("run", path, prompt, *flags)
    assert len(reply["prompt_tokens"]) > 128 and len(reply["tokens"]) == 24

    expected = reference_logprobs(model, reply)
    assert_greedy(expected, reply)
    for row, top in zip(expected, reply["top_logprobs"], strict=True):
        wanted = row[[entry["token"] for entry in top]].tolist()
        assert [entry["logprob"] for entry in top] == pytest.approx(wanted, abs=0.05)


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("llama", {"max_shard_size": "500KB"}),
        ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 128}),
        ("qwen2", {"rope_parameters": dict(YARN), "max_position_embeddings": 128}),
        ("llama", {"rope_parameters": dict(TUNED_YARN), "max_position_embeddings": 512}),
    ],
    ids=["llama in shards", "llama3 rope", "qwen2", "qwen3", "yarn", "tuned yarn"],
)
def test_random_models(lockstep, make_model, cases, kind, settings):
    model, path = make_model(kind, **settings)
    assert (len(list(path.glob("*.safetensors"))) > 1) == ("max_shard_size" in settings)
    assert_continues_as(model, lockstep, path, cases)


def test_yarn_in_a_hybrid_as_qwen_says_to_turn_it_on(lockstep, folder_copy, cases):
    config = json.loads((folder_copy / "config.json").read_text())
    config["text_config"]["rope_parameters"] |= YARN | {"original_max_position_embeddings": 262144}
    (folder_copy / "config.json").write_text(json.dumps(config))
    assert lockstep.json("info", folder_copy, "--context", 64)["sizes"]["context"] == 4 * 262144
    model = AutoModelForCausalLM.from_pretrained(folder_copy, dtype=torch.float32)
    assert_continues_as(model, lockstep, folder_copy, cases)


@pytest.mark.parametrize("rope", [YARN, TUNED_YARN], ids=["yarn", "tuned yarn"])
def test_yarn_from_the_keys_of_llama_cpp(lockstep, make_model, gguf, cases, tmp_path, rope):
    model, _ = make_model("qwen3", rope_parameters=dict(rope), max_position_embeddings=128)
    config = model.config
    writer = gguf_package.GGUFWriter(tmp_path / "m.gguf", "qwen3")
    for key, field in gguf_package.GGUFReader(gguf).fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), *field.types)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_scaling_type(gguf_package.RopeScalingType.YARN)
    for key, add in {
        "factor": writer.add_rope_scaling_factor,
        "original_max_position_embeddings": writer.add_rope_scaling_orig_ctx_len,
        "attention_factor": writer.add_rope_scaling_yarn_attn_factor,
        "beta_fast": writer.add_rope_scaling_yarn_beta_fast,
        "beta_slow": writer.add_rope_scaling_yarn_beta_slow,
    }.items():
        if key in rope:
            add(rope[key])
    names = gguf_package.get_tensor_name_map(gguf_package.MODEL_ARCH.QWEN3, 2)
    for name, weights in model.state_dict().items():
        writer.add_tensor(names.get_name(name, [".weight"]), weights.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert_continues_as(model, lockstep, tmp_path / "m.gguf", cases)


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
