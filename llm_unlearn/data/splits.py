"""The names of splits."""

import re

SPLIT = re.compile(r"((?:[\w-]+:)?[\w-]+)(?:\[(-?\d+)?:(-?\d+)?\])?")


def is_split(name: str) -> bool:
    """A split is `word` or `configuration:word`, and `[start:stop]` after it picks some rows.

    Anything else names a file.
    """
    return SPLIT.fullmatch(name) is not None


def split_and_slice(name: str) -> tuple[str, slice]:
    """For `retain99[-1960:]`, return `retain99` and `slice(-1960, None)`."""
    match = SPLIT.fullmatch(name)
    assert match
    return match[1], slice(*(int(end) if end else None for end in match.groups()[1:]))


def complement(forget: str) -> str | None:
    """TOFU's retain split for one of its forget splits: retain99 for forget01."""
    match = re.fullmatch(r"forget(01|05|10)(_perturbed)?", forget)
    return f"retain{100 - int(match[1])}" if match else None
