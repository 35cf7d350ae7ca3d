"""Published models, for the tests that need them."""

import os
from pathlib import Path

import huggingface_hub
import pytest


def folder(name):
    """Without the files, a test is skipped. In CI it fails."""
    files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
    except OSError as error:
        if os.environ.get("CI", "").lower() in ("true", "1"):
            raise
        pytest.skip(f"{name} cannot be downloaded: {error}")
