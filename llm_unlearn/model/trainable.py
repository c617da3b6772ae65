"""The weights that training changes, with their optimizer. The loop knows no more of a model."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from llm_unlearn.model.precision import upcast
from llm_unlearn.runtime import distributed


class Trainable:
    """A network's parameters that require a gradient, in float32, and one AdamW for them.

    The curvature works on flat vectors. `vector` and `gradient` make such copies, and `add` and
    `assign` take them back.
    """

    def __init__(self, network: Any) -> None:
        self.parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
        for parameter in self.parameters.values():
            parameter.data = upcast(parameter.data)
            parameter.grad = torch.zeros_like(parameter)
        self.optimizer = torch.optim.AdamW(self.parameters.values(), weight_decay=0.0, fused=True)
        self.size = sum(parameter.numel() for parameter in self.parameters.values())
        # An empty tensor with the parameters' dtype and device.
        self.like = next(iter(self.parameters.values())).detach().new_empty(0)

    def vector(self) -> Tensor:
        return _flatten(parameter.detach() for parameter in self.parameters.values())

    def gradient(self) -> Tensor:
        return _flatten(parameter.grad for parameter in self.parameters.values())

    def unflatten(self, vector: Tensor) -> dict[str, Tensor]:
        """Return views of a flat vector, under the names and in the shapes of the parameters."""
        parts = vector.split([parameter.numel() for parameter in self.parameters.values()])
        pairs = zip(self.parameters.items(), parts, strict=True)
        return {name: part.view_as(parameter) for (name, parameter), part in pairs}

    @torch.no_grad()
    def add(self, vector: Tensor) -> None:
        for name, part in self.unflatten(vector).items():
            self.parameters[name].add_(part)

    def assign(self, vector: Tensor) -> None:
        self._load_weights(self.unflatten(vector))

    def all_reduce_gradients(self) -> None:
        """Sum the gradients over the processes, in one message."""
        if distributed.world_size() > 1:
            for name, part in self.unflatten(distributed.all_reduce(self.gradient())).items():
                self.parameters[name].grad.copy_(part)

    def snapshot(self) -> dict[str, Tensor]:
        """A copy of the weights, which `Model.weights` takes to make a reference model."""
        return {name: parameter.detach().clone() for name, parameter in self.parameters.items()}

    def state_dict(self) -> dict[str, Any]:
        weights = {name: parameter.detach() for name, parameter in self.parameters.items()}
        return {"weights": weights, "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._load_weights(state["weights"])
        self.optimizer.load_state_dict(state["optimizer"])

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Put the weights and the optimizer back as they were when the block ends."""
        state = deepcopy(self.state_dict())
        try:
            yield
        finally:
            self.load_state_dict(state)

    @contextmanager
    def displaced(self, displacement: Tensor) -> Iterator[None]:
        """Within the block, the weights are moved by a flat vector."""
        with self.restored():
            self.add(displacement)
            yield

    @torch.no_grad()
    def _load_weights(self, weights: dict[str, Tensor]) -> None:
        for name, parameter in self.parameters.items():
            parameter.copy_(weights[name])


def _flatten(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
