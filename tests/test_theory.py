"""The leverage formulas against direct optimisation, in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from llm_unlearn import InputError
from llm_unlearn.curvature.exact import Dense, MatrixFree
from llm_unlearn.curvature.lowrank import LowRank
from llm_unlearn.curvature.spectrum import Spectrum
from llm_unlearn.theory import LocalModel, Regression


def same(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-8, rtol=1e-8)


def stationary(loss, start, steps=2):
    """Newton's method on the loss itself, by autograd."""
    for _ in range(steps):
        hessian = torch.func.jacrev(torch.func.grad(loss))(start)
        start = start - torch.linalg.solve(hessian, torch.func.grad(loss)(start))
    assert torch.func.grad(loss)(start).norm() < 1e-10
    return start


def regression(seed, features=4, retain=9, forget=3, ridge=0.1):
    torch.manual_seed(seed)
    x, y = torch.randn(retain + forget, features).double(), torch.randn(retain + forget).double()
    return Regression(x[:retain], y[:retain], x[retain:], y[retain:], ridge)


def optimum(p, rho, weights=1):
    def loss(theta):
        retain = (p.retain_x @ theta - p.retain_y).square().sum()
        forget = (weights * (p.forget_x @ theta - p.forget_y).square()).sum()
        return (retain - rho * forget) / (2 * p.n) + p.ridge * theta.square().sum() / 2

    return stationary(loss, torch.zeros(p.retain_x.shape[1]).double())


PROBLEMS = st.builds(
    regression,
    st.integers(0, 999),
    st.integers(1, 6),
    st.integers(2, 12),
    st.integers(1, 8),
    st.floats(0.01, 1),
)


@given(PROBLEMS)
def test_the_residual_identity_and_both_newton_steps(p):
    original, retrained = optimum(p, -1), optimum(p, 0)
    same(p.original, original)
    same(p.residual_after, p.forget_x @ retrained - p.forget_y)
    same(p.newton_step(), retrained - original)
    same(p.woodbury_step(), retrained - original)


@given(PROBLEMS, st.floats(0, 0.95), st.booleans())
def test_graddiffs_gap_and_its_bound(p, share, weighted):
    weights = torch.rand(len(p.forget_x)).double() if weighted else None
    rho = share * p.largest_stable_rho(weights)
    moved = optimum(p, rho, weights if weighted else 1) - optimum(p, 0)
    for x in (p.forget_x, p.retain_x):
        same(p.gap(x, rho, weights), x @ moved)
        assert weighted or (x @ moved).norm() <= p.bound(x, rho) + 1e-8


@given(PROBLEMS)
def test_the_minimum_ends_where_the_stability_number_reaches_one(p):
    largest = p.largest_stable_rho()
    squares = p.retain_x.T @ p.retain_x - largest * p.forget_x.T @ p.forget_x
    assert torch.linalg.eigvalsh(squares / p.n)[0] + p.ridge == pytest.approx(0, abs=1e-8)
    with pytest.raises(InputError, match=f"under {largest:.6g}".replace("+", r"\+")):
        p.gap(p.forget_x, 1.01 * largest)


@pytest.mark.parametrize(
    ("rho", "theta", "loss"), [(1 / 4, -1 / 3, 8 / 9), (1 / 2, -1, 2), (3 / 4, -3, 8)]
)
def test_the_one_dimensional_example(rho, theta, loss):
    """With n = 2, these rows make R = θ²/2 and F = (θ − 1)²/2."""
    x = torch.tensor([[2.0]]).double().sqrt()
    p = Regression(x, 0 * x[0], x, x[0])
    assert p.gap(torch.ones(1, 1).double(), rho).item() == pytest.approx(theta)
    assert (p.residual_after + p.gap(x, rho)).square().item() / 4 == pytest.approx(loss)
    assert p.largest_stable_rho() == pytest.approx(1)


def test_the_language_models_curvature_gives_the_same_leverage():
    p = regression(0)
    fisher = Spectrum.of(p.retain_x.T @ p.retain_x / p.n)
    solved = LowRank(fisher).solve(p.forget_x, p.ridge / fisher.mean.item())
    same(p.retain_x @ solved.T, p.cross_leverage)


def test_the_exact_curvatures_agree_on_damping():
    matrix, vectors = torch.diag(torch.arange(1.0, 6)).double(), torch.ones(2, 5).double()
    same(Dense(matrix).solve(vectors, 2), vectors / (matrix.diagonal() + 6))
    same(MatrixFree(matrix.mv, 5).solve(vectors), vectors / matrix.diagonal())


@pytest.mark.parametrize("dense_up_to", [0, 100])
def test_the_network_prediction_is_the_linear_one_on_a_linear_model(dense_up_to):
    p, model = regression(1), nn.Linear(4, 1, bias=False).double()
    model.weight.data[0] = optimum(p, 0)
    rows = (p.retain_x, p.retain_y), (p.forget_x, p.forget_y)
    local = LocalModel(
        model, lambda f, y: (f[:, 0] - y) ** 2 / 2, *rows, p.ridge, dense_up_to=dense_up_to
    )
    rho = 0.7 * p.largest_stable_rho()
    assert local.stability(rho) == pytest.approx(0.7)
    same(local.gap(p.retain_x, rho)[:, 0], p.gap(p.retain_x, rho))
    with pytest.raises(InputError, match="Give a ρ"):
        local.gap(p.retain_x, 2 * rho)


@pytest.mark.parametrize(("curvature", "order"), [("exact", 2), ("gauss_newton", 1)])
def test_the_error_on_a_network_shrinks_with_rho(curvature, order):
    torch.manual_seed(0)
    x, y = torch.randn(40, 3).double(), torch.randint(3, (40,))
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)).double()

    def local(**options):
        rows = (x[8:], y[8:]), (x[:8], y[:8])
        loss = lambda f, y: F.cross_entropy(f, y, reduction="none")  # noqa: E731
        return LocalModel(model, loss, *rows, 0.01, curvature, **options)

    start = local()
    theta = start.weights.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([theta], max_iter=500, line_search_fn="strong_wolfe")
    optimizer.step(
        lambda: (optimizer.zero_grad(), (f := start.retain_loss(theta)).backward(), f)[2]
    )
    retrained = stationary(start.retain_loss, theta.detach(), steps=5)
    nn.utils.vector_to_parameters(retrained, model.parameters())
    at = local()

    def error(rho):
        moved = stationary(lambda w: at.retain_loss(w) - rho * at.forget_loss(w), retrained, 5)
        return (at.outputs(moved, x) - at.outputs(retrained, x) - at.gap(x, rho)).norm()

    assert (error(2e-4) / error(1e-4)).log2().item() == pytest.approx(order, abs=0.05)
    same(local(dense_up_to=0).gap(x, 1e-3), at.gap(x, 1e-3))
