"""The table of scores. Each takes a runner and a method, and returns columns of the ranking."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from llm_unlearn.data.tokens import Example
from llm_unlearn.metrics.at_risk import AT_RISK
from llm_unlearn.model.forward import TokenScores
from llm_unlearn.runtime.files import digest
from llm_unlearn.scores import erase_forecast, forecast
from llm_unlearn.scores.blame import edit_responsibility, responsibility
from llm_unlearn.scores.leverage import influence_scores
from llm_unlearn.scores.stored import stored_scores
from llm_unlearn.unlearning.config import MethodConfig
from llm_unlearn.unlearning.editor import Editor
from llm_unlearn.unlearning.inputs import MethodInputs
from llm_unlearn.unlearning.runner import MethodRunner

STAGE = "rank"

Columns = dict[str, list]  # each with a value for the forget rows and then the retain rows


def forecast_columns(runner: MethodRunner, config: MethodConfig) -> Columns:
    def compute() -> Columns:
        before = _before(runner)
        with runner.inputs(config, runner.recipe.seed, STAGE) as inputs:
            by = _by_edits if runner.forecasts_by_edits(config) else _by_rehearsal
            risk, blame = by(runner, config, inputs, before)
        return {"forecast": risk.tolist(), "blame": blame}

    settings = runner.recipe.rank.model_dump(include={"explain", "blame"})
    settings["can_blame"] = runner.curvature_spec().is_possible
    inputs = _method_inputs(runner, config) | settings
    return _cached(runner, "forecast", f"forecasting {config.method}", inputs, compute)


def pilot_columns(runner: MethodRunner, config: MethodConfig) -> Columns:
    def compute() -> Columns:
        before, rows = _before(runner), runner.forget + runner.retain
        with runner.inputs(config, runner.recipe.seed, STAGE) as inputs:
            shifts = forecast.pilot(*runner.load(), config.phases(inputs), rows, before)
        return {"pilot": shifts.tolist()}

    return _cached(
        runner, "pilot", f"a short run of {config.method}", _method_inputs(runner, config), compute
    )


def influence_columns(runner: MethodRunner) -> Columns:
    """`leverage` and `grad_norm`, which come from the same gradients."""
    damping = runner.recipe.curvature.damping

    def compute() -> Columns:
        curvature, rows = runner.curvature(STAGE), (runner.forget, runner.retain)
        found = influence_scores(*runner.load(), curvature, damping, *rows)
        return {name: values.tolist() for name, values in found.items()}

    return _cached(
        runner, "influence", "scoring each row's gradient", {"damping": damping}, compute
    )


SCORES: dict[str, Callable[[MethodRunner, MethodConfig], Columns]] = {
    "forecast": forecast_columns,
    "pilot": pilot_columns,
    "leverage": lambda runner, _: {"leverage": influence_columns(runner)["leverage"]},
    "grad_norm": lambda runner, _: {"grad_norm": influence_columns(runner)["grad_norm"]},
    "loss": lambda runner, _: {"loss": _before(runner).nll.tolist()},
}


def _before(runner: MethodRunner) -> TokenScores:
    return stored_scores(
        runner.store,
        STAGE,
        runner.loader,
        runner.request,
        lambda: runner.load()[0],
        in_training=True,
    )


def _by_rehearsal(
    runner: MethodRunner, config: MethodConfig, inputs: MethodInputs, before: TokenScores
) -> tuple[Tensor, list[str]]:
    loaded, phases = (inputs.model, inputs.adapter), config.phases(inputs)
    if runner.loader.trains_all:
        moved, repair = forecast.rehearse(*loaded, phases, "rehearsal"), torch.zeros(0)
    else:
        moved = forecast.expected_displacement(*loaded, runner.curvature(STAGE, config), phases)
        repair = forecast.repair(phases, before, runner.forget, runner.retain, runner.ending)
    risk = forecast.forecast(*loaded, runner.forget + runner.retain, moved, before, repair)

    def products(rows: list[Example]) -> Tensor:
        return responsibility(*loaded, runner.curvature(STAGE, config), moved, rows, runner.forget)

    least = -torch.inf if runner.curvature_spec().is_possible else torch.inf
    return risk, _blame(runner, risk, least, products)


def _by_edits(
    runner: MethodRunner, config: MethodConfig, inputs: MethodInputs, before: TokenScores
) -> tuple[Tensor, list[str]]:
    editor = Editor.of(inputs, config.pace)
    moved = erase_forecast.first_pass(config, editor)
    risk = erase_forecast.forecast(config, editor, runner.forget, runner.retain, moved, before)
    products = partial(edit_responsibility, editor, moved, forget_rows=len(runner.forget))
    return risk, _blame(runner, risk, AT_RISK, products)


def _blame(
    runner: MethodRunner, risk: Tensor, least: float, products: Callable[[list[Example]], Tensor]
) -> list[str]:
    """For the retain rows most at risk, the ids of the forget rows most responsible.

    Args:
        least: Only rows with a higher risk are explained.
        products: Returns each forget row's responsibility for each of the given rows.
    """
    settings, forget = runner.recipe.rank, runner.request.forget
    cells, own = [""] * len(risk), risk[len(forget) :]
    ranked = own.argsort(descending=True, stable=True)[: settings.explain].tolist()
    if top := [row for row in ranked if own[row] > least]:
        orders = products([runner.retain[row] for row in top]).argsort(descending=True).tolist()
        for row, order in zip(top, orders, strict=True):
            cells[len(forget) + row] = "; ".join(forget[at].id for at in order[: settings.blame])
    return cells


def _method_inputs(runner: MethodRunner, config: MethodConfig) -> dict[str, Any]:
    return {"method": runner.describe(config), "seed": runner.recipe.seed}


def _cached(
    runner: MethodRunner,
    name: str,
    activity: str,
    inputs: dict[str, Any],
    compute: Callable[[], Columns],
) -> Columns:
    common = runner.digests | {"curvature": digest(runner.curvature_spec().describe())}
    return runner.store.cached_json(STAGE, name, activity, common | inputs, compute)
