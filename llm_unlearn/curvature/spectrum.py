"""Second-moment matrices too large to hold, reduced in one pass to their leading eigenpairs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from llm_unlearn.errors import NumericalError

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
    def of(cls, matrix: Tensor) -> "Spectrum":
        """The whole spectrum of a small symmetric matrix."""
        values, basis = torch.linalg.eigh(matrix.double())
        return cls(basis.to(matrix), values.clamp(min=0).to(matrix), matrix.new_zeros(()))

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


def probe(size: int, rank: int, like: Tensor) -> Tensor | None:
    """The fixed random matrix Ω of a sketch, or None if the matrix is small enough to hold."""
    if size <= rank:
        return None
    return torch.randn(size, rank, generator=torch.Generator().manual_seed(0)).to(like)


class Sketch:
    """Accumulates M = Σ x xᵀ as M Ω (Nyström; Tropp et al., 2017). Sketches add like M itself."""

    def __init__(self, size: int, omega: Tensor | None, like: Tensor) -> None:
        self.omega = omega
        self.image = like.new_zeros(size, size if omega is None else omega.shape[1])
        self.trace = like.new_zeros(())

    def add(self, vectors: Tensor) -> None:
        self.image.addmm_(vectors.T, vectors if self.omega is None else vectors @ self.omega)
        self.trace += vectors.norm(dim=1).square().sum()

    def spectrum(self, count: float, name: str) -> Spectrum:
        """The spectrum of M / count. It is exact where M's rank is below the sketch's."""
        if not (self.trace.isfinite() and self.image.sum().isfinite()):
            raise NumericalError(
                f"The curvature of {name} is not finite. Check the model's weights, "
                "or set model.dtype=float32."
            )
        if self.omega is None:
            return Spectrum.of(self.image / count)
        # M ≈ Y (ΩᵀY)⁺ Yᵀ = R Rᵀ for Y = M Ω, and R's left singular vectors are the basis.
        noise = 10 * torch.finfo(self.image.dtype).eps
        core, axes = torch.linalg.eigh(_inner(self.omega, self.image))
        whiten = axes * torch.where(core > noise * core[-1], core.abs().rsqrt(), 0)
        values, turn = torch.linalg.eigh(whiten.T @ _inner(self.image, self.image) @ whiten)
        kept = values > noise * values[-1]
        mix = whiten @ turn * torch.where(kept, values.abs().rsqrt(), 0)
        basis = torch.cat([(part.double() @ mix).to(part) for part in self.image.split(CHUNK)])
        # What the sketch missed is spread evenly over all directions.
        rest = (self.trace - values[kept].sum()).clamp(min=0) / len(basis)
        values = torch.where(kept, values, 0) + rest
        return Spectrum(basis, (values / count).to(basis), (rest / count).to(basis))


CHUNK = 2**16  # rows converted to float64 at a time


def _inner(left: Tensor, right: Tensor) -> Tensor:
    """leftᵀ right, in float64."""
    parts = zip(left.split(CHUNK), right.split(CHUNK), strict=True)
    return torch.stack([a.double().T @ b.double() for a, b in parts]).sum(0)
