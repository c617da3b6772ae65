"""The failures that a user can act on. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


class UnlearnError(Exception):
    """A failure whose message names the cause and the fix."""

    exit_status = 1


class InputError(UnlearnError, ValueError):
    """A recipe, data file, model or output path that cannot be used as it is."""

    exit_status = 2


class NumericalError(UnlearnError, ArithmeticError):
    """A loss, weight or factor that is not finite."""


class OutcomeError(UnlearnError):
    """The work finished, but the unlearning failed or the model did not pass its audit.

    Attributes:
        result: What the function returns with `strict=False`.
    """

    exit_status = 3

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class Interrupted(UnlearnError):
    """Training stopped on TERM after writing a checkpoint."""

    exit_status = 143


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a mistyped word."""
    return f"Did you mean {get_close_matches(word, list(choices), n=1, cutoff=0)[0]}?"


def first_few(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, escaped for a terminal, and a count of the others."""
    names = [repr(item) for item in items]
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
