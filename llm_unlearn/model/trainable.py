"""The weights that training changes, with their optimizer. The loop knows no more of a model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from llm_unlearn.model.forward import Model
from llm_unlearn.model.precision import upcast_dtype
from llm_unlearn.model.sharding import local, whole
from llm_unlearn.runtime import distributed


class Trainable:
    """A network's parameters that require a gradient, in float32, and one AdamW for them.

    The curvature works on flat vectors. `vector` and `gradient` make such copies, and `add` and
    `assign` take them back. Of sharded weights, a vector has only this process's part.
    """

    def __init__(self, network: Any) -> None:
        self.parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
        for parameter in self.parameters.values():
            if parameter.dtype != (dtype := upcast_dtype(parameter.dtype)):
                parameter.data = parameter.data.to(dtype)
            parameter.grad = torch.zeros_like(parameter)
        self.optimizer = torch.optim.AdamW(self.parameters.values(), weight_decay=0.0, fused=True)
        # Views of the weights that this process holds.
        self.parts = {name: local(parameter) for name, parameter in self.parameters.items()}
        self.size = sum(part.numel() for part in self.parts.values())
        # An empty tensor with the parameters' dtype and device.
        self.like = next(iter(self.parts.values())).new_empty(0)

    @property
    def gradients(self) -> list[Any]:
        return [parameter.grad for parameter in self.parameters.values()]

    def vector(self) -> Tensor:
        return _flatten(self.parts.values())

    def gradient(self) -> Tensor:
        return _flatten(map(local, self.gradients))

    def gradient_norm(self) -> Tensor:
        return whole(torch.nn.utils.get_total_norm(self.gradients, foreach=True))

    def unflatten(self, vector: Tensor) -> dict[str, Tensor]:
        """Return views of a flat vector, under the names and in the shapes of the parameters."""
        pieces = vector.split([part.numel() for part in self.parts.values()])
        pairs = zip(self.parts.items(), pieces, strict=True)
        return {name: piece.view_as(part) for (name, part), piece in pairs}

    def add(self, vector: Tensor) -> None:
        torch._foreach_add_(list(self.parts.values()), list(self.unflatten(vector).values()))

    def assign(self, vector: Tensor) -> None:
        self._load_weights(self.unflatten(vector))

    def decay(self, share: float) -> None:
        """Take a share off every matrix, and nothing off biases and norms."""
        torch._foreach_mul_([part for part in self.parts.values() if part.ndim > 1], 1 - share)

    def all_reduce_gradients(self) -> None:
        """Sum the gradients over the processes, in one message."""
        if distributed.world_size() > 1:
            sums = self.unflatten(distributed.all_reduce(self.gradient()))
            torch._foreach_copy_(self.gradients, list(sums.values()))

    def snapshot(self) -> dict[str, Tensor]:
        """A copy of the weights, which `Model.weights` takes."""
        return {name: part.clone() for name, part in self.parts.items()}

    def reference(self, model: Model) -> Callable[[], Model]:
        """Return a function that gives `model` as it is now, however it is trained meanwhile."""
        frozen = replace(model, weights=self.snapshot())
        return lambda: frozen

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.parts, "optimizer": self.optimizer.state_dict()}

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

    def displacement_by(self, work: Callable[[], object]) -> Tensor:
        """The flat change that `work` makes to the weights, which are then put back."""
        with self.restored():
            start = self.vector()
            work()
            return self.vector().sub_(start)

    def _load_weights(self, weights: dict[str, Tensor]) -> None:
        for name, part in self.parts.items():
            part.copy_(weights[name])


def _flatten(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
