"""Second-moment matrices too large to hold, reduced in one pass to their leading eigenpairs."""

from dataclasses import replace

import torch
from torch import Tensor

from llm_unlearn.curvature.spectrum import Spectrum
from llm_unlearn.errors import NumericalError

CHUNK = 2**16  # rows converted to float64 at a time


def is_held_whole(size: int, rank: int) -> bool:
    """A matrix that is barely larger than its sketch is quicker held whole."""
    return size <= 1.25 * rank


def probe(size: int, rank: int, like: Tensor) -> Tensor | None:
    """The fixed random matrix Ω of a sketch, or None if the matrix is held whole."""
    if is_held_whole(size, rank):
        return None
    return torch.randn(size, rank, generator=torch.Generator().manual_seed(0)).to(like)


class Sketch:
    """Accumulates M = XᵀX as XᵀZ and ZᵀZ, for Z = X Ω (Nyström; Tropp et al., 2017).

    They give XᵀP X, with P the projection on Z's columns. That holds for any Z, so Z may be rounded
    to the precision of X. Sketches add like M itself.
    """

    def __init__(self, size: int, omega: Tensor | None, like: Tensor) -> None:
        self.omega = omega
        rank = 0 if omega is None else omega.shape[1]
        self.image = like.new_zeros(size, rank or size)
        self.core = like.new_zeros(rank, rank)
        self.trace = like.new_zeros(())

    @property
    def sums(self) -> tuple[Tensor, ...]:
        return self.image, self.core, self.trace

    def add(self, vectors: Tensor) -> None:
        self.trace += (
            torch.linalg.vector_norm(vectors, dim=1, dtype=self.trace.dtype).square().sum()
        )
        if self.omega is None:
            add_product(self.image, vectors, vectors)
        else:
            probed = vectors @ self.omega.to(vectors)
            add_product(self.image, vectors, probed)
            add_product(self.core, probed, probed)

    def spectrum(self, count: float, name: str) -> Spectrum:
        """The spectrum of M / count. It is exact where M's rank is below the sketch's.

        The basis overwrites the sketch.
        """
        if not all(part.sum().isfinite() for part in self.sums):
            raise NumericalError(
                f"The curvature of {name} is not finite. Check the model's weights, "
                "or set model.dtype=float32."
            )
        if self.omega is None:
            whole = Spectrum.of(self.image / count)
            return replace(whole, basis=self.image.copy_(whole.basis))
        # M ≈ Y (ZᵀZ)⁻¹ Yᵀ = R Rᵀ for Y = XᵀZ, and R's left singular vectors are the basis.
        limits, core = torch.finfo(self.image.dtype), self.core.double()
        noise = 10 * limits.eps
        root = ridged_root(core, noise * core.norm() + limits.tiny)
        basis, gram = self.image, torch.zeros_like(root)
        for part in basis.split(CHUNK):
            r = torch.linalg.solve_triangular(root, part.double(), upper=True, left=False)
            gram.addmm_(r.T, r)
            part.copy_(r)
        values, turn = torch.linalg.eigh(gram)
        kept = values > noise * values[-1]
        turn = (turn * torch.where(kept, values.abs().rsqrt(), 0)).to(basis)
        for part in basis.split(CHUNK):
            part.copy_(part @ turn)
        # What the sketch missed is spread evenly over all directions.
        rest = (self.trace - values[kept].sum()).clamp(min=0) / len(basis)
        values = torch.where(kept, values, 0) + rest
        return Spectrum(basis, (values / count).to(basis), (rest / count).to(basis))


def ridged_root(matrix: Tensor, ridge: Tensor) -> Tensor:
    """U with UᵀU = matrix + ridge. Rounding in long sums may call for a larger ridge."""
    shifted = matrix + ridge * torch.eye(len(matrix)).to(matrix)
    root, failed = torch.linalg.cholesky_ex(shifted, upper=True)
    return ridged_root(matrix, 10 * ridge) if failed else root


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += leftᵀ right. Bfloat16 is multiplied as it is, and summed in `total`'s precision."""
    if left.dtype == total.dtype:
        total.addmm_(left.T, right)
    elif total.is_cuda:
        total += torch.mm(left.T, right, out_dtype=total.dtype)
    else:
        setting = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        before, setting.fp32_precision = setting.fp32_precision, "bf16"
        try:
            total.addmm_(left.to(total).T, right.to(total))
        finally:
            setting.fp32_precision = before
