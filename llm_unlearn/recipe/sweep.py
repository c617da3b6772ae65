"""A recipe's `sweep` as one recipe for each combination of values, and the names that they get."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from pathlib import Path
from typing import Any

from llm_unlearn.errors import InputError
from llm_unlearn.recipe.reading import LOCATIONS, with_values
from llm_unlearn.recipe.settings import Recipe
from llm_unlearn.runtime.files import digest

PRIVATE = (
    "its values are private, so they cannot name a folder. Sweep data.forget_ids over files of "
    "ids, or give each request its own --out"
)
CANNOT_BE_SWEPT = {
    "data.forget_where": PRIVATE,
    "data.forget_containing": PRIVATE,
    "methods": "a run tries each method already. List them under `methods`",
    "seeds": "a run tries each seed already. List them under `seeds`",
    "sweep": "it is the sweep itself. List every key in one sweep",
}
LONGEST_VALUE, LONGEST_NAME = 32, 160


@dataclass(frozen=True)
class Settings:
    """Some of a sweep's keys, each with its value as short text that is safe in a file name."""

    pairs: tuple[tuple[str, str], ...] = ()

    def __str__(self) -> str:
        """As tables show them: `lora.rank=4 unlearn.lr=0.0001`."""
        return " ".join(f"{key}={text}" for key, text in self.pairs)

    @property
    def swept(self) -> list[str]:
        return [key for key, _ in self.pairs]

    def only(self, kept: Iterable[str]) -> Settings:
        wanted = set(kept)
        return replace(self, pairs=tuple(pair for pair in self.pairs if pair[0] in wanted))

    def folder(self, head: str = "", seed: int | None = None) -> str:
        """A name such as `npo-unlearn.lr_0.0001-seed0`; without settings, `npo-seed0`."""
        middle = "-".join(f"{key}_{text}" for key, text in self.pairs)
        parts = [head, _safe(middle, LONGEST_NAME), "" if seed is None else f"seed{seed}"]
        return "-".join(filter(None, parts))


def title(name: str, settings: object = "", seed: int | None = None) -> str:
    """How summaries and reports name a model: `npo unlearn.lr=0.0001, seed 0`."""
    return f"{name} {settings}".strip() + ("" if seed is None else f", seed {seed}")


def combinations(recipe: Recipe) -> dict[Settings, Recipe]:
    """Every combination, the keys in alphabetical order. Without a sweep, the recipe itself."""
    if not recipe.sweep:
        return {Settings(): recipe}
    for key, values in recipe.sweep.items():
        _require_sweepable(key, values)
    choices = [_choices(recipe, key) for key in sorted(recipe.sweep)]
    return {
        Settings(tuple((key, text) for key, text, _ in chosen)): with_values(
            recipe, {key: value for key, _, value in chosen}
        )
        for chosen in product(*choices)
    }


def _require_sweepable(key: str, values: list) -> None:
    for name, reason in CANNOT_BE_SWEPT.items():
        if f"{key}.".startswith(f"{name}."):
            raise InputError(f"{name} cannot be swept: {reason}.")
    if not values or any(isinstance(value, dict) for value in values):
        raise InputError(
            f"sweep.{key} needs a list of values for one key, as in {{unlearn.lr: [1e-4, 2e-4]}}."
        )


def _choices(recipe: Recipe, key: str) -> list[tuple[str, str, Any]]:
    """(key, text, value) for each of a key's values, as checked: 1e-4 and 0.0001 are the same."""
    dumps = (with_values(recipe, {key: value}).model_dump() for value in recipe.sweep[key])
    values = [reduce(dict.__getitem__, key.split("."), dump) for dump in dumps]
    texts = list(map(_as_text, values))
    if key in LOCATIONS:
        names = [Path(text).name for text in texts]
        texts = [  # a path goes by its last part, if that tells it from the others
            name if name and names.count(name) == 1 else _in_full(text)
            for name, text in zip(names, texts, strict=True)
        ]
    if len(set(texts)) < len(texts):
        raise InputError(f"sweep.{key} repeats a value. List each value once.")
    return [(key, _safe(t, LONGEST_VALUE), v) for t, v in zip(texts, values, strict=True)]


def _in_full(location: str) -> str:
    """The same from any working directory. A hub name stays as it is."""
    return str(Path(location).resolve()) if Path(location).exists() else location


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return "+".join(map(_as_text, value)) or "none"
    if isinstance(value, str):
        return value
    return "null" if value is None else str(value).lower().removesuffix(".0")


def _safe(text: str, longest: int) -> str:
    """Text for a file name. If any has to be changed or cut, a hash keeps it apart from others."""
    safe = re.sub(r"[^A-Za-z0-9_.+-]+", "_", text)[-longest:]
    return text if safe == text else f"{safe.strip('_.-')}_{digest(text)[:6]}"
