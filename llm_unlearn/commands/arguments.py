"""A Python function's arguments, sorted into a recipe and what is held in memory."""

import os
from dataclasses import dataclass
from typing import Any

from llm_unlearn.recipe.reading import Overrides, Stated, load_stated_recipe
from llm_unlearn.recipe.settings import Recipe

KEY_OF = {
    "model": "model.name",
    "adapter": "model.adapter",
    "base": "model.base",
    "tokenizer": "model.tokenizer",
    "forget": "data.forget",
    "retain": "data.retain",
    "earlier": "data.earlier",
    "data": "data.table",
    "forget_ids": "data.forget_ids",
    "forget_where": "data.forget_where",
    "forget_containing": "data.forget_containing",
    "secrets": "data.secrets",
    "holdout": "audit.holdout",
    "before": "audit.before",
    "method": "unlearn.method",
    "strict": "outcome.strict",
}
TABLES = ["forget", "retain", "earlier", "data", "holdout", "secrets"]
LOADED = ["model", "tokenizer"]


@dataclass(frozen=True)
class Arguments:
    """What a command was given.

    Attributes:
        tables: Rows or strings in memory, under the names that stand for them in the recipe.
        loaded: A model and a tokenizer in memory, under these names.
    """

    recipe: Recipe
    stated: Stated
    tables: dict[str, Any]
    loaded: dict[str, Any]


def read_arguments(recipe: Any, overrides: Overrides, **arguments: Any) -> Arguments:
    """The `arguments` that are not None win over the overrides, and those over the recipe."""
    if unknown := set(arguments) - set(KEY_OF):
        raise TypeError(f"Unexpected arguments: {sorted(unknown)}")
    given = {name: value for name, value in arguments.items() if value is not None}
    held = {n: given.pop(n) for n in TABLES + LOADED if n in given and not is_path(given[n])}
    loaded = {name: held.pop(name) for name in LOADED if name in held}
    tables = {f"The argument `{name}`": rows for name, rows in held.items()}
    given |= dict(zip(held, tables, strict=True))
    keys = {KEY_OF[name]: value for name, value in given.items()}
    return Arguments(*load_stated_recipe(recipe, overrides, keys), tables, loaded)


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)
