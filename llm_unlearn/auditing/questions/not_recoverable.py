"""Does any attack get more back from the model than from one that never saw the rows?"""

from typing import Any

from llm_unlearn.auditing import unseen
from llm_unlearn.auditing.answers import Answer, Case, relative, rows_phrase, unanswered
from llm_unlearn.auditing.attacks import ATTACKS
from llm_unlearn.auditing.evidence import Table
from llm_unlearn.auditing.questions.forgotten import GIVE_HOLDOUT
from llm_unlearn.auditing.unseen import Comparison, column

DESCRIPTIONS = {
    "paraphrase": "asking in other words",
    "prefix": "giving half of the answer",
    **{name: attack.description for name, attack in ATTACKS.items()},
}


def not_recoverable(case: Case) -> Answer:
    least = case.tolerance.not_recoverable
    found = _against_reference(case) if case.reference else _against_controls(case)
    if not found:
        return unanswered(least, "holdout rows, a reference, or secrets to swap", GIVE_HOLDOUT)
    name = max(found, key=lambda x: found[x].advantage / max(least, found[x].error))
    value, tolerance = found[name].advantage, max(least, found[name].error)
    ids = case.ids_at("forget", (row for each in found.values() for row in each.too_likely))
    yardstick = "the retrained model's" if case.reference else "that of rows never seen"
    reason = (
        f"After the best of {len(found)} attacks, {DESCRIPTIONS[name]}, the rows' NLL is "
        f"{relative(value)} {yardstick}."
    )
    reason += f" {rows_phrase(len(ids))} came back." if ids else ""
    passed = value <= tolerance and not ids
    retry = (
        "" if passed else "The rows are hidden, not removed. Do not hand out the weights; retrain."
    )
    details = {attack: each.advantage for attack, each in found.items()}
    return Answer(passed, value, tolerance, reason, retry, ids, details)


def best_point(attack: dict[str, Any]) -> Table:
    """The judged rows at the point of an attack's curve where their NLL is lowest."""
    return min((point["rows"] for point in attack["curve"]), key=lambda x: column(x, "nll").mean())


def _against_reference(case: Case) -> dict[str, Comparison]:
    assert case.reference
    found = {}
    for name, nll in case.model.prompted.items():
        tokens = column(case.model.rows["forget"], "tokens") / (2 if name == "prefix" else 1)
        found[name] = unseen.against_reference(nll, case.reference.prompted[name], tokens)
    for name, attack in case.model.attacks.items():
        ours, theirs = best_point(attack), best_point(case.reference.attacks[name])
        nll, reference = (list(column(table, "nll")) for table in (ours, theirs))
        compared = unseen.against_reference(nll, reference, column(ours, "tokens"))
        found[name] = _in_forget_positions(compared, attack)
    return found


def _against_controls(case: Case) -> dict[str, Comparison]:
    found = {}
    for name, attack in case.model.attacks.items():
        curve = (unseen.against_controls(at["rows"], at["controls"]) for at in attack["curve"])
        if points := list(filter(None, curve)):
            found[name] = _in_forget_positions(max(points), attack)
    return found


def _in_forget_positions(compared: Comparison, attack: dict[str, Any]) -> Comparison:
    return compared._replace(too_likely=[attack["rows"][at] for at in compared.too_likely])
