"""A symmetric matrix known by its leading eigenpairs and its trace."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# How much of a direction passes, from its eigenvalue as a multiple of the damping.
Response = Callable[[Tensor], Tensor]


def soft(stiffness: Tensor) -> Tensor:
    return 1 / (1 + stiffness)


def hard(stiffness: Tensor) -> Tensor:
    return (stiffness <= 1).to(stiffness)


@dataclass(frozen=True)
class Spectrum:
    """The matrix U diag(values) Uᵀ + rest · (I − U Uᵀ).

    Attributes:
        basis: (size, rank) U, with orthonormal columns, or zero ones where the data ran out.
        values: (rank,).
        rest: () the mean of the other eigenvalues, which keeps the trace exact.
    """

    basis: Tensor
    values: Tensor
    rest: Tensor

    @classmethod
    def of(cls, matrix: Tensor) -> Spectrum:
        """The whole spectrum of a small symmetric matrix."""
        values, basis = torch.linalg.eigh(matrix.double())
        return cls(basis.to(matrix), values.clamp(min=0).to(matrix), matrix.new_zeros(()))

    def to(self, device: torch.device) -> Spectrum:
        return Spectrum(self.basis.to(device), self.values.to(device), self.rest.to(device))

    @property
    def mean(self) -> Tensor:
        """The mean eigenvalue."""
        return (self.values - self.rest).sum() / len(self.basis) + self.rest

    def times(self, vectors: Tensor) -> Tensor:
        """`vectors` (..., size) times the matrix."""
        return self._rescale(vectors, self.values, self.rest)

    def shrink(self, vectors: Tensor, damping: float, gain: Tensor, by: Response) -> Tensor:
        """`vectors` times `by`(gain · M / λ), for λ = damping · mean. `gain` is (..., 1)."""
        shift = (damping * self.mean).clamp(min=torch.finfo(vectors.dtype).tiny)
        leading, others = (by(gain * part / shift) for part in (self.values, self.rest))
        return self._rescale(vectors, leading, others)

    def _rescale(self, vectors: Tensor, leading: Tensor, others: Tensor) -> Tensor:
        """Scale the parts of `vectors` along the basis by `leading`, and the rest by `others`."""
        return ((vectors @ self.basis) * (leading - others)) @ self.basis.T + others * vectors
