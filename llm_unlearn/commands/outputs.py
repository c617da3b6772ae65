"""Checks on where a command will write, made before it starts to work."""

import re
import tempfile
from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path
from typing import get_args

from llm_unlearn.errors import InputError
from llm_unlearn.recipe.reading import LOCATIONS
from llm_unlearn.recipe.settings import Recipe, ScoreName

MEASURE_HEADER = "id,nll,tokens"
RANK_HEADER = rf"id,split,rank,risk(,({'|'.join(get_args(ScoreName))}|blame))*,question,answer"
CORRELATE_HEADER = "method,(settings,)?seed,split,target,score,spearman,.*,mean_error"


def inputs_of(recipe: Recipe) -> list[str]:
    """The paths that a recipe reads: its keys' values, and the files in `data.source`."""
    values = [attrgetter(key)(recipe) for key in sorted(LOCATIONS - {"curvature.dir"})]
    source = recipe.data.source
    splits = [str(path) for path in Path(source).glob("*") if path.is_file()] if source else []
    return [value for value in values if isinstance(value, str)] + splits


def require_apart(out: Path, inputs: Iterable[str | Path | None]) -> None:
    """Refuse an output that is an input, or a folder that holds one."""
    for given in inputs:
        if given and Path(given).exists() and Path(given).resolve().is_relative_to(out.resolve()):
            raise InputError(f"Writing {out} would overwrite the input {given}. Change --out.")


def require_table_path(out: Path, inputs: Iterable[str | Path | None], header: str) -> None:
    """Refuse a place for a CSV file that cannot be written, or that holds something else.

    Args:
        header: A pattern for the first line of the command's own table, which may be replaced.
    """
    require_apart(out, inputs)
    if out.is_dir() or out.suffix.lower() != ".csv":
        raise InputError(f"The result is a CSV file, and {out} is not. End --out with .csv.")
    if out.is_file() and out.stat().st_size:
        with out.open(encoding="utf-8", errors="replace") as file:
            if not re.fullmatch(header, file.readline(4096).strip()):
                raise InputError(
                    f"{out} is not an earlier result of this command, so it is not overwritten. "
                    "Move it away, or change --out."
                )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise InputError(f"Cannot write in {out.parent}: {error.strerror}. Change --out.") from None
