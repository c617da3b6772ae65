"""K-FAC (Martens and Grosse, 2015) for LoRA layers.

The factors describe each layer's whole weight matrix W: H_W = G ⊗ X, with X the second moment of
its inputs and G that of its output gradients. As ΔW = scale · (ΔB A + B ΔA), the blocks of A and
B follow: (scale² BᵀG B) ⊗ X and G ⊗ (scale² A X Aᵀ). Layers that read the same input share X.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from llm_unlearn.curvature.spectrum import Response, Spectrum, hard, soft


@dataclass(frozen=True)
class Block:
    """One layer: its factors, and its A (rank, in) and B (out, rank) where they were taken."""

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
class KFAC:
    blocks: list[Block]

    def solve(self, vectors: Tensor, damping: float) -> Tensor:
        result = self.filter(vectors, damping)
        for block in self.blocks:
            for part, small, large in block.halves(result):
                shift = damping * small.mean * large.mean
                part *= torch.where(shift > 0, 1 / shift, 0)
        return result

    def filter(self, vectors: Tensor, damping: float) -> Tensor:
        return self._shrink(vectors, damping, soft)

    def project(self, vectors: Tensor, damping: float) -> Tensor:
        return self._shrink(vectors, damping, hard)

    def _shrink(self, vectors: Tensor, damping: float, by: Response) -> Tensor:
        result = vectors.clone()
        for block in self.blocks:
            for part, small, large in block.halves(result):
                # In the small factor's eigenbasis, each line sees a multiple of the large one.
                gain = torch.where(small.mean > 0, small.values / small.mean, 0)[:, None]
                part.copy_(small.basis @ large.shrink(small.basis.T @ part, damping, gain, by))
        return result
