"""The GGUF side of shape_model.py: one file, or two parts in two folders."""

import itertools
import math
import struct
from pathlib import Path

import numpy as np
from shape_weights import TYPES, Weights, plain_values

ALIGN = 32
NUMBER_KINDS = {"uint16": 2, "int32": 5, "uint64": 10}


# (name, dimensions with the fastest first, type)
Entry = tuple[str, tuple[int, ...], str]


def stored_size(entry: Entry) -> int:
    _, dims, kind = entry
    return math.prod(dims) // TYPES[kind][1] * TYPES[kind][2]


def text(value: str) -> bytes:
    raw = value.encode()
    return struct.pack("<Q", len(raw)) + raw


def typed(value: object) -> bytes:
    """A metadata value behind its GGUF type id."""
    if isinstance(value, str):
        return struct.pack("<I", 8) + text(value)
    if isinstance(value, bool):
        return struct.pack("<I?", 7, value)
    if isinstance(value, int):
        return struct.pack("<II", 4, value)
    if isinstance(value, float):
        return struct.pack("<If", 6, value)
    if isinstance(value, np.integer):
        return struct.pack("<I", NUMBER_KINDS[value.dtype.name]) + value.tobytes()
    if isinstance(value, np.ndarray):
        return struct.pack("<IIQ", 9, NUMBER_KINDS[value.dtype.name], len(value)) + value.tobytes()
    assert isinstance(value, list)
    if isinstance(value[0], str):
        return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(text, value))
    if isinstance(value[0], bool):
        return struct.pack(f"<IIQ{len(value)}?", 9, 7, len(value), *value)
    return struct.pack(f"<IIQ{len(value)}i", 9, 5, len(value), *value)


def write(path: Path, weights: Weights, table: list[Entry], fields: dict[str, object]) -> None:
    with path.open("wb") as out:
        out.write(struct.pack("<4sIQQ", b"GGUF", 3, len(table), len(fields)))
        for key, value in fields.items():
            out.write(text(key) + typed(value))
        offset = 0
        for name, dims, kind in table:
            record = struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, TYPES[kind][0], offset)
            out.write(text(name) + record)
            offset += stored_size((name, dims, kind))
            offset += -offset % ALIGN
        for name, dims, kind in table:
            out.write(bytes(-out.tell() % ALIGN))
            if kind == "f32":
                out.write(plain_values(name, dims, weights.rng).astype("<f4").tobytes())
            else:
                weights.write(out, name, kind, dims[0], math.prod(dims) // TYPES[kind][1])
        out.write(bytes(-out.tell() % ALIGN))


def write_split(
    path: Path,
    weights: Weights,
    table: list[Entry],
    fields: dict[str, object],
    limit: float,
    folder: Path,
) -> list[Path]:
    """Tensors past `limit` bytes go to a part in `folder`, with a link to it beside the first."""
    cut = sum(end <= limit for end in itertools.accumulate(map(stored_size, table)))
    parts = [path.with_name(f"{path.stem}-{n:05}-of-00002.gguf") for n in (1, 2)]
    far = folder.resolve() / parts[1].name
    if far != path.parent.resolve() / far.name:
        parts[1].unlink(missing_ok=True)
        parts[1].symlink_to(far)
    split: dict[str, object] = {
        "split.count": np.uint16(2),
        "split.tensors.count": np.int32(len(table)),
    }
    write(far, weights, table[cut:], split | {"split.no": np.uint16(1)})
    write(parts[0], weights, table[:cut], fields | split | {"split.no": np.uint16(0)})
    return parts
