"""Adapters and merged models, in folders that plain peft and transformers load."""

from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from llm_unlearn.errors import InputError
from llm_unlearn.model.adapter import base_weights
from llm_unlearn.model.base_fingerprint import write_base_fingerprint
from llm_unlearn.model.embeddings import stores_embeddings
from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.model.loading import load_base, load_network, stored_dtype
from llm_unlearn.model.merging import CPU, WholeModel
from llm_unlearn.model.rebasing import alters_base, doubled, rebased_weights
from llm_unlearn.model.sharding import is_sharded, whole
from llm_unlearn.model.source import Source, locate, split_revision
from llm_unlearn.runtime import distributed


def save_trained(network: Any, loader: ModelLoader, folder: Path, merge: bool) -> None:
    """Write the adapter or, with `merge`, a whole model. Every process calls this.

    A whole model starts from the checkpoint's own weights, since those in memory may be rounded.
    """
    if not (merge or is_sharded(network)):
        return distributed.on_rank_zero(lambda: _save_adapter(network, loader, folder))
    copies, merged = [], WholeModel(loader, folder)

    def load() -> None:
        base = merged.load() if merge else load_network(loader.source, None, CPU)
        copies.append(loader.with_adapter(base, seed=0))

    distributed.on_rank_zero(load)
    for name, weight in network.named_parameters():
        trained = whole(weight) if weight.requires_grad else None
        if copies and trained is not None:
            target = copies[0].get_parameter(name)
            target.data = target.data.to(trained.dtype).copy_(trained)
    save = merged.save if merge else lambda copy: _save_adapter(copy, loader, folder)
    return distributed.on_rank_zero(lambda: save(copies[0]))


def _save_adapter(network: Any, loader: ModelLoader, folder: Path) -> None:
    config = network.peft_config["default"]
    config.revision = split_revision(loader.source.name)[1]
    # A set would be written in a random order.
    if isinstance(getattr(config, "target_modules", None), set):
        config.target_modules = sorted(config.target_modules)
    # Left on "auto", peft asks the hub whether the vocabulary grew, which fails offline.
    network.save_pretrained(folder, save_embedding_layers=stores_embeddings(network))
    (folder / "README.md").unlink(missing_ok=True)  # peft's blank model card
    loader.encoder.tokenizer.save_pretrained(folder)
    write_base_fingerprint(network, stored_dtype(loader.source), folder)


def save_loaded(network: Any, folder: Path) -> tuple[Path, Path | None]:
    """Copy a caller's model, which is left as it is. Returns its folder, and its adapter's."""
    if not hasattr(network, "save_pretrained"):
        raise InputError("The model is neither a name, a folder, nor a transformers or peft model.")
    if not hasattr(network, "peft_config"):
        _save_copy(network, network.state_dict(), folder / "model")
        return folder / "model", None
    if not hasattr(network, "get_base_model") or list(network.peft_config) != ["default"]:
        raise InputError("Give a PeftModel with one adapter, named `default`, or its folder.")
    if any(getattr(layer, "merged", False) for layer in network.modules()):
        raise InputError("The adapter is merged in place. Call unmerge_adapter() first.")
    config, origin = network.active_peft_config, network.name_or_path
    if alters_base(config):
        if not origin:
            raise InputError(
                f"{config.init_lora_weights} has altered the base model, which has no folder to "
                "read it from again. Save the adapter, and give it with its base."
            )
        base = load_base(Source(origin), network.dtype, CPU, type(network.get_base_model()))
        doubled(config).save_pretrained(folder / "adapter")
        save_file(rebased_weights(network, base), folder / "adapter" / "adapter_model.safetensors")
        return locate(origin), folder / "adapter"
    _save_copy(network.get_base_model(), base_weights(network), folder / "model")
    network.save_pretrained(folder / "adapter")  # with the embeddings, if peft finds them resized
    return folder / "model", folder / "adapter"


def _save_copy(model: Any, weights: dict[str, Tensor], folder: Path) -> None:
    if not getattr(model, "is_quantized", False):
        model.save_pretrained(folder, state_dict=weights)
        return
    # For a quantised model, `save_pretrained` ignores the weights that it is given.
    model.config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    copies = {name: weight.to(CPU, copy=True).contiguous() for name, weight in weights.items()}
    save_file(copies, folder / "model.safetensors")
