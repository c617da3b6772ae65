"""A few of the base model's weights, kept with an adapter.

peft puts an adapter on any model of the right shape. These tell the right one from the others,
under any name and in any precision.
"""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from llm_unlearn.runtime.files import write_json

FILE = "base_imprint.json"
LAYERS, NUMBERS = 8, 32


def write_imprint(network: Any, folder: Path) -> None:
    write_json(folder / FILE, _imprint(network).tolist())


def matches_imprint(network: Any, folder: Path) -> bool:
    """True also for an adapter that has none."""
    if not (folder / FILE).is_file():
        return True
    ours, theirs = _imprint(network), torch.tensor(json.loads((folder / FILE).read_bytes()))
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=2**-7, atol=1e-7)


def _imprint(network: Any) -> Tensor:
    layers = [layer.base_layer for layer in network.modules() if hasattr(layer, "base_layer")]
    weights = [layer.weight.detach() for layer in layers if hasattr(layer, "weight")]
    parts = [w.flatten()[:NUMBERS].float().cpu() for w in weights[:: len(weights) // LAYERS + 1]]
    return torch.cat([torch.zeros(0), *parts])
