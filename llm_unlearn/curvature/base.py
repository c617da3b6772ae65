"""The interface that every curvature has."""

from typing import Protocol

from torch import Tensor


class Invertible(Protocol):
    """A positive semi-definite H over flat weights."""

    def solve(self, vectors: Tensor, damping: float) -> Tensor:
        """(H + λ)⁻¹ applied to each of (n, weights) `vectors`.

        λ is `damping` times the mean eigenvalue of each of H's blocks. A block that is zero, as
        A's is while B = 0, gives zero.
        """


class Curvature(Invertible, Protocol):
    """One whose eigenvectors are known."""

    def project(self, vectors: Tensor, damping: float) -> Tensor:
        """(I − U Uᵀ) applied to each, for U the eigenvectors whose eigenvalues exceed λ."""

    def filter(self, vectors: Tensor, damping: float) -> Tensor:
        """λ (H + λ)⁻¹ applied to each: flat directions pass, and stiff ones shrink.

        A block that is zero lets everything pass.
        """
