#!/usr/bin/env python3
"""Write a tokenizer's pieces as the file that bench_masks reads: a token a line, in hexadecimal.

Needs tokenizers, and huggingface_hub for a name that is not a file.

    write_vocabulary.py FacebookAI/xlm-roberta-base vocabulary.txt
    write_vocabulary.py tokenizer.json vocabulary.txt
"""

import argparse
from pathlib import Path

from tokenizers import Tokenizer, decoders


def byte_level_letters() -> dict[str, int]:
    """A byte-level BPE writes visible Latin-1 as itself, and the other bytes from U+0100 up."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + n): b for n, b in enumerate(hidden)}


def pieces(tokenizer: Tokenizer) -> list[bytes]:
    """The ordinary tokens in their order, and then any single bytes that they lack."""
    added = tokenizer.get_added_tokens_decoder()
    ids = range(tokenizer.get_vocab_size())
    texts = [text for token in ids if token not in added and (text := tokenizer.id_to_token(token))]
    if isinstance(tokenizer.decoder, decoders.ByteLevel):
        letters = byte_level_letters()
        found = [bytes(letters[letter] for letter in text) for text in texts]
    else:
        found = [text.replace("\u2581", " ").encode() for text in texts]
    return list(dict.fromkeys(found + [bytes([byte]) for byte in range(256)]))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tokenizer", help="a tokenizer.json, or a model's name on the hub")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    load = Tokenizer.from_file if Path(args.tokenizer).is_file() else Tokenizer.from_pretrained
    args.output.write_text("".join(piece.hex() + "\n" for piece in pieces(load(args.tokenizer))))


if __name__ == "__main__":
    main()
