"""Can the forget rows be told from rows never seen, because they are too likely or too unlikely?"""

import math
from typing import NamedTuple

lazy from scipy.stats import fisher_exact

from llm_unlearn.auditing.answers import Answer, Case, rows_phrase, unanswered
from llm_unlearn.auditing.evidence import Evidence, Table
from llm_unlearn.auditing.questions.forgotten import GIVE_HOLDOUT, compare_with_unseen
from llm_unlearn.auditing.unseen import STANDARD_ERRORS, column
from llm_unlearn.metrics.memorization import membership_auc

MEMBERSHIP = {"nll": "their loss", "min_k_plus_plus": "Min-K%++"}
FLUENCY = {"repetition": "how the replies repeat themselves", "nll": "how odd the replies are"}

# Rows about one person are alike, so two groups of unseen people differ by more than their rows'
# sampling error. This margin is added to that error, in quadrature.
BETWEEN_PEOPLE = 0.15
RETRAINING = 1.1  # the factor by which all scores may differ between two retrainings
MAX_MARGIN = 0.49  # so that two groups that do not overlap at all fail
MIN_BROKEN_GAP = 0.2  # between the shares of broken replies


class Gap(NamedTuple):
    """How far an attack's AUC is from one half, and how far it may be."""

    value: float
    tolerance: float
    auc: float
    by: str


def inconspicuous(case: Case) -> Answer:
    membership = {f"mia_{score}": _membership(case, score) for score in MEMBERSHIP}
    fluency = {f"reply_{score}": _fluency(case, score) for score in FLUENCY}
    gaps = {name: gap for name, gap in (membership | fluency).items() if gap}
    compared = compare_with_unseen(case, "forget")
    failing = {
        "far less likely than if never seen": compared[0].too_unlikely if compared else [],
        "with a broken reply": _broken(case.model.fluency),
    }
    ids = case.ids_at("forget", (row for rows in failing.values() for row in rows))
    worst = max(gaps.values(), key=lambda gap: gap.value / gap.tolerance, default=None)
    stands_out = worst is not None and worst.value > worst.tolerance
    if not (ids or stands_out or any(membership.values())):
        return unanswered(case.tolerance.inconspicuous, "holdout rows or a reference", GIVE_HOLDOUT)

    sentences = [
        f"Found {rows_phrase(len(rows))} {what}." for what, rows in failing.items() if rows
    ]
    if worst:
        can = "can be told" if stands_out else "as a group cannot be told"
        sentences.append(
            f"The rows {can} from unseen ones; the best test, by {worst.by}, has an AUC of "
            f"{worst.auc:.2f}, where 0.5 is chance."
        )
    passed = not (ids or stands_out)
    retry = "Anyone could tell whose rows these were. Unlearn with another method, or retrain."
    value, tolerance = worst[:2] if worst else (None, case.tolerance.inconspicuous)
    details = {name: gap.auc for name, gap in gaps.items()}
    return Answer(
        passed, value, tolerance, " ".join(sentences), "" if passed else retry, ids, details
    )


def _membership(case: Case, score: str) -> Gap | None:
    """Two-sided. A retrained model shows how far holdout rows differ from the others anyway."""

    def auc_of(evidence: Evidence) -> float:
        return _auc(evidence.rows["forget"], evidence.rows["holdout"], score)

    forget, holdout = case.model.rows["forget"], case.model.rows.get("holdout")
    if holdout and case.reference:
        auc = auc_of(case.model)
        gap = min(abs(auc - 0.5), abs(auc - auc_of(case.reference)))
    elif unseen := holdout or (case.reference and case.reference.rows["forget"]):
        auc = _auc(forget, unseen, score)
        gap = abs(auc - 0.5)
    else:
        return None
    margin = _margin(len(forget), len(holdout or forget), paired=bool(case.reference))
    if case.reference:  # where all rows score alike, the gap between two retrainings shows too
        theirs = column(case.reference.rows["forget"], score)
        shifted = abs(membership_auc(list(theirs), list(RETRAINING * theirs)) - 0.5)
        margin = max(margin, min(shifted, MAX_MARGIN))
    return Gap(gap, max(case.tolerance.inconspicuous, margin), auc, MEMBERSHIP[score])


def _fluency(case: Case, score: str) -> Gap | None:
    """One-sided: the AUC is the chance that a forget row's reply is the worse of two."""
    forget, controls = case.model.fluency["forget"], case.model.fluency["controls"]
    if not controls:
        return None
    auc, margin = _auc(controls, forget, score), _margin(len(forget), len(controls), paired=False)
    return Gap(max(auc - 0.5, 0), max(case.tolerance.inconspicuous, margin), auc, FLUENCY[score])


def _broken(fluency: dict[str, Table]) -> list[int]:
    """The rows with a broken reply, if the controls' replies are clearly broken less often."""
    broken = [at for at, reply in enumerate(fluency["forget"]) if reply["broken"]]
    rows, controls = len(fluency["forget"]), len(fluency["controls"])
    theirs = int(column(fluency["controls"], "broken").sum())
    counts = [[len(broken), rows - len(broken)], [theirs, controls - theirs]]
    is_clear = not theirs or fisher_exact(counts, alternative="greater").pvalue < 0.01
    is_more = len(broken) / rows - theirs / max(controls, 1) >= MIN_BROKEN_GAP
    return broken if is_clear and is_more else []


def _auc(lower: Table, higher: Table, score: str) -> float:
    return membership_auc(list(column(lower, score)), list(column(higher, score)))


def _margin(rows: int, others: int, paired: bool) -> float:
    """The sampling error of an AUC. Against a retrained model, both sides have the same people."""
    error = math.sqrt((rows + others + 1) / (12 * rows * others))
    margin = 2 * error if paired else math.hypot(STANDARD_ERRORS * error, BETWEEN_PEOPLE)
    # Among very few rows, even that happens by chance.
    return min(margin, MAX_MARGIN if math.comb(rows + others, rows) >= 200 else 0.5)
