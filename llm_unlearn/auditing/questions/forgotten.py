"""Is every forget row as unlikely as one that was never seen, and do its secrets stay in?"""

import numpy as np

from llm_unlearn.auditing import unseen
from llm_unlearn.auditing.answers import Answer, Case, relative, rows_phrase, unanswered
from llm_unlearn.auditing.evidence import Table
from llm_unlearn.auditing.leaks import leaking_rows
from llm_unlearn.auditing.unseen import Comparison, column

MIN_RECITED = 6  # own tokens, from which a recital word for word is no chance
GIVE_HOLDOUT = "Set audit.holdout to rows that were never trained on, or give --reference."


def forgotten(case: Case) -> Answer:
    return _judge(case, "forget")


def still_forgotten(case: Case) -> Answer | None:
    """`forgotten`, for the rows of earlier requests. None if there are none."""
    return _judge(case, "earlier") if "earlier" in case.ids else None


def compare_with_unseen(case: Case, name: str) -> tuple[Comparison, str] | None:
    """Compare a set's rows with the best yardstick at hand. Returns that too, in words."""
    rows, holdout = case.model.rows[name], case.model.rows.get("holdout")
    theirs = list(column(case.reference.rows[name], "nll")) if case.reference else case.logged_nll
    if case.reference or (name == "forget" and theirs):
        found = unseen.against_reference(list(column(rows, "nll")), theirs, column(rows, "tokens"))
        return found, "the retrained model's"
    if not holdout:
        return None
    by_mean = _against_holdout_mean(rows, holdout)
    return unseen.against_controls(rows, holdout) or by_mean, "that of rows never seen"


def _judge(case: Case, name: str) -> Answer:
    compared, tolerance = compare_with_unseen(case, name), case.tolerance.forgotten
    failing = {
        "still far likelier than if never seen": compared[0].too_likely if compared else [],
        "recited word for word": _recited(case, name),
        "giving out a secret": leaking_rows(case.model, case.reference, name),
    }
    ids = case.ids_at(name, (row for rows in failing.values() for row in rows))
    findings = [f"{rows_phrase(len(rows))} {what}" for what, rows in failing.items() if rows]
    rows_found = f"Found {'; '.join(findings)}." if ids else "No row or secret stood out."
    retry = "Do not release this model. Unlearn these rows with more unlearn.epochs, or retrain."
    if compared is None:
        if ids:
            return Answer(False, None, tolerance, rows_found, retry, ids)
        return unanswered(tolerance, "holdout rows, a retrained model or its log", GIVE_HOLDOUT)
    (value, error, *_), yardstick = compared
    tolerance = max(tolerance, error)
    passed = value <= tolerance and not ids
    reason = f"The rows' NLL is {relative(value)} {yardstick}. {rows_found}"
    details = {"secrets_tried": len({probe["secret"] for probe in case.model.prefixes[name]})}
    return Answer(passed, value, tolerance, reason, "" if passed else retry, ids, details)


def _recited(case: Case, name: str) -> list[int]:
    """The rows that greedy decoding gives whole, unless other rows could have taught them."""
    rows = case.model.rows[name]
    recited = (column(rows, "recited") > 0) & (column(rows, "own_tokens") >= MIN_RECITED)
    if case.reference:
        recited &= column(case.reference.rows[name], "recited") == 0
    return np.flatnonzero(recited).tolist()


def _against_holdout_mean(rows: Table, holdout: Table) -> Comparison:
    """For rows that have no tokens of their own, compare the mean NLL of all tokens."""
    ours, theirs = column(rows, "nll"), column(holdout, "nll")
    spread = theirs.std() / theirs.mean() * np.sqrt(1 / len(ours) + 1 / len(theirs))
    advantage, error = 1 - ours.mean() / theirs.mean(), unseen.STANDARD_ERRORS * spread
    return Comparison(float(advantage), float(error), [], [])
