"""Adapters and merged models, in folders that plain peft and transformers load."""

import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText

from llm_unlearn.errors import InputError
from llm_unlearn.model.adapter import adapts_embeddings, base_weights
from llm_unlearn.model.base_fingerprint import write_base_fingerprint
from llm_unlearn.model.embeddings import resize_vocabulary, stores_embeddings
from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.model.loading import is_multimodal, load_base, load_network, stored_dtype
from llm_unlearn.model.rebasing import alters_base, doubled, rebased_weights
from llm_unlearn.model.source import PROCESSOR_FILES, Source, locate

CPU = torch.device("cpu")


def save_adapter(network: Any, loader: ModelLoader, folder: Path) -> None:
    config = network.peft_config["default"]
    if isinstance(
        getattr(config, "target_modules", None), set
    ):  # a set would be written in a random order
        config.target_modules = sorted(config.target_modules)
    # Left on "auto", peft asks the hub whether the vocabulary grew, which fails offline.
    network.save_pretrained(folder, save_embedding_layers=stores_embeddings(network))
    (folder / "README.md").unlink(missing_ok=True)  # peft's blank model card
    loader.encoder.tokenizer.save_pretrained(folder)
    write_base_fingerprint(network, stored_dtype(loader.source), folder)


def save_merged_adapter(network: Any, loader: ModelLoader, folder: Path) -> None:
    """Merge a trained adapter into the checkpoint's own weights: those in memory may be rounded."""
    exact = loader.with_adapter(load_network(loader.source, torch.float32, CPU), 0)
    trained = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
    exact.load_state_dict(trained, strict=False)
    save_merged(exact, loader, folder)


def save_merged(network: Any, loader: ModelLoader, folder: Path) -> None:
    """`network` must be float32, since half precision rounds a small update away."""
    if network.active_peft_config.is_prompt_learning:
        raise InputError("A soft prompt cannot be merged into weights. Keep it as an adapter.")
    if adapts_embeddings(network) and _is_tied(network):
        raise InputError(
            "The adapter changes the embeddings or the output head, which share their weights, "
            "so merging one would alter the other. Keep it as an adapter."
        )
    network = network.merge_and_unload()
    is_tied = _is_tied(network)  # `modules_to_save` unties them
    if is_multimodal(loader.source):
        network = _with_other_modalities(network, loader.source)
    network.config.tie_word_embeddings = is_tied
    network.config.get_text_config().tie_word_embeddings = is_tied
    _add_stop_tokens(network.generation_config, loader)
    network.save_pretrained(folder)
    for home in loader.whole.source.folders:
        for path in (path for pattern in PROCESSOR_FILES for path in home.glob(pattern)):
            shutil.copyfile(path, folder / path.name)
    loader.encoder.tokenizer.save_pretrained(folder)


def _is_tied(network: Any) -> bool:
    return network.get_input_embeddings().weight is network.get_output_embeddings().weight


def _with_other_modalities(text_model: Any, source: Source) -> Any:
    """The whole multimodal model, if only its language model was loaded."""
    if text_model.config is not text_model.config.get_text_config():
        return text_model
    whole = load_base(source, torch.float32, CPU, AutoModelForImageTextToText)
    resize_vocabulary(whole, text_model.config.vocab_size)
    decoder = whole.get_decoder().get_decoder()  # Llama-4's first is a language model with a head
    decoder.load_state_dict(text_model.get_decoder().state_dict())
    whole.set_output_embeddings(text_model.get_output_embeddings())
    whole.set_input_embeddings(text_model.get_input_embeddings())
    return whole


def _add_stop_tokens(generation: Any, loader: ModelLoader) -> None:
    """An adapter may end its answers with another token than its base does."""
    known = generation.eos_token_id
    known = known if isinstance(known, list) else [known]
    stops = [*known, loader.encoder.end, loader.encoder.tokenizer.eos_token_id]
    if not set(stops) <= {*known, None}:
        generation.eos_token_id = [token for token in dict.fromkeys(stops) if token is not None]
        generation._from_model_config = False  # or transformers would make it anew from config.json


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
    network.get_base_model().save_pretrained(folder / "model", state_dict=base_weights(network))
    network.save_pretrained(folder / "adapter")  # with the embeddings, if peft finds them resized
    return folder / "model", folder / "adapter"
