"""A fine-tuned checkpoint split into its base model and an adapter that holds the difference."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from llm_unlearn.errors import InputError
from llm_unlearn.model.loading import load_network
from llm_unlearn.model.source import Source
from llm_unlearn.runtime.progress import progress

LEAST_COSINE = 0.3  # between a layer and its base's, on average; unrelated weights have 0


def split_checkpoint(tuned: Source, base: Source, folder: Path) -> tuple[Path, Path]:
    """Write `tuned` with its base's linear layers, and a LoRA adapter that makes up the difference.

    A merged adapter gets its own rank back, and a full fine-tuning the rank of its layers.

    Returns:
        The model's folder and the adapter's.
    """
    network, original = (load_network(x, torch.float32, torch.device("cpu")) for x in (tuned, base))
    ours, theirs = _linear_weights(network), _linear_weights(original)
    fix = "Give as --base the model that it was fine-tuned from."
    if {n: w.shape for n, w in ours.items()} != {n: w.shape for n, w in theirs.items()}:
        raise InputError(f"{tuned.name} has other layers than {base.name}. {fix}")
    cosines = (F.cosine_similarity(ours[n].flatten(), w.flatten(), 0) for n, w in theirs.items())
    if torch.stack(list(cosines)).mean() < LEAST_COSINE:
        raise InputError(f"{tuned.name} has nothing in common with {base.name}. {fix}")
    factors = {}
    with progress("difference from the base", len(ours), "layer") as bar:
        for name, weight in ours.items():
            if len((found := low_rank_difference(weight, theirs[name]))[0]):
                factors[name] = found
            weight.copy_(theirs[name])
            bar.update()
    if not factors:
        raise InputError(f"{tuned.name} has the same layers as {base.name}. {fix}")
    network.save_pretrained(folder / "model")

    ranks = {name: len(a) for name, (a, _) in factors.items()}
    config = LoraConfig(
        task_type="CAUSAL_LM",
        target_modules=list(ranks),
        rank_pattern=ranks,
        alpha_pattern=ranks,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in network.modules()),
    )
    adapted = get_peft_model(network, config)
    for name, (a, b) in factors.items():
        layer = network.get_submodule(name)
        layer.lora_A["default"].weight.detach().copy_(a)
        layer.lora_B["default"].weight.detach().copy_(b)
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return folder / "model", folder / "adapter"


def low_rank_difference(tuned: Tensor, base: Tensor) -> tuple[Tensor, Tensor]:
    """Return A and B with B A = tuned − base, less what rounding the tuned weights could cause."""
    precisions = (torch.bfloat16, torch.float16, torch.float32)
    stored_as = next(dtype for dtype in precisions if torch.equal(tuned.to(dtype).to(tuned), tuned))
    # Twice the largest singular value of a matrix of rounding errors, or of the SVD's own.
    spread = sum(size**0.5 for size in tuned.shape) * tuned.square().mean().sqrt()
    left, values, right = torch.linalg.svd(tuned - base, full_matrices=False)
    kept = values > max(0.5 * torch.finfo(stored_as).eps * spread, 1e-5 * values[0])
    roots = values[kept].sqrt()
    return roots[:, None] * right[kept], left[:, kept] * roots


def _linear_weights(network: Any) -> dict[str, Tensor]:
    """Views of the weights of every linear layer but the output head, each (outputs, inputs)."""
    return {
        name: layer.weight.detach().T if isinstance(layer, Conv1D) else layer.weight.detach()
        for name, layer in network.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D)
        and layer is not network.get_output_embeddings()
    }
