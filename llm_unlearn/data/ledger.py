"""What a model has been made to forget, kept with it so that no later request teaches it back."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from llm_unlearn.data.rows import Row, folded
from llm_unlearn.errors import InputError
from llm_unlearn.runtime.files import digest, write_json

FILE = "forgotten.json"


@dataclass(frozen=True)
class Ledger:
    """Hashes of whole rows, from which no text can be read."""

    hashes: frozenset[str] = frozenset()

    @classmethod
    def read(cls, folders: Iterable[Path]) -> "Ledger":
        hashes: set[str] = set()
        for path in filter(Path.is_file, (folder / FILE for folder in folders)):
            try:
                hashes.update(json.loads(path.read_bytes())["rows"])
            except (ValueError, KeyError, TypeError):
                raise InputError(f"{path} is damaged. Restore it, or remove it.") from None
        return cls(frozenset(hashes))

    def __contains__(self, row: Row) -> bool:
        return bool(self.hashes) and _hash(row) in self.hashes

    def plus(self, rows: Iterable[Row]) -> "Ledger":
        return Ledger(self.hashes | set(map(_hash, rows)))

    def write(self, folder: Path) -> None:
        if self.hashes:
            write_json(folder / FILE, {"rows": sorted(self.hashes)})


def _hash(row: Row) -> str:
    """The same for a row that was saved again, or under another system prompt."""
    return digest([folded(text) for text in row.said])
