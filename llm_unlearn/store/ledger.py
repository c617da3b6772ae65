"""`forgotten.json`: what a model was made to forget, so that no later request teaches it back.

The file travels with the model, and is encrypted with the user's key.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cryptography.fernet import Fernet, InvalidToken

from llm_unlearn.data.rows import Row, wholes
from llm_unlearn.data.secrets import Trace
from llm_unlearn.data.signatures import Signature, recognise, sign
from llm_unlearn.errors import InputError
from llm_unlearn.runtime.files import write_json
from llm_unlearn.store.key import VARIABLE, key_path, keyed_digest, secret_key

FILE = "forgotten.json"
BLOCK = 2**14  # bytes that a record is padded to a multiple of, to hide the rows' lengths


@dataclass(frozen=True)
class Ledger:
    """The record of a model's requests.

    Attributes:
        signatures: Of every forgotten row, under its exact hash.
        traces: Of the forgotten rows' secrets.
        last_request: What the audit needs to know of the unlearning that made this model.
        sealed: Records that were encrypted with another key. They are passed on unread.
    """

    signatures: Mapping[str, Signature] = field(default_factory=dict)
    last_request: Mapping[str, Any] = field(default_factory=dict)
    sealed: Mapping[str, str] = field(default_factory=dict)
    traces: frozenset[Trace] = frozenset()

    @classmethod
    def read(cls, folders: Iterable[Path]) -> Ledger:
        """Join the records in the folders. The last request is that of the last folder."""
        ledger = cls()
        for path in filter(Path.is_file, (folder / FILE for folder in folders)):
            try:
                new = cls._parse(json.loads(path.read_bytes()))
            except ValueError, KeyError, TypeError, InvalidToken:
                raise InputError(f"{path} is damaged. Restore it, or remove it.") from None
            signatures = {**ledger.signatures, **new.signatures}
            sealed, traces = {**ledger.sealed, **new.sealed}, ledger.traces | new.traces
            ledger = cls(signatures, new.last_request, sealed, traces)
        return ledger

    @classmethod
    def _parse(cls, content: dict[str, Any]) -> Ledger:
        secret_key()  # whoever reads a record may write one later, on rank zero alone
        if "rows" in content:  # format 1 held plain hashes
            return cls({exact: Signature(exact) for exact in content["rows"]})
        records = dict(content["records"])
        if (token := records.pop(_key_id(), None)) is None:
            return cls(sealed=records)
        record = json.loads(Fernet(secret_key()).decrypt(token))
        signatures = {row[0]: Signature(*row) for row in record["rows"]}
        traces = frozenset(Trace(*trace) for trace in record["traces"])
        return cls(signatures, record["last_request"], records, traces)

    def write(self, folder: Path) -> None:
        records = dict(self.sealed)
        if self.signatures or self.last_request:
            record = {"rows": list(self.signatures.values()), "last_request": self.last_request}
            text = json.dumps(record | {"traces": sorted(self.traces)}).encode()
            padded = text + b" " * (-len(text) % BLOCK)
            records[_key_id()] = Fernet(secret_key()).encrypt(padded).decode()
        if records:
            write_json(folder / FILE, {"records": records})
        if self.signatures or self.sealed:
            _mark_adapter(folder / "adapter_config.json")

    def find(self, rows: Iterable[Row]) -> dict[Row, set[str]]:
        """Return those of the rows that were forgotten, each with the signatures it matches."""
        return recognise(rows, list(self.signatures.values()))

    def count_missing(self, rows: Iterable[Row], known: Iterable[str] = ()) -> int:
        """The number of forgotten rows that are neither among `rows` nor have a `known` hash."""
        return len(set(self.signatures).difference(known, *self.find(wholes(rows)).values()))

    def plus(self, rows: Sequence[Row], retain: Iterable[Row]) -> Ledger:
        added = {signature.exact: signature for signature in sign(rows, retain)}
        return replace(self, signatures={**self.signatures, **added})

    def require_readable(self) -> None:
        if self.sealed:
            raise InputError(
                f"The model has forgotten rows before, but its {FILE} was written with another key "
                f"than {key_path()}, so they could be taught back. Set {VARIABLE} to that key, or "
                "give the rows as --earlier. If your rows hold none of them, set "
                "data.check_earlier=false."
            )

    def require_covers(self, out: Path, forget: Sequence[Row] = ()) -> None:
        """Refuse to replace a model in `out` that has forgotten more than this one and `forget`."""
        old = Ledger.read([out])
        if old.count_missing(forget, self.signatures) or old.sealed.keys() - self.sealed.keys():
            raise InputError(
                f"{out} holds a model that has forgotten other rows, which this one would know "
                "again. Start from that model, and give another --out."
            )


def has_record(loaded_model: Any) -> bool:
    """Whether a model in memory has an adapter from a folder with a record of requests."""
    configs = getattr(loaded_model, "peft_config", {}).values()
    return any(FILE in (config.auto_mapping or {}) for config in configs)


def _mark_adapter(path: Path) -> None:
    """A loaded adapter does not know its folder, but peft keeps all of its `auto_mapping`."""
    if path.is_file():
        config = json.loads(path.read_bytes())
        write_json(path, config | {"auto_mapping": (config["auto_mapping"] or {}) | {FILE: True}})


def _key_id() -> str:
    return keyed_digest("key id")[:16]
