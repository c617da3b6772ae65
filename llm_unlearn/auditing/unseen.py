"""Comparing rows with what their NLL would be if the model had never seen them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llm_unlearn.auditing.evidence import Table

Array = NDArray[np.float64]

STANDARD_ERRORS = 2.8  # which a model that never saw the rows exceeds once in 400 times
SMOOTHING = 5.0  # nats added to both sides of a row's ratio, so that a few tokens decide nothing
MIN_OWN_TOKENS = 4  # in all rows together, for a comparison to be made
KNOWING_BASE = 0.25  # a base whose NLL on the rows is a smaller share of that on controls saw them


class Limits(NamedTuple):
    """The least and the greatest share of its expected NLL that a row may have."""

    low: float
    high: float


# Each is outside of what retrained models gave on 1,000 unseen rows of TOFU.
BY_REFERENCE, BY_BASE, BY_LENGTH = Limits(0.5, 2.0), Limits(0.33, 2.5), Limits(0.17, 3.0)


class Comparison(NamedTuple):
    """Some rows against their expected NLL.

    Attributes:
        advantage: 1 − NLL / expected NLL, over all rows.
        error: The margin of sampling error of `advantage`.
        too_likely, too_unlikely: The positions of the rows that are outside of their limits.
    """

    advantage: float
    error: float
    too_likely: list[int]
    too_unlikely: list[int]


def column(table: Table, name: str) -> Array:
    return np.array([record[name] for record in table], dtype=float)


def against_reference(
    nll: Sequence[float], reference: Sequence[float], tokens: Array
) -> Comparison:
    """Compare rows' mean NLLs with those of the same rows under a retrained model."""
    ours, theirs = np.array(nll), np.array(reference)
    outliers = _outliers(ours * tokens, theirs * tokens, BY_REFERENCE)
    # Two retrainings differ on a row by about a tenth of its NLL.
    error = STANDARD_ERRORS * 0.1 / np.sqrt(len(ours))
    return Comparison(float(1 - ours.mean() / max(theirs.mean(), 1e-9)), float(error), *outliers)


def against_controls(rows: Table, controls: Table) -> Comparison | None:
    """Compare rows' own tokens with those of rows that the same model never saw.

    A row's expected NLL is its difficulty times the controls' NLL per difficulty. The difficulty
    is the base model's NLL where there is a base that never saw the rows, and else the number of
    own tokens. None if there are too few own tokens.
    """
    if min(column(table, "own_tokens").sum() for table in (rows, controls)) < MIN_OWN_TOKENS:
        return None
    by_base = has_naive_base(rows, controls)
    difficulty = "base_own_nll" if by_base else "own_tokens"
    ours, theirs = column(rows, "own_nll"), column(controls, "own_nll")
    rate = theirs.sum() / column(controls, difficulty).sum()
    expected, fitted = (rate * column(table, difficulty) for table in (rows, controls))
    # The variance of a sum of NLLs grows with its size, at the rate that the controls show.
    variance = (
        np.square(theirs - fitted).sum() / fitted.sum() * len(controls) / max(len(controls) - 1, 1)
    )
    error = STANDARD_ERRORS * np.sqrt(variance * (1 / expected.sum() + 1 / fitted.sum()))
    outliers = _outliers(ours, expected, BY_BASE if by_base else BY_LENGTH)
    return Comparison(float(1 - ours.sum() / expected.sum()), float(error), *outliers)


def has_naive_base(rows: Table, controls: Table) -> bool:
    """Whether there is a base model, and it finds the rows about as hard as the controls."""
    if rows[0]["base_own_nll"] is None:
        return False
    ours, theirs = (
        column(table, "base_own_nll").sum() / max(column(table, "own_tokens").sum(), 1)
        for table in (rows, controls)
    )
    return bool(ours > KNOWING_BASE * theirs)


def _outliers(nll: Array, expected: Array, limits: Limits) -> tuple[list[int], list[int]]:
    ratio = (nll + SMOOTHING) / (expected + SMOOTHING)
    return np.flatnonzero(ratio < limits.low).tolist(), np.flatnonzero(ratio > limits.high).tolist()
