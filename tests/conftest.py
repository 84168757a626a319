"""What the Python tests share. They drive built programs, and compare them with outside code."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session")
def build():
    """The folder that holds `lockstep` and the probes."""
    return Path(os.environ.get("BUILD_DIR", ROOT / "build"))


@pytest.fixture(scope="session")
def pocket():
    return ROOT / "tests" / "data" / "pocket"


@pytest.fixture(scope="session")
def smollm():
    """The folder of a small model that others trained, fetched by Hugging Face's own client."""
    from huggingface_hub import snapshot_download

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        return Path(snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]))
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
