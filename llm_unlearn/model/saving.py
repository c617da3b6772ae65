"""Adapters and merged models, in folders that plain peft and transformers load."""

import re
from pathlib import Path
from typing import Any

from llm_unlearn.errors import InputError
from llm_unlearn.model.adapter import adapts_embeddings
from llm_unlearn.model.imprint import write_imprint


def save_adapter(network: Any, tokenizer: Any, folder: Path) -> None:
    config = network.peft_config["default"]
    if isinstance(config.target_modules, set):  # a set would be written in a random order
        config.target_modules = sorted(config.target_modules)
    # Left on "auto", peft asks the hub whether the vocabulary grew, which fails offline.
    network.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # peft's blank model card
    tokenizer.save_pretrained(folder)
    write_imprint(network, folder)


def save_merged(network: Any, tokenizer: Any, folder: Path) -> None:
    """`network` must be float32, since half precision rounds a small update away."""
    if adapts_embeddings(network) and network.config.tie_word_embeddings:
        raise InputError(
            "The adapter changes the embeddings or the output head, which share their weights, "
            "so merging one would alter the other. Keep it as an adapter."
        )
    network = network.merge_and_unload()
    ends = network.get_input_embeddings().weight, network.get_output_embeddings().weight
    network.config.tie_word_embeddings = ends[0] is ends[1]  # `modules_to_save` unties them
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def save_loaded(network: Any, folder: Path) -> tuple[Path, Path | None]:
    """Copy a caller's model, which is left as it is. Returns its folder, and its adapter's."""
    if not hasattr(network, "save_pretrained"):
        raise InputError("The model is neither a name, a folder, nor a transformers or peft model.")
    if not hasattr(network, "peft_config"):
        network.save_pretrained(folder / "model")
        return folder / "model", None
    if not hasattr(network, "get_base_model") or list(network.peft_config) != ["default"]:
        raise InputError("Give a PeftModel with one adapter, named `default`, or its folder.")
    if any(getattr(layer, "merged", False) for layer in network.modules()):
        raise InputError("The adapter is merged in place. Call unmerge_adapter() first.")
    base = network.get_base_model()
    weights = {
        re.sub(r"\.(base_layer|original_module)\b", "", name): tensor
        for name, tensor in base.state_dict().items()
        if not re.search(r"\.default(\.|$)", name)
    }
    base.save_pretrained(folder / "model", state_dict=weights)
    network.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return folder / "model", folder / "adapter"
