"""A model's LoRA adapter, seen as one flat vector of float32 weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from llm_unlearn.errors import InputError, some
from llm_unlearn.model.precision import widened
from llm_unlearn.model.source import explained


def add_lora(network: Any, rank: int, alpha: float, targets: str | Sequence[str], seed: int) -> Any:
    """A fresh adapter, which changes nothing yet (B = 0). The seed alone decides A."""
    names = [name for name, _ in network.named_modules()]
    if targets != "all-linear":
        targets = [targets] if isinstance(targets, str) else list(targets)
        if absent := [t for t in targets if not any(f".{n}".endswith(f".{t}") for n in names)]:
            raise InputError(f"The model has no layer {some(absent)}. Correct lora.targets.")
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,
        target_modules=targets,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in network.modules()),
    )
    with torch.random.fork_rng(devices=[]), explained("add an adapter", "Correct lora.targets."):
        torch.default_generator.manual_seed(seed)
        network = get_peft_model(network, config)
    if adapts_embeddings(network):
        raise InputError(
            "lora.targets names the embeddings or the output head, which may share their weights, "
            "so that merging one would alter the other. Leave them out."
        )
    return network


def adapts_embeddings(network: Any) -> bool:
    ends = network.get_input_embeddings(), network.get_output_embeddings()
    return any(hasattr(end, "base_layer") for end in ends)


class Shape(NamedTuple):
    inputs: int
    outputs: int
    rank: int


def lora_shapes(network: Any) -> list[Shape]:
    layers = filter(_is_plain_lora, network.modules())
    return [Shape(layer.in_features, layer.out_features, layer.r["default"]) for layer in layers]


def require_plain_lora(network: Any) -> None:
    """All that is trained must be W + scale · B A, for which the curvature is derived."""
    plain = sum(shape.rank * (shape.inputs + shape.outputs) for shape in lora_shapes(network))
    if plain != sum(p.numel() for p in network.parameters() if p.requires_grad):
        raise InputError(
            "The curvature needs a plain LoRA adapter on linear layers, without DoRA, biases, "
            "embeddings or modules_to_save. Merge it with `llm-unlearn export` and give that model "
            "alone. Unlearning with --method npo, simnpo or graddiff works without the curvature."
        )


@dataclass(frozen=True)
class Layer:
    """A linear layer with weight W + scale · B A, and the places of A and B in the vector."""

    name: str
    module: Any
    a: Tensor
    b: Tensor
    scale: float
    a_span: slice
    b_span: slice


class Adapter:
    """Makes the trainable parameters views of `weights`, and their gradients of `gradient`."""

    def __init__(self, network: Any) -> None:
        self._parameters = {n: p for n, p in network.named_parameters() if p.requires_grad}
        flat = torch.cat([p.detach().flatten() for p in self._parameters.values()])
        self.weights = widened(flat)
        self.gradient = torch.zeros_like(self.weights)
        spans, at = {}, 0
        for parameter in self._parameters.values():
            spans[parameter] = span = slice(at, at := at + parameter.numel())
            parameter.data = self.weights[span].view_as(parameter)
            parameter.grad = self.gradient[span].view_as(parameter)
        self.layers = []
        for name, module in network.named_modules():
            if _is_plain_lora(module):
                a, b = module.lora_A["default"].weight, module.lora_B["default"].weight
                scale = module.scaling["default"]
                layer = Layer(name, module, a.detach(), b.detach(), scale, spans[a], spans[b])
                module.forward = partial(_lora_forward, module.base_layer, a, b, scale)
                self.layers.append(layer)

    @property
    def inputs(self) -> Tensor:
        """(weights,) True at the A matrices."""
        mask = torch.zeros_like(self.weights, dtype=torch.bool)
        for layer in self.layers:
            mask[layer.a_span] = True
        return mask

    def freeze(self, dtype: torch.dtype) -> None:
        """Round the present weights to the model's precision once, and not in every pass."""
        for layer in self.layers:
            a, b, module = layer.a.to(dtype), layer.b.to(dtype), layer.module
            module.forward = partial(_lora_forward, module.base_layer, a, b, layer.scale)

    def turn_fresh_layers(self, seed: int) -> None:
        """Where B = 0, make A zero and B random: the same function, but now A has a gradient."""
        generator = torch.Generator().manual_seed(seed)
        for layer in self.layers:
            if not layer.b.any():
                layer.a.zero_()
                layer.b.copy_(torch.randn(layer.b.shape, generator=generator) / len(layer.b) ** 0.5)

    @contextmanager
    def restored(self) -> Iterator[Tensor]:
        """Yield a copy of the weights, and put it back when the block ends."""
        start = self.weights.clone()
        try:
            yield start
        finally:
            self.weights.copy_(start)

    @contextmanager
    def displaced(self, displacement: Tensor) -> Iterator[None]:
        with self.restored():
            self.weights += displacement
            yield


def _is_plain_lora(module: Any) -> bool:
    return (
        type(module) is LoraLinear and not module.lora_variant and not module.lora_bias["default"]
    )


def _lora_forward(base: Any, a: Tensor, b: Tensor, scale: float, x: Tensor) -> Tensor:
    """peft's result under autocast, added in place where peft makes two more passes."""
    tokens = x.flatten(0, -2)
    out = base(tokens).addmm_(tokens @ a.to(x.dtype).T, b.to(x.dtype).T, alpha=scale)
    return out.unflatten(0, x.shape[:-1])
