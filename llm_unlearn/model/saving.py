"""Adapters and merged models, in folders that plain peft and transformers load."""

from pathlib import Path
from typing import Any

import torch

from llm_unlearn.errors import InputError
from llm_unlearn.model.adapter import adapts_embeddings, base_weights
from llm_unlearn.model.base_fingerprint import write_base_fingerprint
from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.model.loading import load_network, stored_dtype


def save_adapter(network: Any, loader: ModelLoader, folder: Path) -> None:
    config = network.peft_config["default"]
    if isinstance(config.target_modules, set):  # a set would be written in a random order
        config.target_modules = sorted(config.target_modules)
    # Left on "auto", peft asks the hub whether the vocabulary grew, which fails offline.
    network.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # peft's blank model card
    loader.encoder.tokenizer.save_pretrained(folder)
    write_base_fingerprint(network, stored_dtype(loader.source), folder)


def save_merged_adapter(network: Any, loader: ModelLoader, folder: Path) -> None:
    """Merge a trained adapter into the checkpoint's own weights: those in memory may be rounded."""
    exact = loader.with_adapter(load_network(loader.source, torch.float32, torch.device("cpu")), 0)
    trained = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
    exact.load_state_dict(trained, strict=False)
    save_merged(exact, loader.encoder.tokenizer, folder)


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
    network.get_base_model().save_pretrained(folder / "model", state_dict=base_weights(network))
    network.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return folder / "model", folder / "adapter"
