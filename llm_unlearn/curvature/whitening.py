"""Whitening of a layer's inputs by their second moment on retain rows."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from math import ceil
from typing import Any

import torch
from torch import Tensor

from llm_unlearn.curvature.sketch import add_product, ridged_root
from llm_unlearn.data.tokens import Example
from llm_unlearn.model.adapter import Adapter
from llm_unlearn.model.forward import Model, local_batches, predict
from llm_unlearn.model.gradients import input_owners
from llm_unlearn.model.layers import Layer
from llm_unlearn.model.precision import upcast_dtype

MAX_BLOCK = 2048  # a wider input's second moment is taken to be block-diagonal
DAMPING = 0.01  # of the median diagonal: a few huge activations would dominate the mean


@dataclass
class Whitening:
    """A block-diagonal matrix W with WᵀW = C⁻¹, for a damped second moment C."""

    blocks: list[Tensor]
    # Layers that read the same input come one after another, and reuse its result.
    _latest: tuple[Tensor, Tensor, Tensor] | None = field(default=None, repr=False)

    @classmethod
    def of(cls, moments: Sequence[Tensor], dtype: torch.dtype) -> Whitening:
        blocks = []
        for moment in moments:
            ridge = DAMPING * moment.diagonal().median() + torch.finfo(moment.dtype).tiny
            root, identity = ridged_root(moment, ridge), torch.eye(len(moment)).to(moment)
            blocks.append(torch.linalg.solve_triangular(root.T, identity, upper=False).to(dtype))
        return cls(blocks)

    def whiten_with_gram(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """For (tokens, size) inputs, return Z = x Wᵀ and Z Zᵀ = x C⁻¹ xᵀ.

        The latter is never rounded to half precision, which would give it negative eigenvalues.
        """
        if self._latest is None or not torch.equal(self._latest[0], x):
            white = self._times(x, [block.T for block in self.blocks])
            gram = white.new_zeros(len(x), len(x), dtype=upcast_dtype(white.dtype))
            add_product(gram, white.T, white.T)
            self._latest = x, white, gram
        return self._latest[1:]

    def transposed(self, rows: Tensor) -> Tensor:
        """Return (n, size) `rows` times W."""
        return self._times(rows, self.blocks)

    def release(self) -> None:
        self._latest = None

    @staticmethod
    def _times(rows: Tensor, blocks: list[Tensor]) -> Tensor:
        parts = rows.split([len(block) for block in blocks], dim=1)
        return torch.cat(
            [p.to(block) @ block for p, block in zip(parts, blocks, strict=True)], dim=1
        )


@torch.no_grad()
def fit_whitenings(
    model: Model, adapter: Adapter, layers: Sequence[Layer], examples: Sequence[Example]
) -> dict[str, Whitening]:
    """Estimate each layer's whitening in one forward pass. Layers with one input share theirs.

    Every process runs all of the examples, and may give other layers.
    """
    owners = input_owners(model, adapter)
    readers = {owners[layer.name]: layer for layer in layers}
    sums = {
        name: [
            adapter.like.new_zeros(len(part), len(part))
            for part in _split(torch.empty(layer.shape.inputs))
        ]
        for name, layer in readers.items()
    }

    def add(name: str, counts: Tensor, _module: Any, inputs: tuple[Tensor]) -> None:
        x = inputs[0].flatten(0, -2)
        for total, part in zip(sums[name], _split(x * counts.sqrt().to(x)[:, None]), strict=True):
            add_product(total, part, part)

    for _, batch in local_batches(model, examples, "whitening", every_row=True):
        # A slot that rows share counts for each of them, so the batches do not matter.
        counts = batch.row_after_row.bincount(minlength=batch.ids.numel())
        with ExitStack() as hooks:
            for name, layer in readers.items():
                hook = partial(add, name, counts)
                hooks.enter_context(layer.module.register_forward_pre_hook(hook))
            predict(model, batch)
    found = {name: Whitening.of(sums.pop(name), model.dtype) for name in readers}
    return {layer.name: found[owners[layer.name]] for layer in layers}


def _split(x: Tensor) -> Sequence[Tensor]:
    return x.chunk(ceil(x.shape[-1] / MAX_BLOCK), dim=-1)
