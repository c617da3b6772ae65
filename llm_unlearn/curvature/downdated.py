"""The retain curvature without retain rows: that of all rows, less the forget rows' part."""

from dataclasses import dataclass

import torch
from torch import Tensor

from llm_unlearn.curvature.base import Invertible

MOST_LEVERAGE = 0.9  # an exact A keeps every leverage under 1, and an approximate one need not


def kernel(curvature: Invertible, rows: Tensor, damping: float) -> Tensor:
    """G (H + λ)⁻¹ Gᵀ in float64, for (m, weights) `rows` G."""
    parts = [curvature.solve(part, damping) @ rows.T for part in rows.split(8)]
    return torch.cat(parts).double()


@dataclass(frozen=True)
class Downdated:
    """H = A − GᵀG, inverted by Woodbury's identity at one damping.

    Attributes:
        whole: A, the curvature of all rows.
        rows: (m, weights) G.
        middle: (m, m) (I − G A⁻¹ Gᵀ)⁻¹.
    """

    whole: Invertible
    rows: Tensor
    middle: Tensor

    @classmethod
    def of(
        cls, whole: Invertible, rows: Tensor, damping: float, most_leverage: float = MOST_LEVERAGE
    ) -> Downdated:
        leverages, basis = torch.linalg.eigh(kernel(whole, rows, damping))
        middle = basis / (1 - leverages.clamp(max=most_leverage)) @ basis.T
        return cls(whole, rows, middle.to(rows))

    def solve(self, vectors: Tensor, damping: float) -> Tensor:
        along = self.whole.solve(vectors, damping) @ self.rows.T
        return self.whole.solve(vectors + along @ self.middle @ self.rows, damping)
