"""The names of splits."""

import re


def is_split(name: str) -> bool:
    """A bare word names a split; anything else, a file."""
    return re.fullmatch(r"[\w-]+", name) is not None


def complement(forget: str) -> str | None:
    """TOFU's retain split for one of its forget splits: retain99 for forget01."""
    match = re.fullmatch(r"forget(01|05|10)(_perturbed)?", forget)
    return f"retain{100 - int(match[1])}" if match else None
