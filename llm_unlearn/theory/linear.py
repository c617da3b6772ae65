"""Ridge regression, where the formulas are exact.

With n rows in all, R(θ) = ‖X_r θ − y_r‖²/2n + λ‖θ‖²/2 and F(θ) = ‖X_f θ − y_f‖²/2n.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from llm_unlearn.curvature.downdated import Downdated
from llm_unlearn.curvature.exact import Dense
from llm_unlearn.errors import InputError


def require_stable(rho: float, largest: float) -> None:
    if not 0 <= rho < largest:
        raise InputError(
            f"R − ρF has no minimum near the retrained model at ρ = {rho:g}. "
            f"Give a ρ from 0 to under {largest:.6g}."
        )


@dataclass(frozen=True)
class Regression:
    """Inputs are (rows, features), and labels (rows,) or (rows, outputs), best in float64.

    Where a method takes `weights`, they are the fixed (forget rows,) diagonal of W, at least 0.
    """

    retain_x: Tensor
    retain_y: Tensor
    forget_x: Tensor
    forget_y: Tensor
    ridge: float = 0.0

    @property
    def n(self) -> int:
        return len(self.retain_x) + len(self.forget_x)

    @cached_property
    def curvature(self) -> Dense:
        """H = X_rᵀX_r/n + λI."""
        x = self.retain_x
        matrix = x.T @ x / self.n + self.ridge * torch.eye(x.shape[1]).to(x)
        if torch.linalg.matrix_rank(matrix, hermitian=True) < len(matrix):
            raise InputError("The retain rows do not determine θ. Give a larger `ridge`.")
        return Dense(matrix)

    @cached_property
    def _whole(self) -> Dense:
        """A = H + X_fᵀX_f/n."""
        return Dense(self.curvature.matrix + self.forget_x.T @ self.forget_x / self.n)

    @cached_property
    def original(self) -> Tensor:
        """θ*, which minimises R + F."""
        pull = self.retain_x.T @ self.retain_y + self.forget_x.T @ self.forget_y
        return torch.linalg.solve(self._whole.matrix, pull / self.n)

    @cached_property
    def residual_before(self) -> Tensor:
        """e⁺: θ*'s predictions on the forget rows, less their labels."""
        return self.forget_x @ self.original - self.forget_y

    @cached_property
    def residual_after(self) -> Tensor:
        """e⁻ = (I + K_ff/n) e⁺, the same of the retrained model."""
        return self.residual_before + self.self_leverage @ self.residual_before / self.n

    def leverage(self, x: Tensor) -> Tensor:
        """K_af = X_a H⁻¹X_fᵀ."""
        return x @ self._solved.T

    @cached_property
    def _solved(self) -> Tensor:
        return self.curvature.solve(self.forget_x)

    @cached_property
    def self_leverage(self) -> Tensor:
        """K_ff."""
        return self.leverage(self.forget_x)

    @property
    def cross_leverage(self) -> Tensor:
        """K_rf."""
        return self.leverage(self.retain_x)

    def newton_step(self) -> Tensor:
        """θ_r − θ* = H⁻¹X_fᵀe⁺/n."""
        return self._solved.T @ self.residual_before / self.n

    def woodbury_step(self) -> Tensor:
        """The same from A and the forget rows alone."""
        retain = Downdated.of(self._whole, self.forget_x / self.n**0.5, 0, most_leverage=1)
        return retain.solve(self.forget_x, 0).T @ self.residual_before / self.n

    def stability(self, rho: float, weights: Tensor | None = None) -> float:
        """s = (ρ/n) λ_max(W K_ff). R − ρF has a minimum only if s < 1."""
        root = self._diagonal(weights).sqrt()
        return rho / self.n * torch.linalg.eigvalsh(root @ self.self_leverage @ root)[-1].item()

    def largest_stable_rho(self, weights: Tensor | None = None) -> float:
        return 1 / number if (number := self.stability(1, weights)) > 0 else torch.inf

    def gap(self, x: Tensor, rho: float, weights: Tensor | None = None) -> Tensor:
        """GradDiff's outputs less the retrained model's: (ρ/n) K_af (I − (ρ/n) W K_ff)⁻¹ W e⁻."""
        require_stable(rho, self.largest_stable_rho(weights))
        push = rho / self.n * self._diagonal(weights)
        feedback = self._diagonal(None) - push @ self.self_leverage
        return self.leverage(x) @ torch.linalg.solve(feedback, push @ self.residual_after)

    def bound(self, x: Tensor, rho: float) -> float:
        """‖gap‖ ≤ (ρ/n) ‖K_af‖₂ ‖e⁻‖ / (1 − s)."""
        require_stable(rho, self.largest_stable_rho())
        reach = torch.linalg.matrix_norm(self.leverage(x), ord=2) * self.residual_after.norm()
        return rho / self.n * reach.item() / (1 - self.stability(rho))

    def _diagonal(self, weights: Tensor | None) -> Tensor:
        ones = self.forget_x.new_ones(len(self.forget_x))
        if weights is not None and (weights.shape != ones.shape or (weights < 0).any()):
            raise InputError("Give one weight, of at least 0, for each forget row.")
        return torch.diag(ones if weights is None else weights.to(ones))
