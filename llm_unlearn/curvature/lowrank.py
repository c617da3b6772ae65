"""The leading eigenpairs of the Fisher matrix of whole rows."""

from dataclasses import dataclass

from torch import Tensor

from llm_unlearn.curvature.spectrum import Spectrum


@dataclass(frozen=True)
class LowRank:
    """H = mean over rows of g gᵀ, in one block. Its inverse is Woodbury's identity."""

    fisher: Spectrum

    def solve(self, vectors: Tensor, damping: float) -> Tensor:
        fisher, shift = self.fisher, damping * self.fisher.mean
        if shift == 0:
            return vectors * 0
        return fisher.rescale(vectors, 1 / (fisher.values + shift), 1 / (fisher.rest + shift))

    def pull(self, start: Tensor, now: Tensor) -> Tensor:
        return self.fisher.times(now - start)
