"""From a recipe's data settings to the rows to forget, to keep, and to keep forgotten."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from llm_unlearn.data.request import Request, commonplace
from llm_unlearn.data.rows import Row
from llm_unlearn.data.secrets import Secret, Secrets, traced_strings
from llm_unlearn.data.selection import containing, ids_in, with_ids, with_values
from llm_unlearn.data.splits import complement
from llm_unlearn.data.windows import is_document
from llm_unlearn.errors import InputError, first_few
from llm_unlearn.recipe.settings import DataSettings
from llm_unlearn.runtime.progress import log
from llm_unlearn.store.key import hidden
from llm_unlearn.store.ledger import Ledger

Read = Callable[[str], list[Row]]
Fit = Callable[[Sequence[Row]], list[Row]]


def read_request(
    data: DataSettings, read: Read, fit: Fit, ledger: Ledger, id_column: str, secrets: Sequence[str]
) -> Request:
    """Rows that the model has been made to forget before never count as rows to keep.

    Args:
        fit: Cuts long documents into windows, and refuses chats that are far too long.
    """

    def read_fitting(name: str) -> list[Row]:
        rows = read(name)
        fit([row for row in rows if not is_document(row)])  # before anything searches their text
        return rows

    if data.table:
        forget, retain = _from_table(data, read_fitting, data.table, id_column)
    else:
        forget, retain = _from_files(data, read_fitting)
    forget = _without_shared_phrases(forget, retain)
    listed = read_fitting(data.earlier) if data.earlier else []
    found = list(ledger.plus(listed, retain).find(retain))
    if found:
        ids = first_few((row.id for row in found), 20)
        log.warning(
            "%d of the rows to keep were forgotten earlier, and stay so: %s", len(found), ids
        )
    if absent := ledger.count_missing(found + listed + forget):
        log.warning(
            "%d rows of earlier requests are not among these, so nothing holds them forgotten. "
            "If you still have them, give them as --earlier.",
            absent,
        )
    asked, gone = {row.text for row in forget}, set(found)
    earlier = {row.text: row for row in found + listed if row.text not in asked}
    retain = [row for row in retain if row not in gone]
    request = Request(fit(forget), fit(retain), fit([*earlier.values()]), secrets)
    if ledger.traces and (held := traced_strings(retain, ledger.traces - request.secrets.traces())):
        request = replace(request, earlier_secrets=held)
    _warn_of_absent_secrets(request)
    return request


def _without_shared_phrases(forget: list[Row], retain: list[Row]) -> list[Row]:
    """A "Thanks!" that someone else said too is theirs as well, and retraining would keep it."""
    kept = {row.text for row in retain}
    shared = [row for row in forget if row.text in kept]
    phrases = commonplace(shared, forget, retain) if shared else set()
    if not phrases or len(phrases) == len(forget):
        return forget
    log.warning(
        "The rows %s are short, hold no secret, and equal rows to keep. So they stay.",
        first_few((row.id for row in forget if row in phrases), 20),
    )
    return [row for row in forget if row not in phrases]


def _warn_of_absent_secrets(request: Request) -> None:
    named = Secrets([Secret(text, "named") for text in request.named_secrets])
    held = set().union(*map(named.held_by, request.forget + request.earlier))
    if absent := [at for at, secret in enumerate(named.items, start=1) if secret not in held]:
        log.warning(
            "WARNING: Entries %s of --secrets are in no row to forget. Nothing unlearns them, and "
            "the audit can only see whether a sampled reply holds them.",
            first_few(absent),
        )


def _from_files(data: DataSettings, read: Read) -> tuple[list[Row], list[Row]]:
    if data.selectors:
        raise InputError("There is no table to pick rows from. Give --data, or data.table.")
    if not data.forget:
        raise InputError("There are no rows to forget. Give --forget, or set data.forget.")
    if not (retain := data.retain or complement(data.forget)):
        raise InputError("There are no rows to keep. Give --retain, or set data.retain.")
    return read(data.forget), read(retain)


def _from_table(
    data: DataSettings, read: Read, table: str, id_column: str
) -> tuple[list[Row], list[Row]]:
    ids, values, texts = data.forget_ids, data.forget_where, data.forget_containing
    if data.forget or data.retain or data.selectors != 1:
        raise InputError(
            "With one table, give one of --forget-ids, --forget-where and --forget-containing, "
            "and neither --forget nor --retain. To unset a recipe's key, write as in "
            "data.table=null."
        )
    rows = read(table)
    if ids:
        listed = ids_in(Path(ids), id_column, data.encoding) if isinstance(ids, str) else ids
        chosen = with_ids(rows, listed)
    elif values:
        chosen = with_values(rows, values, id_column, hidden)
    else:
        chosen = containing(rows, texts, hidden)
    return [r for r in rows if r.id in chosen], [r for r in rows if r.id not in chosen]
