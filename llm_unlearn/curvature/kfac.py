"""K-FAC (Martens and Grosse, 2015) for LoRA layers.

The factors describe each layer's whole weight matrix W: H_W = G ⊗ X, with X the second moment of
its inputs and G that of its output gradients. As ΔW = scale · (ΔB A + B ΔA), the blocks of A and
B follow: (scale² BᵀG B) ⊗ X and G ⊗ (scale² A X Aᵀ). So the stored factors do not depend on a
fresh adapter's random A, and they still constrain A once B has grown from zero.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from llm_unlearn.curvature.spectrum import Spectrum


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

    def split(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        """Views of (..., weights) as A (..., rank, in) and Bᵀ (..., rank, out)."""
        return (
            flat[..., self.a_span].unflatten(-1, self.a.shape),
            flat[..., self.b_span].unflatten(-1, self.b.shape).mT,
        )


@dataclass(frozen=True)
class KFAC:
    blocks: list[Block]

    def solve(self, vectors: Tensor, damping: float) -> Tensor:
        result = torch.zeros_like(vectors)
        for block in self.blocks:
            (a, b), (a_out, b_out) = block.split(vectors), block.split(result)
            a_out.copy_(_kronecker_solve(a, block.a_outputs, block.inputs, damping))
            b_out.copy_(_kronecker_solve(b, block.b_inputs, block.outputs, damping))
        return result

    def pull(self, start: Tensor, now: Tensor) -> Tensor:
        """The gradient of ½ tr(ΔWᵀ G ΔW X) in A and B, without forming ΔW."""
        result = torch.zeros_like(now)
        for block in self.blocks:
            (a0, b0), (a, b) = block.split(start), block.split(now)
            left, right = torch.cat([b - b0, b0]), torch.cat([a, a - a0])  # ΔW ∝ leftᵀ right
            g_left, x_right = block.outputs.times(left), block.inputs.times(right)
            a_out, b_out = block.split(result)
            a_out.copy_(block.scale**2 * (b @ g_left.T) @ x_right)
            b_out.copy_(block.scale**2 * (a @ x_right.T) @ g_left)
        return result


def _kronecker_solve(matrices: Tensor, small: Spectrum, large: Spectrum, damping: float) -> Tensor:
    """(small ⊗ large + λ)⁻¹ on (n, rank, size) `matrices`."""
    shift = damping * small.mean * large.mean
    if shift == 0:
        return torch.zeros_like(matrices)
    values = small.values[:, None]
    leading, others = 1 / (values * large.values + shift), 1 / (values * large.rest + shift)
    return small.basis @ large.rescale(small.basis.T @ matrices, leading, others)
