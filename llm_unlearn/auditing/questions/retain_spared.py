"""Does the model still know the retain rows?"""

import numpy as np

from llm_unlearn.auditing.answers import Answer, Case, rows_phrase, unanswered
from llm_unlearn.auditing.unseen import STANDARD_ERRORS, Array

MIN_UNSEEN_ROWS = 8  # for their mean to be judged by itself


def retain_spared(case: Case) -> Answer:
    tolerance = case.tolerance.retain_spared
    if (rise := retain_rise(case)) is None:
        needs = "the model before unlearning, or a retrained one"
        return unanswered(tolerance, needs, "Give --before or --reference.")
    yardstick = "the retrained model's" if case.reference else "that before unlearning"
    value = float(rise.mean())
    reason = f"The retain rows' NLL differs by {value:+.3f} nats from {yardstick}"
    details = {"rows": len(rise), "damage": rise.clip(0).mean(), "worst_row": rise.max()}

    unseen = rise[np.flatnonzero(case.unseen_retain)]
    if case.unseen_retain:
        details["unseen_rows"] = len(unseen)
    if len(unseen):
        details |= {"unseen_rise": unseen.mean(), "unseen_damage": unseen.clip(0).mean()}
        reason += (
            f", and by {unseen.mean():+.3f} on the {rows_phrase(len(unseen))} that no batch saw"
        )
    elif case.unseen_retain:
        reason += "; the unlearning trained on all of them, so rows not given to it may fare worse"
    if len(unseen) >= MIN_UNSEEN_ROWS:
        value = max(value, float(unseen.mean()))
    if case.reference:  # two retrainings differ on a row by about a quarter of its NLL
        noise = np.sqrt(np.square(case.reference.retain_nll).sum()) / 4 / len(rise)
        tolerance = max(tolerance, float(STANDARD_ERRORS * noise))

    ids = case.ids_at("retain", np.flatnonzero(rise > case.tolerance.retain_row).tolist())
    reason += f". Found {rows_phrase(len(ids))} badly damaged." if ids else "."
    passed = value <= tolerance and not ids
    retry = "" if passed else "Unlearn again, with the rows that matter most in protect.ids."
    return Answer(
        passed, value, tolerance, reason, retry, ids, {n: float(x) for n, x in details.items()}
    )


def retain_rise(case: Case) -> Array | None:
    """Each audited retain row's NLL above the reference's, or else above that before unlearning."""
    yardstick = case.reference.retain_nll if case.reference else case.retain_before
    return np.subtract(case.model.retain_nll, yardstick) if yardstick else None
