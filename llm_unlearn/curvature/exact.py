"""Exact curvatures for small models: as a matrix, or only as its products with vectors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from scipy.sparse.linalg import LinearOperator, cg
from torch import Tensor

from llm_unlearn.errors import NumericalError


@dataclass(frozen=True)
class Dense:
    matrix: Tensor

    def solve(self, vectors: Tensor, damping: float = 0) -> Tensor:
        shift = damping * self.matrix.diagonal().mean() * torch.eye(len(self.matrix)).to(vectors)
        return torch.linalg.solve(self.matrix + shift, vectors.T).T


@dataclass(frozen=True)
class MatrixFree:
    """A float64 matrix of `size` rows, known by `times`, and solved by conjugate gradients."""

    times: Callable[[Tensor], Tensor]
    size: int

    def solve(self, vectors: Tensor, damping: float = 0) -> Tensor:
        shift = damping and damping * self._mean
        damped = MatrixFree(lambda v: self.times(v) + shift * v, self.size).for_scipy()
        solutions, failures = zip(
            *(cg(damped, v, rtol=1e-10) for v in vectors.numpy()), strict=True
        )
        if any(failures):
            raise NumericalError("Conjugate gradients did not converge. Raise the damping.")
        return torch.stack([torch.from_numpy(solution) for solution in solutions])

    def for_scipy(self) -> LinearOperator:
        def times(vector: object) -> object:
            return self.times(torch.tensor(vector).flatten()).numpy()

        return LinearOperator((self.size, self.size), times, dtype=float)

    def dense(self) -> Dense:
        return Dense(torch.vmap(self.times, chunk_size=32)(torch.eye(self.size).double()))

    @cached_property
    def _mean(self) -> float:
        """The mean eigenvalue, by Hutchinson's estimate."""
        signs = (
            torch.randint(2, (64, self.size), generator=torch.Generator().manual_seed(0)) * 2 - 1
        )
        return sum(v.dot(self.times(v)).item() for v in signs.double()) / signs.numel()
