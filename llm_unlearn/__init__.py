"""Forecast what unlearning will damage, unlearn, and compare with a retrained model."""

from llm_unlearn.api import (
    audit,
    compare,
    correlate,
    export,
    fetch,
    finetune,
    measure,
    rank,
    report,
    run,
    trials,
    unlearn,
)
from llm_unlearn.errors import InputError, NumericalError, OutcomeError, UnlearnError
from llm_unlearn.version import __version__

__all__ = [
    "InputError",
    "NumericalError",
    "OutcomeError",
    "UnlearnError",
    "__version__",
    "audit",
    "compare",
    "correlate",
    "export",
    "fetch",
    "finetune",
    "measure",
    "rank",
    "report",
    "run",
    "trials",
    "unlearn",
]
