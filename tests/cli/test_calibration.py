"""Calibration's statistics against forward hooks in `transformers`, in FP32."""

import copy
import json
import subprocess
from collections import defaultdict

import gguf
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer


@pytest.fixture(scope="module")
def calibrate(build):
    def run(path, tokens, *settings):
        command = [build / "probe_engine", path, *map(str, settings)]
        done = subprocess.run(command, input=json.dumps(tokens), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return {name: torch.tensor(means) for name, means in json.loads(done.stdout).items()}

    return run


@pytest.fixture(scope="module")
def tokens(pocket, folder):
    text = (pocket / "reference" / "heldout.txt").read_text()
    return AutoTokenizer.from_pretrained(folder).encode(text[:8000])


class Hooks:
    """Collects the inputs of linear modules, under the names that `gguf` gives their weights."""

    def __init__(self, architecture):
        self.names = gguf.get_tensor_name_map(architecture, 8)
        self.inputs = defaultdict(list)

    def watch(self, module, prefix=""):
        for path, part in module.named_modules(prefix=prefix):
            if isinstance(part, torch.nn.Linear):
                self.watch_linear(part, self.names.get_name(path) + ".weight")

    def watch_linear(self, linear, name):
        linear.register_forward_pre_hook(lambda _, x: self.inputs[name].append(x[0][0]))

    def mean_squares(self):
        return {name: torch.cat(rows).square().mean(0) for name, rows in self.inputs.items()}


def assert_same(got, expected):
    assert sorted(got) == sorted(expected)
    for name, means in expected.items():
        torch.testing.assert_close(
            got[name], means, rtol=0.005, atol=0, msg=lambda text, name=name: f"{name}: {text}"
        )


class MtpHead(torch.nn.Module):
    """`transformers` ignores the head's weights, but has the modules that it is made of."""

    def __init__(self, target, folder):
        super().__init__()
        config = copy.deepcopy(target.config)
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        self.stack = type(target)(config).eval()
        self.pre_fc_norm_embedding = copy.deepcopy(target.norm)
        self.pre_fc_norm_hidden = copy.deepcopy(target.norm)
        self.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.stack.embed_tokens = None
        stored = load_file(folder / "model.safetensors")
        self.load_state_dict(
            {
                name: stored["mtp." + name.removeprefix("stack.")].float()
                for name in self.state_dict()
            }
        )

    def forward(self, embeddings, states):
        pair = self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(states)
        return self.stack(inputs_embeds=self.fc(torch.cat(pair, -1)), use_cache=False)


@torch.no_grad()
def test_a_hybrid_and_its_mtp_head(calibrate, folder, tokens):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    mtp = MtpHead(model.model, folder)
    hooks = Hooks(gguf.MODEL_ARCH.QWEN35)
    hooks.watch(model)
    hooks.watch(mtp.stack.layers[0], "model.layers.4")
    hooks.watch_linear(mtp.fc, "blk.4.nextn.eh_proj.weight")
    for window in tokens[:128], tokens[128:256], tokens[256:300]:
        ids = torch.tensor([window])
        states = model.model(ids).last_hidden_state
        model.lm_head(states)
        mtp(model.model.embed_tokens(ids[:, 1:]), states[:, :-1])

    expected = hooks.mean_squares()
    expected["token_embd.weight"] = expected.pop("output.weight")
    for layer in range(3):
        # Hugging Face keeps a key head's three value heads together; GGUF deals them out in turn.
        name = f"blk.{layer}.ssm_out.weight"
        expected[name] = expected[name].view(2, 3, 128).transpose(0, 1).flatten()
    assert_same(calibrate(folder, tokens[:300], 128, 1000), expected)


@pytest.mark.parametrize(
    "context, max_tokens, leading, starts, length",
    [
        (32768, 350, None, [0, 300, 600], 100),
        (32768, 200, 7, [0, 500], 100),
        (32768, 70, None, [0], 70),
        (50, 100, None, [0, 500], 50),
    ],
    ids=["spread windows", "leading token", "few tokens", "short context"],
)
@torch.no_grad()
def test_a_llama(calibrate, make_model, tokens, context, max_tokens, leading, starts, length):
    model, path = make_model("llama", max_position_embeddings=context)
    hooks = Hooks(gguf.MODEL_ARCH.LLAMA)
    hooks.watch(model)
    for start in starts:
        model(torch.tensor([[leading or tokens[start], *tokens[start + 1 : start + length]]]))

    assert len(tokens) > 1020
    got = calibrate(path, tokens[:1020], 100, max_tokens, *([leading] if leading else []))
    assert_same(got, hooks.mean_squares())
