"""Embeddings that an adapter's file holds, perhaps for tokens that were added to its base."""

import re
from typing import Any

import torch
from peft.utils import load_peft_weights

from llm_unlearn.model.source import Source, as_input_error, locate

MODULES = "embed_tokens|lm_head|wte|word_embeddings|tok_embeddings|embeddings|embed_in|embed_out"
WEIGHT = re.compile(rf"\.({MODULES})(\.token_adapter|\.base_layer|\.original_module)*\.weight$")


def stored_embeddings(source: Source) -> dict[str, int]:
    """Under its name, the number of tokens in each embedding or output head of the adapter."""
    if not source.adapter:
        return {}
    with as_input_error(f"read the weights of {source.adapter}", "Give a PEFT adapter's folder."):
        weights = load_peft_weights(str(locate(source.adapter)), device="cpu")
    return {name: len(weight) for name, weight in weights.items() if WEIGHT.search(name)}


def stores_embeddings(network: Any) -> bool:
    """Whether a loaded adapter brought frozen or resized embeddings, which must be saved again."""
    return getattr(network, "stores_embeddings", False)


@torch.no_grad()
def resize_vocabulary(network: Any, size: int) -> None:
    """New tokens get the mean of the others, and not random numbers, so that every load agrees."""
    before = len(network.get_input_embeddings().weight)
    if size != before:
        network.resize_token_embeddings(size, mean_resizing=False)
        for layer in (network.get_input_embeddings(), network.get_output_embeddings()):
            layer.weight[before:] = layer.weight[:before].mean(0)
