"""The linear layers that the curvature and the edits work on: with LoRA, or trained whole."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

ROUTED = re.compile(r"\.(experts|router|gate)(\.|$)")  # in a mixture of experts


class Shape(NamedTuple):
    """A layer's sizes, and the number of its weights that are trained."""

    inputs: int
    outputs: int
    weights: int


@dataclass(frozen=True)
class LinearLayer:
    name: str
    module: Any
    shape: Shape

    @property
    def in_attention(self) -> bool:
        parent = self.name.rpartition(".")[0].rpartition(".")[2]
        return re.search("attn|attention", parent) is not None


@dataclass(frozen=True)
class LoraLayer(LinearLayer):
    """A layer with weight W + scale · B A, and the places of A and B in `Trainable.vector`."""

    a: Tensor
    b: Tensor
    scale: float
    a_span: slice
    b_span: slice

    @property
    def spans(self) -> list[slice]:
        return [self.a_span, self.b_span]


@dataclass(frozen=True)
class DenseLayer(LinearLayer):
    """A layer whose own weight is trained, and the place of that in `Trainable.vector`."""

    weight: Tensor
    span: slice

    @property
    def spans(self) -> list[slice]:
        return [self.span]

    def within(self, flat: Tensor) -> Tensor:
        """A view of the layer's (n, outputs, inputs) part of (n, weights) vectors."""
        return oriented(self.module, flat[:, self.span].unflatten(1, self.weight.shape))


Layer = LoraLayer | DenseLayer


def oriented(layer: Any, weight: Tensor) -> Tensor:
    """A view of a layer's weight as (outputs, inputs). GPT-2 stores it the other way round."""
    return weight.mT if isinstance(layer, Conv1D) else weight


def linear_layers(network: Any) -> dict[str, Any]:
    """The linear layers of a network without an adapter, but for its output head and experts."""
    return {
        name: layer
        for name, layer in network.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D)
        and layer is not network.get_output_embeddings()
        and not ROUTED.search(name)
    }


def dense_shape(layer: Any) -> Shape:
    outputs, inputs = layer.weight.shape[:: -1 if isinstance(layer, Conv1D) else 1]
    return Shape(inputs, outputs, inputs * outputs)
