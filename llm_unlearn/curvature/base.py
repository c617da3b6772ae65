"""The interface that every curvature has."""

from typing import Protocol

from torch import Tensor


class Curvature(Protocol):
    """A positive semi-definite H over the adapter's flat weights."""

    def solve(self, vectors: Tensor, damping: float) -> Tensor:
        """(H + λ)⁻¹ applied to each of (n, weights) `vectors`.

        λ is `damping` times the mean eigenvalue of each of H's blocks. A block that is zero, as
        A's is while B = 0, gives zero.
        """

    def filter(self, vectors: Tensor, damping: float) -> Tensor:
        """λ (H + λ)⁻¹ applied to each: flat directions pass, and stiff ones shrink.

        A block that is zero lets everything pass.
        """
