"""Adapters and merged models, in folders that plain peft and transformers load."""

from pathlib import Path
from typing import Any


def save_adapter(network: Any, tokenizer: Any, folder: Path) -> None:
    config = network.peft_config["default"]
    if isinstance(config.target_modules, set):  # a set would be written in a random order
        config.target_modules = sorted(config.target_modules)
    # Left on "auto", peft asks the hub whether the vocabulary grew, which fails offline.
    network.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # peft's blank model card
    tokenizer.save_pretrained(folder)


def save_merged(network: Any, tokenizer: Any, folder: Path) -> None:
    """`network` must be float32, since half precision rounds a small update away."""
    network.merge_and_unload().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
