"""K-FAC (Martens and Grosse, 2015) for linear layers.

The factors describe each layer's whole weight matrix W: H_W = G ⊗ X, with X the second moment of
its inputs and G that of its output gradients. As ΔW = scale · (ΔB A + B ΔA), the blocks of A and
B follow: (scale² BᵀG B) ⊗ X and G ⊗ (scale² A X Aᵀ). Layers that read the same input share X.

The layers are dealt out over the processes, and each holds the factors of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from llm_unlearn.curvature.spectrum import Response, Spectrum, hard, soft
from llm_unlearn.model.layers import DenseLayer
from llm_unlearn.runtime import distributed


@dataclass(frozen=True)
class Block:
    """A LoRA layer: its factors, and its A (rank, in) and B (out, rank) where they were taken."""

    inputs: Spectrum
    outputs: Spectrum
    a: Tensor
    b: Tensor
    scale: float
    a_span: slice
    b_span: slice

    @cached_property
    def a_outputs(self) -> Spectrum:
        return Spectrum.of(self.scale**2 * self.outputs.times(self.b.T) @ self.b)

    @cached_property
    def b_inputs(self) -> Spectrum:
        return Spectrum.of(self.scale**2 * self.inputs.times(self.a) @ self.a.T)

    def halves(self, flat: Tensor) -> list[tuple[Tensor, Spectrum, Spectrum]]:
        """Views of A and Bᵀ in (n, weights), each (n, rank, size), with their two factors."""
        a = flat[:, self.a_span].unflatten(1, self.a.shape)
        b = flat[:, self.b_span].unflatten(1, self.b.shape).mT
        return [(a, self.a_outputs, self.inputs), (b, self.b_inputs, self.outputs)]


@dataclass(frozen=True)
class DenseBlock:
    """A layer whose own weight is trained, and its factors."""

    inputs: Spectrum
    outputs: Spectrum
    layer: DenseLayer

    def halves(self, flat: Tensor) -> list[tuple[Tensor, Spectrum, Spectrum]]:
        return [(self.layer.within(flat), self.outputs, self.inputs)]


@dataclass(frozen=True)
class KFAC:
    """This process's blocks. All processes call each method, with the same vectors.

    Attributes:
        others: The places in a vector that other processes answer for.
    """

    blocks: Sequence[Block | DenseBlock]
    others: Tensor | None = None

    def solve(self, vectors: Tensor, damping: float) -> Tensor:
        result = self._shrink(vectors, damping, soft)
        for block in self.blocks:
            for part, left, right in block.halves(result):
                shift = damping * left.mean * right.mean
                part *= torch.where(shift > 0, 1 / shift, 0)
        return self._joined(result)

    def filter(self, vectors: Tensor, damping: float) -> Tensor:
        return self._joined(self._shrink(vectors, damping, soft))

    def project(self, vectors: Tensor, damping: float) -> Tensor:
        return self._joined(self._shrink(vectors, damping, hard))

    def _shrink(self, vectors: Tensor, damping: float, by: Response) -> Tensor:
        result = vectors.clone()
        for block in self.blocks:
            for part, left, right in block.halves(result):
                # In the left factor's eigenbasis, each line sees a multiple of the right one.
                scale = torch.where(left.mean > 0, 1 / left.mean, 0)
                lines, gains = left.basis.T @ part, scale * left.values[:, None]
                shrunk = left.basis @ right.shrink(lines, damping, gains, by)
                if isinstance(block, DenseBlock):  # whose basis is only the leading part of one
                    shrunk += right.shrink(
                        part - left.basis @ lines, damping, scale * left.rest, by
                    )
                part.copy_(shrunk)
        return result

    def _joined(self, result: Tensor) -> Tensor:
        if self.others is None:
            return result
        return distributed.all_reduce(result.masked_fill_(self.others, 0))
