"""Rows from a file, from a named split of a folder or a hub data set, or from memory."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from huggingface_hub import constants
lazy import datasets

from llm_unlearn.data.cells import without_nulls
from llm_unlearn.data.grids import IsHeader, Records
from llm_unlearn.data.layouts import Columns
from llm_unlearn.data.readers import READERS, read_records
from llm_unlearn.data.records import to_rows
from llm_unlearn.data.rows import Row
from llm_unlearn.data.splits import is_split, split_and_slice
from llm_unlearn.errors import InputError, suggest

SHARD = re.compile(
    r"-\d{5}-of-(\d{5})(-[0-9a-f]+)?$"
)  # how the hub ends the name of a split's file


def load_rows(
    name: str,
    source: str | None = None,
    columns: Columns | None = None,
    keep: bool = False,
    encoding: str | None = None,
) -> list[Row]:
    """Read the file `name` or, if `is_split(name)`, that split of `source`.

    Args:
        source: A folder with one file a split, or a hub data set.
        keep: Leave a hub data set in the cache, for a machine that is offline.
        encoding: That of a file which is not Unicode.
    """
    columns = columns or Columns()
    if source is None or not is_split(name):
        return to_rows(read_records(Path(name), columns.form_in, encoding), name, columns)
    split, part = split_and_slice(name)
    records = load_records(split, source, keep, encoding, columns.form_in)
    if not (rows := to_rows(records, f"{split} of {source}", columns)[part]):
        raise InputError(f"{name} selects no rows. Correct the numbers in brackets.")
    return rows


def load_records(
    split: str, source: str, keep: bool, encoding: str | None, is_header: IsHeader = bool
) -> Records:
    """A whole split of `source`, with its columns as they are. See `load_rows` and `File`."""
    if not Path(source).is_dir():
        return _from_hub(source, split, keep)
    files = _files_of(split, Path(source))
    return [record for path in files for record in read_records(path, is_header, encoding)]


def _files_of(name: str, source: Path) -> list[Path]:
    """A split's one file. A configuration is a folder in `source`, where a split may be shards."""
    splits = defaultdict(list)
    for path in sorted([*source.glob("*"), *source.glob("*/*")]):
        if path.suffix.lower() in READERS:
            nested = f"{path.parent.name}:{SHARD.sub('', path.stem)}"
            splits[path.stem if path.parent == source else nested].append(path)
    if not (found := splits.get(name)):
        fix = suggest(name, splits) if splits else "Set data.source to the folder with the splits."
        raise InputError(f"{source} has no split {name}. {fix}")
    expected = int(shard[1]) if ":" in name and (shard := SHARD.search(found[0].stem)) else 1
    if len(found) > expected:
        raise InputError(f"{source} has several files for the split {name}. Give one by its path.")
    if len(found) < expected:
        raise InputError(f"{source} lacks some shards of the split {name}. Download it again.")
    return found


def _from_hub(source: str, name: str, keep: bool) -> Records:
    """A bare `name` is a configuration, as in TOFU, or else a split. Streaming leaves no copy."""
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        raise InputError(f"There is no folder {source}. Correct data.source.")

    def records(*configuration: str, split: str) -> Records:
        streaming = not (keep or constants.HF_HUB_OFFLINE)
        load = partial(
            datasets.load_dataset, source, *configuration, split=split, streaming=streaming
        )
        if (rows := load()).info.builder_name == "csv":  # whose reader would make 007 a number
            text = datasets.Features(dict.fromkeys(next(iter(rows)), datasets.Value("string")))
            rows = load(features=text, na_filter=False)
        return list(map(without_nulls, rows))

    try:
        if ":" in name:
            configuration, split = name.split(":")
            return records(configuration, split=split)
        try:
            return records(name, split="train")
        except ValueError:
            return records(split=name)
    except Exception as error:  # the hub client's errors share no base class
        raise InputError(
            f"Could not load {name} of {source} from the hub ({type(error).__name__}). Check the "
            "names and the network, and that HF_DATASETS_CACHE is on a disk with file locks; "
            "or set data.source to a folder that holds the splits."
        ) from error


def records_of(rows: Any, origin: str) -> Records:
    """From a DataFrame, a `datasets.Dataset` or a list of dictionaries."""
    if isinstance(rows, pd.DataFrame):
        if not rows.columns.is_unique:
            raise InputError(f"{origin} repeats a column name. Rename one.")
        if levels := [name for name in rows.index.names if name not in (None, *rows)]:
            rows = rows.reset_index(levels)
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    rows = map(without_nulls, rows.with_format(None)) if hasattr(rows, "with_format") else rows
    records = list(rows) if hasattr(rows, "__iter__") else [rows]
    if not all(isinstance(record, Mapping) for record in records):
        raise InputError(f"{origin} is not a table. Give a path, a DataFrame or a Dataset.")
    return list(map(_without_arrays, records))


def _without_arrays(value: Any) -> Any:
    """pandas holds the lists of a Parquet file as arrays, at any depth."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {name: _without_arrays(item) for name, item in value.items()}
    return list(map(_without_arrays, value)) if isinstance(value, list | tuple) else value
