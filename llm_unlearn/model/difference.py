"""A fine-tuned checkpoint split into its base model and an adapter that holds the difference."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from llm_unlearn.errors import InputError
from llm_unlearn.model.layers import linear_layers, oriented
from llm_unlearn.model.loading import load_network
from llm_unlearn.model.quantization import dequantize
from llm_unlearn.model.source import Source
from llm_unlearn.runtime import distributed
from llm_unlearn.runtime.memory import free_bytes
from llm_unlearn.runtime.progress import log, progress

LEAST_COSINE = 0.3  # between a layer and its base's, on average; unrelated weights have 0
BYTES_TO_TRAIN = 32  # for each weight of an adapter: its gradient, moments, copies and edits
FIX = "Give as --base the model that it was fine-tuned from."
ONLY_LINEAR_LAYERS = (
    "The fine-tuning also changed weights that erase leaves alone, such as embeddings, experts or "
    "the output head. What they have learned stays, so rely on the audit."
)


def split_checkpoint(tuned: Source, base: Source, folder: Path) -> tuple[Path, Path]:
    """Write `tuned` with its base's linear layers, and a LoRA adapter that makes up the difference.

    A merged adapter gets its own rank back, and a full fine-tuning the rank of its layers.

    Returns:
        The model's folder and the adapter's.
    """
    room = free_bytes()
    network, original = (
        load_network(x, torch.float32, torch.device("cpu"), dequantize) for x in (tuned, base)
    )
    ours, theirs = _linear_weights(network), _linear_weights(original)
    require_same_family(tuned.name, ours, base.name, theirs)
    factors = _split_layers(ours, theirs, room)
    if not factors:
        raise InputError(f"{tuned.name} has the same layers as {base.name}. {FIX}")
    if _other_weights_differ(network, original):
        log.warning("WARNING: %s", ONLY_LINEAR_LAYERS)
    network.save_pretrained(folder / "model")

    ranks = {name: len(a) for name, (a, _) in factors.items()}
    config = LoraConfig(
        task_type="CAUSAL_LM",
        target_modules="|".join(map(re.escape, ranks)),  # peft would save a list in any order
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


def require_same_family(
    name: str, ours: dict[str, Tensor], base: str, theirs: dict[str, Tensor]
) -> None:
    """Refuse a base from which the model cannot have been fine-tuned. It reads a few weights."""
    if {n: w.shape for n, w in ours.items()} != {n: w.shape for n, w in theirs.items()}:
        raise InputError(f"{name} has other layers than {base}. {FIX}")
    cosines = [
        F.cosine_similarity(ours[n][:16].flatten().float(), weight[:16].flatten().float(), 0)
        for n, weight in theirs.items()
        if weight.ndim > 1
    ]
    if torch.stack(cosines).mean() < LEAST_COSINE:
        raise InputError(f"{name} has nothing in common with {base}. {FIX}")


def _split_layers(
    tuned: dict[str, Tensor], base: dict[str, Tensor], room: int
) -> dict[str, tuple[Tensor, Tensor]]:
    """Take each layer's difference out of `tuned`, in place. Returns A and B where there is one."""
    factors, done, adapted = {}, 0, 0
    total = sum(weight.numel() for weight in tuned.values())
    with progress("difference from the base", len(tuned), "layer") as bar:
        for name, weight in tuned.items():
            # On one process, since another's SVD could choose other signs.
            a, b = distributed.on_rank_zero(partial(low_rank_difference, weight, base[name]))
            if len(a):
                factors[name] = a, b
                weight -= b @ a
            done, adapted = done + weight.numel(), adapted + a.numel() + b.numel()
            if (needed := BYTES_TO_TRAIN * adapted * total / done) > room:
                raise InputError(
                    f"Editing the difference from the base would take about {needed / 1e9:.0f} GB, "
                    f"and {room / 1e9:.0f} GB are free. Set lora.enabled=false, which edits "
                    "the weights themselves and can be sharded."
                )
            bar.update()
    return factors


def low_rank_difference(tuned: Tensor, base: Tensor) -> tuple[Tensor, Tensor]:
    """Return A and B with B A = tuned − base, of low rank if rounding can explain the rest."""
    precisions = (torch.bfloat16, torch.float16, torch.float32)
    stored_as = next(dtype for dtype in precisions if torch.equal(tuned.to(dtype).to(tuned), tuned))
    left, values, right = torch.linalg.svd(tuned - base, full_matrices=False)
    # Bounds on the norm and the largest singular value of rounding errors, or of the SVD's own.
    rounding = torch.finfo(stored_as).eps * tuned.norm()
    spread = sum(size**-0.5 for size in tuned.shape)
    kept = values > max(0.5 * rounding * spread, 1e-5 * values[0])
    is_rounding = values[~kept].norm() <= max(0.3 * rounding, 1e-4 * values.norm())
    if not is_rounding or 2 * kept.sum() > len(kept):
        kept = values > 0
    roots = values[kept].sqrt()
    return roots[:, None] * right[kept], left[:, kept] * roots


def _other_weights_differ(network: Any, base: Any) -> bool:
    """Whether any weight outside of `_linear_weights` differs by more than rounding."""
    linear, theirs = {f"{name}.weight" for name in _linear_weights(network)}, base.state_dict()
    return any(
        name not in theirs
        or weight.shape != theirs[name].shape
        or not torch.equal(weight.bfloat16(), theirs[name].bfloat16())
        for name, weight in network.state_dict().items()
        if name not in linear
    )


def _linear_weights(network: Any) -> dict[str, Tensor]:
    """Views of the weights of the linear layers that erase edits, each (outputs, inputs)."""
    layers = linear_layers(network).items()
    return {name: oriented(layer, layer.weight.detach()) for name, layer in layers}
