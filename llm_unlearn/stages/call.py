"""From a Python function's arguments, which may be tables and models in memory, to a job."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_unlearn.errors import InputError
from llm_unlearn.recipe.reading import Overrides, load_recipe
from llm_unlearn.stages.outputs import inputs_of, require_apart, require_table_path

if TYPE_CHECKING:
    from llm_unlearn.stages.job import Job

KEY_OF = {
    "model": "model.name",
    "adapter": "model.adapter",
    "tokenizer": "model.tokenizer",
    "forget": "data.forget",
    "retain": "data.retain",
    "earlier": "data.earlier",
    "data": "data.table",
    "forget_ids": "data.forget_ids",
    "forget_where": "data.forget_where",
    "holdout": "audit.holdout",
    "method": "unlearn.method",
    "strict": "outcome.strict",
}
TABLES = ["forget", "retain", "earlier", "data", "holdout"]
LOADED = ["model", "tokenizer"]


def is_place(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


class Call:
    """Checks the recipe and the output at once. Only `job` imports torch."""

    def __init__(self, recipe: Any, overrides: Overrides, **arguments: Any) -> None:
        if unknown := set(arguments) - set(KEY_OF):
            raise TypeError(f"Unexpected arguments: {sorted(unknown)}")
        given = {n: v for n, v in arguments.items() if v is not None and v is not False}
        held = {n: given.pop(n) for n in TABLES + LOADED if n in given and not is_place(given[n])}
        self._loaded = {name: held.pop(name) for name in LOADED if name in held}
        self._tables = {f"The argument `{name}`": rows for name, rows in held.items()}
        given |= dict(zip(held, self._tables, strict=True))
        self._sources = recipe, overrides, {KEY_OF[name]: value for name, value in given.items()}
        self.recipe = load_recipe(*self._sources)
        self._home: Path | None = None

    def into_folder(self, out: Any, *other_inputs: Any) -> Call:
        require_apart(Path(out), [*inputs_of(self.recipe), *other_inputs])
        self._home = Path(out).parent
        return self

    def into_table(self, out: Any) -> Call:
        if out:
            require_table_path(Path(out), inputs_of(self.recipe))
            self._home = Path(out).parent
        return self

    @contextmanager
    def job(self) -> Iterator[Job]:
        """A loaded model is copied to a temporary folder, so the caller's is never changed."""
        from llm_unlearn.runtime.processes import shared_scratch
        from llm_unlearn.stages.job import Job

        with ExitStack() as held:
            recipe, origin = self.recipe, None
            if self._loaded:
                copies = self._copies(Path(held.enter_context(tempfile.TemporaryDirectory())))
                recipe = load_recipe(*self._sources, copies)
                origin = getattr(self._loaded.get("model"), "name_or_path", None)
            home = self._home or held.enter_context(shared_scratch())
            yield Job(recipe, home, tables=self._tables, origin=origin)

    def _copies(self, folder: Path) -> dict[str, Any]:
        from llm_unlearn.model.saving import save_loaded

        keys: dict[str, Any] = {}
        if "tokenizer" in self._loaded:
            self._loaded["tokenizer"].save_pretrained(folder / "tokenizer")
            keys["model.tokenizer"] = folder / "tokenizer"
        if (model := self._loaded.get("model")) is None:
            return keys
        keys["model.name"], adapter = save_loaded(model, folder)
        if adapter and self.recipe.model.adapter:
            raise InputError("The model has an adapter already. Leave out `adapter`.")
        if "model.tokenizer" not in keys and not self.recipe.model.tokenizer:
            raise InputError("A loaded model needs its tokenizer. Give `tokenizer`.")
        return keys | ({"model.adapter": adapter} if adapter else {})
