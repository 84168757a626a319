"""What the tests of the prefix cache share."""

import random
import uuid

from wire import fetch

PAGE = 64
WORDS = "the of and to in is that it was for on are as with they at be this from have".split()


def prose(seed, words):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def ids(seed, count):
    return random.Random(seed).choices(range(2000), k=count)


def fresh_salt():
    """Gives a test an empty cache on a server that others use."""
    return uuid.uuid4().hex


def scored(prompt, **fields):
    """A completion whose log-probabilities show any bit that the cache has changed."""
    return {
        "prompt": prompt,
        "max_tokens": 3,
        "ignore_eos": True,
        "logprobs": 5,
        "seed": 1,
    } | fields


def ask(server, body, headers=None, path="/v1/completions"):
    response = fetch(server, "POST", path, body, headers)
    assert response.status == 200, response.body
    return response.json
