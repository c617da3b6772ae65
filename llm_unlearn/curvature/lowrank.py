"""The leading eigenpairs of the Fisher matrix of whole rows."""

from dataclasses import dataclass

from torch import Tensor

from llm_unlearn.curvature.spectrum import Spectrum, hard, soft


@dataclass(frozen=True)
class LowRank:
    """H = mean over rows of g gᵀ, in one block. Its inverse is Woodbury's identity."""

    fisher: Spectrum

    def solve(self, vectors: Tensor, damping: float) -> Tensor:
        shift = damping * self.fisher.mean
        return self.filter(vectors, damping) / shift if shift > 0 else vectors * 0

    def filter(self, vectors: Tensor, damping: float) -> Tensor:
        return self.fisher.shrink(vectors, damping, vectors.new_ones(()), soft)

    def project(self, vectors: Tensor, damping: float) -> Tensor:
        return self.fisher.shrink(vectors, damping, vectors.new_ones(()), hard)
