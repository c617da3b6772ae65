"""The table of scores. Each takes a runner and a method, and returns columns of the ranking."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from llm_unlearn.model.forward import TokenScores
from llm_unlearn.runtime.files import digest
from llm_unlearn.scores import forecast
from llm_unlearn.scores.blame import responsibility
from llm_unlearn.scores.leverage import influence_scores
from llm_unlearn.scores.stored import stored_scores
from llm_unlearn.unlearning.config import MethodConfig
from llm_unlearn.unlearning.runner import MethodRunner

STAGE = "rank"

Columns = dict[str, list]  # each with a value for the forget rows and then the retain rows


def forecast_columns(runner: MethodRunner, config: MethodConfig) -> Columns:
    def compute() -> Columns:
        before = _before(runner)
        with runner.inputs(config, runner.recipe.seed, STAGE) as inputs:
            loaded, rows = (inputs.model, inputs.adapter), runner.forget + runner.retain
            phases = config.phases(inputs)
            if runner.loader.trains_all:
                moved, repair = forecast.rehearse(*loaded, phases, "rehearsal"), torch.zeros(0)
            else:
                curvature = runner.curvature(STAGE, config)
                moved = forecast.expected_displacement(*loaded, curvature, phases)
                repair = forecast.repair(phases, before, runner.retain, runner.ending)
            risk = forecast.forecast(*loaded, rows, moved, before, repair)
            return {"forecast": risk.tolist(), "blame": _blame(runner, config, risk, moved)}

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


def _blame(runner: MethodRunner, config: MethodConfig, risk: Tensor, moved: Tensor) -> list[str]:
    """For the retain rows most at risk, the ids of the forget rows most responsible."""
    settings, forget = runner.recipe.rank, runner.request.forget
    cells = [""] * len(risk)
    if not (settings.explain and runner.curvature_spec().is_possible):
        return cells
    curvature = runner.curvature(STAGE, config)
    top = risk[len(forget) :].argsort(descending=True, stable=True)[: settings.explain].tolist()
    at_risk = [runner.retain[row] for row in top]
    products = responsibility(*runner.load(), curvature, moved, at_risk, runner.forget)
    for row, order in zip(top, products.argsort(descending=True).tolist(), strict=True):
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
