"""Rows from a file, or from a named split of TOFU or of a data set laid out like it."""

import re
from pathlib import Path

from llm_unlearn.data.rows import Row, to_rows
from llm_unlearn.data.splits import is_split
from llm_unlearn.data.tables import READERS, read_records
from llm_unlearn.errors import InputError, suggest


def load_rows(name: str, source: str | None = None) -> list[Row]:
    """Read the file `name` or, if it is a bare word, that split of `source`.

    Args:
        source: A folder with one file a split, or a hub data set with one configuration a split.
    """
    if source is None or not is_split(name):
        return to_rows(read_records(Path(name)), name)
    if not Path(source).is_dir():
        return to_rows(_from_hub(source, name), f"{name} of {source}")
    files = {path.stem: path for path in sorted(Path(source).iterdir()) if path.suffix in READERS}
    if name not in files:
        fix = suggest(name, files) if files else "Set data.source to the folder with the splits."
        raise InputError(f"{source} has no split {name}. {fix}")
    return load_rows(str(files[name]))


def _from_hub(source: str, split: str) -> list[dict]:
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        raise InputError(f"There is no folder {source}. Correct data.source.")
    from datasets import load_dataset

    try:
        return load_dataset(source, split, split="train").to_list()
    except Exception as error:  # the hub client's errors share no base class
        raise InputError(
            f"Could not load {split} of {source} from the hub ({type(error).__name__}). Check the "
            "names and the network, and that HF_DATASETS_CACHE is on a disk with file locks; "
            "or set data.source to a folder that holds the splits."
        ) from error
