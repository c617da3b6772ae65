"""Adapters that alter their base, as PiSSA and OLoRA do, rewritten for the unaltered base.

Such an adapter starts as a part of the base's weights, which is taken out of them. What it has
learned is its difference from that start, which is a plain LoRA adapter of twice the rank.
"""

import re
from collections.abc import Collection
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from peft import get_peft_model_state_dict
from torch import Tensor


def alters_base(config: Any) -> bool:
    return bool(
        re.match("pissa|olora|corda|lora_ga", str(getattr(config, "init_lora_weights", "")))
    )


def doubled(config: Any) -> Any:
    """The configuration of a plain adapter with twice the rank and the same scale."""
    plain, gain = deepcopy(config), 2**0.5 if config.use_rslora else 2
    plain.init_lora_weights, plain.r, plain.lora_alpha = (
        True,
        2 * config.r,
        gain * config.lora_alpha,
    )
    plain.rank_pattern = {name: 2 * rank for name, rank in config.rank_pattern.items()}
    plain.alpha_pattern = {name: gain * alpha for name, alpha in config.alpha_pattern.items()}
    return plain


@torch.no_grad()
def rebased_weights(adapted: Any, base: Any, stored: Collection[str] = ()) -> dict[str, Tensor]:
    """The weights of the `doubled` adapter that makes `base` the peft model `adapted`.

    Args:
        stored: The names of base weights that the adapter's file has, and that stay altered.
    """
    weights = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    for name, layer in adapted.get_base_model().named_modules():
        if (key := f"base_model.model.{name}") + ".lora_A.weight" in weights:
            a, b = (weights[f"{key}.lora_{side}.weight"].float().cpu() for side in "AB")
            taken = base.get_submodule(name).weight.float() - layer.weight.float().cpu()
            taken = (taken.T if layer.fan_in_fan_out else taken) / layer.scaling["default"]
            taken *= f"{key}.base_layer.weight" not in stored
            a, b = _factors(b @ a - taken, 2 * len(a))
            weights |= {f"{key}.lora_A.weight": a, f"{key}.lora_B.weight": b}
    return weights


def _factors(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """A and B of equal size, whose product is the matrix if it has no higher rank."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        left, values, right = torch.svd_lowrank(matrix, min(2 * rank, *matrix.shape), niter=4)
    roots = values[:rank].sqrt()
    a, b = (F.pad(side[:, :rank] * roots, (0, rank - len(roots))) for side in (right, left))
    return a.T.contiguous(), b.contiguous()
