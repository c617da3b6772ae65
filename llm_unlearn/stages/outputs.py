"""Checks on where a command will write, made before it starts to work."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

from llm_unlearn.errors import InputError
from llm_unlearn.recipe.settings import Recipe


def inputs_of(recipe: Recipe) -> list[str | None]:
    model, data = recipe.model, recipe.data
    models = [model.name, model.adapter, model.tokenizer, recipe.retrain.model]
    models += [recipe.unlearn.reference]
    splits = [str(p) for p in Path(data.source).glob("*") if p.is_file()] if data.source else []
    audit = recipe.audit
    asked = [audit.forget, audit.retain, audit.holdout, audit.real_authors, audit.world_facts]
    asked += [recipe.unlearn.holdout, recipe.protect.ranking, data.earlier, data.table]
    asked += [data.forget_ids] if isinstance(data.forget_ids, str) else []
    return [*models, *splits, data.source, data.forget, data.retain, *asked, audit.retain_log]


def require_apart(out: Path, inputs: Iterable[str | Path | None]) -> None:
    """Refuse an output that is an input, or a folder that holds one."""
    for given in inputs:
        if given and Path(given).exists() and Path(given).resolve().is_relative_to(out.resolve()):
            raise InputError(f"Writing {out} would overwrite the input {given}. Change --out.")


def require_table_path(out: Path, inputs: Iterable[str | Path | None]) -> None:
    require_apart(out, inputs)
    if out.is_dir() or out.suffix.lower() != ".csv":
        raise InputError(f"The result is a CSV file, and {out} is not. End --out with .csv.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise InputError(f"Cannot write in {out.parent}: {error.strerror}. Change --out.") from None
