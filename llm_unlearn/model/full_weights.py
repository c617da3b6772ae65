"""Training all weights of a model. What is the adapter elsewhere is their change from the base."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from llm_unlearn.model.adapter import Adapter
from llm_unlearn.model.forward import Model
from llm_unlearn.model.layers import DenseLayer, Layer, dense_shape, linear_layers, oriented
from llm_unlearn.model.sharding import is_sharded, local, part_like, whole
from llm_unlearn.runtime import distributed

Files = Callable[[], dict[str, Tensor]]  # maps a checkpoint's weights into memory


class FullWeights(Adapter):
    """An adapter of full rank, with A = W − the base's W, and no B.

    A copy would take as much memory as the model, so earlier weights are read from their files.

    Args:
        start, base: The model as it was loaded, and the one that it was fine-tuned from.
        frozen: Loads the model once more, for forward passes.
    """

    def __init__(
        self, network: Any, start: Files, base: Files, frozen: Callable[[], Model]
    ) -> None:
        super().__init__(network.requires_grad_())
        self._start, self._base, self._frozen = start, cache(base), frozen
        self._names = {parameter: name for name, parameter in self.parameters.items()}
        self._is_sharded = is_sharded(network)

    def _find_layers(self, network: Any, spans: dict[Any, slice]) -> list[Layer]:
        return [
            DenseLayer(name, module, dense_shape(module), module.weight, spans[module.weight])
            for name, module in linear_layers(network).items()
        ]

    def all_reduce_gradients(self) -> None:
        if self._is_sharded:  # FSDP has taken their mean
            torch._foreach_mul_(list(map(local, self.gradients)), distributed.world_size())
        else:
            for gradient in self.gradients:
                distributed.all_reduce(gradient)

    def reference(self, model: Model) -> Callable[[], Model]:
        """A second model, which is loaded only if a loss asks for it."""
        return cache(self._frozen)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """When the block ends, the weights are as they were loaded, and the optimizer is new."""
        try:
            yield
        finally:
            self.optimizer.state.clear()
            self._move_toward(self._start(), 1)

    @contextmanager
    def scaled(self, model: Model, share: float) -> Iterator[Model]:
        with self.restored():
            self._move_toward(self._base(), 1 - share)
            yield model

    def differences(self, layers: Sequence[Any]) -> dict[str, tuple[Tensor, Tensor | None]]:
        found: dict[str, tuple[Tensor, Tensor | None]] = {}
        own = {layer.name for layer in distributed.own_part(layers)}
        for layer in layers:
            weight = whole(layer.weight)
            if layer.name in own:
                base = self._base()[self._names[layer.weight]].to(weight)
                found[layer.name] = oriented(layer.module, weight - base), None
        return found

    def add_to_a(self, layers: Sequence[Any], changes: dict[str, Tensor]) -> None:
        for layer in layers:
            change = self.like.new_zeros(layer.weight.shape)
            if layer.name in changes:
                oriented(layer.module, change).copy_(changes.pop(layer.name))
            local(layer.weight).add_(part_like(distributed.all_reduce(change), layer.weight))

    def learned_size(self) -> float:
        squares = self.like.new_zeros(())
        for layer in self.layers:
            base = part_like(self._base()[self._names[layer.weight]], layer.weight)
            squares += (local(layer.weight) - base).square().sum()
        squares = distributed.all_reduce(squares) if self._is_sharded else squares
        return (squares.item() / sum(layer.shape.weights for layer in self.layers)) ** 0.5

    def reset(self, seed: int) -> None:
        self._move_toward(self._base(), 1)

    def swap_fresh_factors(self, seed: int) -> None:
        """There are no factors."""

    def _move_toward(self, target: dict[str, Tensor], share: float) -> None:
        for name, part in self.parts.items():
            theirs = part_like(target[name], self.parameters[name])
            part.copy_(theirs) if share == 1 else part.lerp_(theirs, share)
