"""Exact curvatures for small models: as a matrix, or only as its products with vectors."""

from collections.abc import Callable
from dataclasses import dataclass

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

    def solve(self, vectors: Tensor) -> Tensor:
        """Undamped, since the mean eigenvalue is not known."""
        solutions = [cg(self.for_scipy(), vector.numpy(), rtol=1e-10) for vector in vectors]
        if any(failed for _, failed in solutions):
            raise NumericalError("Conjugate gradients did not converge. Raise `ridge`.")
        return torch.stack([torch.from_numpy(solution) for solution, _ in solutions])

    def for_scipy(self) -> LinearOperator:
        def times(vector: object) -> object:
            return self.times(torch.tensor(vector).flatten()).numpy()

        return LinearOperator((self.size, self.size), times, dtype=float)

    def dense(self) -> Dense:
        return Dense(torch.vmap(self.times, chunk_size=32)(torch.eye(self.size).double()))
