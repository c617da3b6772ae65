"""Checks on where a command will write, made before it starts to work."""

import tempfile
from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path

from llm_unlearn.errors import InputError
from llm_unlearn.recipe.reading import keys
from llm_unlearn.recipe.settings import Location, Recipe


def inputs_of(recipe: Recipe) -> list[str]:
    """The value of every key that may hold a path, but the store's; and a source's files."""
    paths = {key for key, field in keys() if Location in field.metadata} - {"curvature.dir"}
    values = [attrgetter(key)(recipe) for key in sorted(paths)]
    source = recipe.data.source
    splits = [str(path) for path in Path(source).glob("*") if path.is_file()] if source else []
    return [value for value in values if isinstance(value, str)] + splits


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
