"""Runs the program as a user does: from a shell, or at a terminal."""

import fcntl
import functools
import json
import os
import pty
import re
import select
import shutil
import struct
import subprocess
import termios

import pytest

PATIENCE = 120  # seconds after which a program counts as hung


class Terminal:
    """A program whose controlling terminal the test types at and reads."""

    def __init__(self, command, environment):
        self.keyboard, line = pty.openpty()
        fcntl.ioctl(line, termios.TIOCSWINSZ, struct.pack("HHHH", 50, 200, 0, 0))
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *command], stdin=line, stdout=line, stderr=line, env=environment
        )
        os.close(line)
        self.unread = b""

    def expect(self, pattern):
        """Returns what is shown up to the end of the next match."""
        while not (match := re.search(pattern.encode(), self.unread)):
            assert select.select([self.keyboard], [], [], PATIENCE)[0], self.unread[-2000:]
            try:
                self.unread += os.read(self.keyboard, 65536)
            except OSError:
                pytest.fail(f"the program ended without {pattern!r}: {self.unread[-2000:]}")
        shown, self.unread = self.unread[: match.end()], self.unread[match.end() :]
        return shown.decode(errors="replace")

    def type(self, keys):
        os.write(self.keyboard, keys.encode())

    def prompt(self, mark=">"):
        """Waits for the editor, which shows its prompt just before it takes over the keys."""
        shown = self.expect(rf"(^|\n){re.escape(mark)} $")
        while termios.tcgetattr(self.keyboard)[3] & termios.ICANON:
            assert self.process.poll() is None
        return shown

    def say(self, keys):
        """Enters a line, and returns what is shown between it and the next prompt."""
        self.type(keys + "\r")
        return self.prompt().split("\n", 1)[1]

    def wait(self):
        return self.process.wait(PATIENCE)

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.keyboard)


class Program:
    def __init__(self, path):
        self.path = path
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("LOCKSTEP_") and name != "NO_COLOR"
        } | {"HF_HUB_OFFLINE": "1", "TERM": "xterm", "LC_ALL": "C"}

    def command(self, *arguments):
        return [self.path, *(a if isinstance(a, bytes) else str(a) for a in arguments)]

    def __call__(self, *arguments, stdin=b"", env=None, **options):
        done = subprocess.run(
            self.command(*arguments),
            input=stdin,
            env=self.environment | (env or {}),
            timeout=PATIENCE,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
        )
        done.stdout = (done.stdout or b"").decode()
        done.stderr = done.stderr.decode(errors="replace")
        return done

    def output(self, *arguments, **options):
        done = self(*arguments, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def json(self, *arguments, **options):
        return json.loads(self.output(*arguments, "--json", **options))

    def error(self, *arguments, code=1, **options):
        """The one line that a failure prints."""
        done = self(*arguments, **options)
        assert (done.returncode, done.stdout) == (code, ""), done.stderr
        assert re.fullmatch(r"error: [^\n]+\n", done.stderr)
        return done.stderr

    def start(self, *arguments, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(self.command(*arguments), env=self.environment, **pipes, **options)


@pytest.fixture(scope="session")
def lockstep(build):
    return Program(build.resolve() / "lockstep")


@pytest.fixture
def terminal(lockstep):
    opened = []

    def start(*arguments, env=None, under=()):
        command = [*under, *lockstep.command(*arguments)]
        opened.append(Terminal(command, lockstep.environment | (env or {})))
        return opened[-1]

    yield start
    for each in opened:
        each.close()


@pytest.fixture(scope="session")
def folder(pocket):
    return pocket / "target"


@pytest.fixture(scope="session")
def gguf(pocket):
    return pocket / "pocket-IQ4_XS.gguf"


@pytest.fixture
def folder_copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model", copy_function=shutil.copyfile)


@pytest.fixture(scope="session")
def cases(pocket):
    """What `transformers` computed for the pocket model, by name."""
    listed = json.loads((pocket / "reference" / "cases.json").read_text())["cases"]
    return {case["name"]: case for case in listed}


@pytest.fixture(scope="session")
def make_model(folder, tmp_path_factory):
    """Has `transformers` make and save a small random model that never ends its reply."""
    import torch
    import transformers

    def make(kind, max_shard_size="1GB", **settings):
        sizes = {
            "vocab_size": 2048,
            "hidden_size": 96,
            "intermediate_size": 160,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 64,
            "max_position_embeddings": 32768,
            "bos_token_id": None,
            "eos_token_id": 2028,
        }
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **sizes | settings)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        with torch.no_grad():
            # Biases start at 0 and norms at 1, where leaving them out would not show.
            for name, weights in model.named_parameters():
                weights.normal_(*((1, 0.3) if "norm" in name else (0, 0.1)))
            model.lm_head.weight[2026:] = 0  # added tokens and padding
        path = tmp_path_factory.mktemp(kind)
        model.save_pretrained(path, max_shard_size=max_shard_size)
        for name in "tokenizer.json", "tokenizer_config.json", "chat_template.jinja":
            shutil.copyfile(folder / name, path / name)
        return model, path

    return make


@pytest.fixture(scope="session")
def endless(make_model):
    """The start of a command whose reply goes on until it is stopped."""
    return "run", make_model("llama")[1], "--temperature", 0, "--think", "off"


@pytest.fixture(scope="session")
def quantized(lockstep, tmp_path_factory):
    """The file that `quantize` makes of a model, made once."""

    @functools.cache
    def make(source, mix):
        path = tmp_path_factory.mktemp(mix) / ("m.mq4" if mix == "mq4v2" else "m.gguf")
        lockstep.output("quantize", source, path, "--quant", mix)
        return path

    return make
