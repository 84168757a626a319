"""The random weights of shape_model.py."""

import math
from typing import BinaryIO

import numpy as np
import shape_hfqm

# name: (GGUF type id, weights per block, bytes per block, deviation of a weight when d = 1)
TYPES = {
    "f32": (0, 1, 4, 1.0),
    "bf16": (30, 1, 2, 1.0),
    "iq4_nl": (20, 32, 18, 67.3),
    "q5_1": (7, 32, 24, 9.23),
    "q8_0": (8, 32, 34, 74.0),
    "q4_k": (12, 256, 144, 223.0),
    "q5_k": (13, 256, 176, 447.0),
    "q6_k": (14, 256, 210, 1367.0),
    "iq4_xs": (23, 256, 136, 1245.0),
}
POOL_BLOCKS = (
    400_009  # a prime above the vocabulary size: no two rows of a head or an expert are equal
)


def random_blocks(kind: str, spread: float, count: int, rng: np.random.Generator) -> np.ndarray:
    """Valid blocks whose weights have mean 0 and a deviation near `spread`."""
    if kind == "bf16":
        return rng.normal(0.0, spread, count).astype("<f4").view("<u2")[1::2].copy()
    _, _, size, deviation = TYPES[kind]
    blocks = np.frombuffer(bytearray(rng.bytes(count * size)), np.uint8).reshape(count, size)
    d = rng.uniform(0.8, 1.2, count) / (deviation / spread)

    def put(offset: int, values: np.ndarray) -> None:
        blocks[:, offset : offset + 2] = values.astype("<f2").view(np.uint8).reshape(count, 2)

    if kind in ("q4_k", "q5_k"):
        # Each 6-bit minimum equals its scale and is at least 32, which centres the weights.
        blocks[:, 4:8] |= 0xA0
        blocks[:, 8:12] = blocks[:, 4:8]
        blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
        d = d.astype("<f2").astype(np.float64)
        put(2, d * (7.5 if kind == "q4_k" else 15.5))
    elif kind == "q5_1":
        put(2, -15.5 * d)
    else:
        d *= rng.choice([-1.0, 1.0], count)
    put(208 if kind == "q6_k" else 0, d)
    return blocks


def plain_values(name: str, dims: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    count = math.prod(dims)
    if "ffn_gate_inp" in name:
        return rng.normal(0.0, dims[0] ** -0.5, count)
    if name.endswith("ssm_a"):
        return -np.exp(rng.uniform(-4.0, 1.0, count))
    if name.endswith("ssm_dt.bias"):
        return rng.uniform(-4.0, 0.0, count)
    if "conv1d" in name:
        return rng.normal(0.0, 0.5, count)
    return rng.uniform(0.8, 1.2, count)


class Weights:
    """Writes random blocks, drawn from one pool for each type and deviation."""

    def __init__(self, seed: int, spreads: dict[str, float]) -> None:
        """A matrix that `spreads` does not name has the deviation 1 / sqrt(columns)."""
        self.spreads = spreads
        self.rng = np.random.default_rng(seed)
        self.pools: dict[tuple[str, float], np.ndarray] = {}

    def write(self, out: BinaryIO, name: str, kind: str, columns: int, blocks: int) -> None:
        spread = self.spreads.get(name, columns**-0.5)
        if (kind, spread) not in self.pools:
            self.pools[kind, spread] = (
                shape_hfqm.random_mq4v2(columns, POOL_BLOCKS, self.rng)
                if kind == "mq4v2"
                else random_blocks(kind, spread, POOL_BLOCKS, self.rng)
            )
        start = int(self.rng.integers(POOL_BLOCKS))
        while blocks:
            part = self.pools[kind, spread][start : start + blocks]
            out.write(part.data)
            start, blocks = 0, blocks - len(part)
