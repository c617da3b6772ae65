"""A fingerprint of the base model, saved with an adapter.

peft puts an adapter on any model of the right shape. The fingerprint tells the right model from
the others, under any name: it has a few random projections of every weight tensor.
"""

import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from llm_unlearn.model.adapter import base_weights
from llm_unlearn.model.embeddings import WEIGHT, stores_embeddings
from llm_unlearn.runtime.files import write_json

FILE = "base_imprint.json"
PROJECTIONS = 4
CHUNK_ROWS = 4096  # of a matrix that are in float32 at a time

# Gaps allowed, as a share of a tensor's norm. The wider one is for a base that is stored in
# another precision than when the adapter was made, and so was rounded twice.
SAME_PRECISION, OTHER_PRECISION = 1e-4, 2**-6


def write_base_fingerprint(network: Any, stored_as: str, folder: Path) -> None:
    """`stored_as` is the dtype of the base model's files."""
    tensors = {name: _project(weight).tolist() for name, weight in _weights(network).items()}
    write_json(folder / FILE, {"stored_as": stored_as, "tensors": tensors})


def matches_base(network: Any, stored_as: str, folder: Path) -> bool:
    """Whether the adapter in `folder` was made for this base. True if it has no fingerprint."""
    if not (folder / FILE).is_file():
        return True
    saved = json.loads((folder / FILE).read_bytes())
    if isinstance(saved, list):
        return _matches_format_1(network, torch.tensor(saved))
    ours, theirs = _weights(network), saved["tensors"]
    if _layer_numbers(ours) != _layer_numbers(theirs):
        return False
    tolerance = SAME_PRECISION if saved["stored_as"] == stored_as else OTHER_PRECISION
    for name in ours.keys() & theirs.keys():  # a later transformers may rename some
        expected = torch.tensor(theirs[name])
        if (_project(ours[name]) - expected).abs().max() > tolerance * expected[0]:
            return False
    return True


def _weights(network: Any) -> dict[str, Tensor]:
    """Embeddings that the adapter replaces say nothing of its base."""
    replaced = WEIGHT.search if stores_embeddings(network) else lambda _: False
    weights = base_weights(network).items()
    return {
        n: w for n, w in weights if w.is_floating_point() and w.numel() and not replaced(f".{n}")
    }


def _layer_numbers(tensors: dict[str, Any]) -> set[str]:
    return {number for name in tensors for number in re.findall(r"\.(\d+)\.", name)[:1]}


def _project(weight: Tensor) -> Tensor:
    """The norm of W, and uᵀWv for fixed random u and v. W is first rounded to bfloat16."""
    matrix = weight.reshape(-1, weight.shape[-1] if weight.ndim else 1)
    generator = torch.Generator().manual_seed(0)
    u, v = (
        torch.randn(n, PROJECTIONS, generator=generator).to(matrix.device) for n in matrix.shape
    )
    squares, products = u.new_zeros(1), u.new_zeros(PROJECTIONS)
    for rows, left in zip(matrix.split(CHUNK_ROWS), u.split(CHUNK_ROWS), strict=True):
        rounded = rows.bfloat16().float()
        squares += rounded.square().sum()
        products += (left * (rounded @ v)).sum(0)
    return torch.cat([squares.sqrt(), products]).cpu()


def _matches_format_1(network: Any, saved: Tensor) -> bool:
    """Format 1 kept the first 32 numbers of up to 8 of the adapted layers."""
    layers = [layer.base_layer for layer in network.modules() if hasattr(layer, "base_layer")]
    weights = [layer.weight.detach() for layer in layers if hasattr(layer, "weight")]
    parts = [w.flatten()[:32].float().cpu() for w in weights[:: len(weights) // 8 + 1]]
    ours = torch.cat([torch.zeros(0), *parts])
    return ours.shape == saved.shape and torch.allclose(ours, saved, rtol=2**-7, atol=1e-7)
