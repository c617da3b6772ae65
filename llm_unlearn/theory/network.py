"""Any small torch model, where the formulas hold near the retrained weights."""

from collections.abc import Callable
from copy import deepcopy
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from scipy.linalg import eigh
from scipy.sparse.linalg import eigsh
from torch import Tensor, func, nn

from llm_unlearn.curvature.exact import Dense, MatrixFree
from llm_unlearn.errors import InputError
from llm_unlearn.theory.linear import require_stable

Rows = tuple[Tensor, Tensor]  # inputs, labels
Product = Callable[[Tensor], Tensor]


class LocalModel:
    """Predicts GradDiff's outputs from the retrained model alone. In float64, on a CPU.

    R is the retain rows' summed loss over n, plus λ‖θ‖²/2, and F the forget rows' over n.

    Args:
        retrained: A model at a minimum of R. It is copied.
        loss: From outputs and labels to each row's loss.
        ridge: λ, which also damps H.
        curvature: H: the Gauss-Newton matrix of R, its exact Hessian, or I as a baseline.
        dense_up_to: Above this many weights no matrix is formed.
    """

    def __init__(
        self,
        retrained: nn.Module,
        loss: Callable[[Tensor, Tensor], Tensor],
        retain: Rows,
        forget: Rows,
        ridge: float,
        curvature: Literal["gauss_newton", "exact", "identity"] = "gauss_newton",
        dense_up_to: int = 2000,
    ) -> None:
        self.model, self.loss, self.ridge = deepcopy(retrained).cpu().double().eval(), loss, ridge
        self.retain, self.forget = ((_double(x), _double(y)) for x, y in (retain, forget))
        self.n = len(retain[0]) + len(forget[0])
        self._parameters = {n: p for n, p in self.model.named_parameters() if p.requires_grad}
        self.weights = nn.utils.parameters_to_vector(self._parameters.values()).detach()
        self.is_dense = len(self.weights) <= dense_up_to
        self._retain_times = self._curvature(curvature)
        self._forget_times = self._gauss_newton(self.forget)

    def outputs(self, weights: Tensor, x: Tensor) -> Tensor:
        parts = weights.split([p.numel() for p in self._parameters.values()])
        named = {n: w.view_as(p) for (n, p), w in zip(self._parameters.items(), parts, strict=True)}
        return func.functional_call(self.model, named, (_double(x),))

    def retain_loss(self, weights: Tensor) -> Tensor:
        return self._summed(weights, self.retain) + self.ridge * weights.square().sum() / 2

    def forget_loss(self, weights: Tensor) -> Tensor:
        return self._summed(weights, self.forget)

    def gap(self, x: Tensor, rho: float) -> Tensor:
        """Δ_a ≈ (ρ/n) K_af (I − (ρ/n) B_f K_ff)⁻¹ δ_f.

        It is computed as J_a (H − ρ H_f)⁻¹ ρ ∇F, with H_f = J_fᵀB_f J_f/n, which needs one solve.
        """
        require_stable(rho, self.largest_stable_rho)
        push = rho * func.grad(self.forget_loss)(self.weights)
        if self.is_dense:
            retain, forget = self._matrices
            (step,) = Dense(retain - rho * forget).solve(push[None])
        else:
            both = self._operator(lambda v: self._retain_times(v) - rho * self._forget_times(v))
            (step,) = both.solve(push[None])
        return func.jvp(lambda w: self.outputs(w, x), (self.weights,), (step,))[1].detach()

    def stability(self, rho: float) -> float:
        """(ρ/n) λ_max(B_f K_ff), which is ρ λ_max(H⁻¹ H_f)."""
        return rho / self.largest_stable_rho

    @cached_property
    def largest_stable_rho(self) -> float:
        if self.is_dense:
            retain, forget = self._matrices
            if torch.linalg.cholesky_ex(retain).info:
                raise InputError(
                    "H is not positive definite. Train to a minimum, or raise `ridge`."
                )
            largest = eigh(forget, retain, eigvals_only=True)[-1]
        else:
            a, m = (self._operator(t).for_scipy() for t in (self._forget_times, self._retain_times))
            start = np.random.default_rng(0).normal(size=len(self.weights))
            (largest,), _ = eigsh(a, 1, m, which="LA", v0=start, tol=1e-8)
        return 1 / float(largest) if largest > 0 else torch.inf

    @cached_property
    def _matrices(self) -> list[Tensor]:
        return [self._operator(t).dense().matrix for t in (self._retain_times, self._forget_times)]

    def _operator(self, times: Product) -> MatrixFree:
        return MatrixFree(lambda vector: times(vector).detach(), len(self.weights))

    def _summed(self, weights: Tensor, rows: Rows) -> Tensor:
        return self.loss(self.outputs(weights, rows[0]), rows[1]).sum() / self.n

    def _curvature(self, kind: str) -> Product:
        if kind == "gauss_newton":
            times = self._gauss_newton(self.retain)
            return lambda vector: times(vector) + self.ridge * vector
        if kind == "exact":
            return _transposed(func.grad(self.retain_loss), self.weights)[1]
        if kind == "identity":
            return torch.clone
        raise InputError(f"There is no curvature {kind!r}. Give gauss_newton, exact or identity.")

    def _gauss_newton(self, rows: Rows) -> Product:
        """v ↦ JᵀB J v / n."""
        outputs, back = _transposed(lambda w: self.outputs(w, rows[0]), self.weights)
        _, forth = _transposed(back, torch.zeros_like(outputs))
        _, bend = _transposed(func.grad(lambda f: self.loss(f, rows[1]).sum() / self.n), outputs)
        return lambda vector: back(bend(forth(vector)))


def _transposed(function: Product, at: Tensor) -> tuple[Tensor, Product]:
    """The function's value, and the product with its Jacobian's transpose."""
    value, product, *_ = func.vjp(function, at)
    return value, lambda vector: product(vector)[0]


def _double(tensor: Tensor) -> Tensor:
    return tensor.cpu().double() if tensor.is_floating_point() else tensor.cpu()
