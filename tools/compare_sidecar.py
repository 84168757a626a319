#!/usr/bin/env python3
"""Compare an attention sidecar with the native route, in speed and in greedy tokens.

Each measurement is a process of its own. They come in pairs, and the side that goes first
alternates, so that a card's warming favours neither. Needs only the standard library.

    compare_sidecar.py model.gguf build/liblockstep_cudnn.so
    compare_sidecar.py model.gguf build/liblockstep_cudnn.so --prefill 32768 -- --kv f16

Arguments after `--` go to every process. It fails if the sidecar is not used, or if a side does
not repeat its own tokens. The two sides round differently, so they may part at a near tie.
"""

import argparse
import json
import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PROMPT = "".join(f"Entry {i}: the square of {i} is {i * i}.\n" for i in range(1, 61)) + "Entry"


@dataclass
class Side:
    name: str
    flags: list[str]
    speeds: list[float] = field(default_factory=list)
    replies: list[dict[str, Any]] = field(default_factory=list)


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("sidecar")
    program = Path(__file__).resolve().parent.parent / "build" / "lockstep"
    parser.add_argument("--lockstep", default=str(program), help="the program to run")
    parser.add_argument("--pairs", type=int, default=3, help="pairs of processes, for each verb")
    parser.add_argument("--prefill", type=int, default=8192, help="prompt tokens to time")
    parser.add_argument("--tokens", type=int, default=32, help="greedy tokens to compare")
    parser.add_argument("--prompt-file", type=Path, help="a text for them to continue")
    words = sys.argv[1:]
    cut = words.index("--") if "--" in words else len(words)
    arguments = parser.parse_args(words[:cut])
    if min(arguments.pairs, arguments.prefill, arguments.tokens) < 1:
        parser.error("--pairs, --prefill and --tokens must be at least 1")
    return arguments, words[cut + 1 :]


def report_of(command: list[str], text: str = "") -> dict[str, Any]:
    done = subprocess.run([*command, "--json"], input=text, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr.strip()}")
    for line in done.stderr.splitlines():
        if line.startswith("warning:") and "sidecar" in line:
            sys.exit(f"there is nothing to compare: {line.removeprefix('warning: ')}")
    report: dict[str, Any] = json.loads(done.stdout)
    return report


def measure(side: Side, arguments: argparse.Namespace, prompt: str) -> None:
    def command(verb: str, flags: str) -> list[str]:
        return [arguments.lockstep, verb, arguments.model, *flags.split(), *side.flags]

    timed = report_of(command("bench", f"--prefill {arguments.prefill} --decode 0 --repeat 1"))
    side.speeds.append(timed["results"][0]["tokens_per_second"])
    greedy = f"--raw --temperature 0 --draft off --max-tokens {arguments.tokens}"
    side.replies.append(report_of(command("run", greedy), prompt))


def agreement(native: dict[str, Any], sidecar: dict[str, Any]) -> str:
    same, gap = 0, 0.0
    for ours, theirs in zip(native["tokens"], sidecar["tokens"], strict=False):
        if ours != theirs:
            break
        gap = max(gap, abs(native["logprobs"][same] - sidecar["logprobs"][same]))
        same += 1
    return (
        f"the first {same} of {len(native['tokens'])} greedy tokens agree, "
        f"with log-probabilities within {gap:.2g}"
    )


def compare(arguments: argparse.Namespace, shared: list[str]) -> None:
    prompt = arguments.prompt_file.read_text() if arguments.prompt_file else PROMPT
    native = Side("native", shared)
    sidecar = Side("sidecar", [*shared, "--attention-sidecar", arguments.sidecar])
    for pair in range(arguments.pairs):
        for side in (sidecar, native) if pair % 2 == 0 else (native, sidecar):
            measure(side, arguments, prompt)
        print(
            f"pair {pair + 1}: native {native.speeds[-1]:.0f} tok/s, "
            f"sidecar {sidecar.speeds[-1]:.0f} tok/s; "
            + agreement(native.replies[-1], sidecar.replies[-1]),
            flush=True,
        )

    ratios = [ours / theirs for ours, theirs in zip(sidecar.speeds, native.speeds, strict=True)]
    print(
        f"prefill of {arguments.prefill} tokens, sidecar / native: "
        f"median {statistics.median(ratios):.3f}, from {min(ratios):.3f} to {max(ratios):.3f}"
    )
    for side in (native, sidecar):
        if any(reply["tokens"] != side.replies[0]["tokens"] for reply in side.replies):
            sys.exit(f"the {side.name} side gave different tokens in different processes")


if __name__ == "__main__":
    try:
        compare(*parse_arguments())
    except OSError as error:
        sys.exit(str(error))
