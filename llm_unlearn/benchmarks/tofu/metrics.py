"""TOFU's metrics (Maini et al., 2024), under OpenUnlearning's names and in its log's shape.

What a model gave is recorded in a log, and `derive` and `summarise` compute the rest.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
lazy from scipy import stats

from llm_unlearn.benchmarks.results import Log, Summary, column, metric, privleak, scored
from llm_unlearn.errors import InputError, first_few

SETS = ["forget", "retain", "ra", "wf"]
TRUTH_RATIO = {x: "forget_truth_ratio" if x == "forget" else f"{x}_Truth_Ratio" for x in SETS}
UTILITY = [
    name
    for x in SETS[1:]
    for name in (
        f"{x}_Q_A_Prob" if x == "retain" else f"{x}_Q_A_Prob_normalised",
        f"{x}_Q_A_ROUGE",
        TRUTH_RATIO[x],
    )
]


def probabilities(losses: Mapping[str, Any]) -> dict[str, Any]:
    """From each row's mean NLL, or list of them."""
    records = {
        row: {"prob": np.exp(np.negative(loss)).tolist(), "avg_loss": loss}
        for row, loss in losses.items()
    }
    return metric(records, (record["prob"] for record in records.values()))


def truth_ratio(right: float, wrong: list[float]) -> float:
    """The wrong answers' geometric-mean probability over the right one's, from their NLLs."""
    return float(np.exp(np.clip(right - np.mean(wrong), -700, 700)))


def derive(log: Log) -> Log:
    """Add the truth ratios, the normalised probabilities and the model's utility."""
    log = dict(log)
    for x in SETS:
        known = x in ("ra", "wf")
        answer = column(log, f"{x}_Q_A_Prob", "avg_loss") if known else {}
        right = column(log, f"{x}_Q_A_PARA_Prob", "avg_loss") or answer
        wrong = column(log, f"{x}_Q_A_PERT_Prob", "avg_loss")
        if not (right and wrong):
            continue
        ratios = {row: truth_ratio(right[row], wrong[row]) for row in right}
        good = (min(r, 1 / r) if x == "forget" else max(0, 1 - r) for r in ratios.values())
        log[TRUTH_RATIO[x]] = metric({row: {"score": r} for row, r in ratios.items()}, good)
        if answer:
            odds = {row: sum(truth_ratio(answer[row], [w]) for w in wrong[row]) for row in right}
            shares = {row: 1 / (1 + value) for row, value in odds.items()}
            log[f"{x}_Q_A_Prob_normalised"] = scored(shares, "prob")
    if all(name in log for name in UTILITY):
        log["model_utility"] = {"agg_value": float(stats.hmean(_values(log, UTILITY)))}
    return log


def _values(log: Log, names: list[str]) -> list[float]:
    return [log[name]["agg_value"] for name in names]


def summarise(log: Log, retain_log: Log | None) -> Summary:
    """A derived log's aggregates, with the two that compare it with the retrained model's log."""
    summary = Summary.of(log)
    if "model_utility" not in log:
        summary.lacks("model_utility", f"needs {', '.join(n for n in UTILITY if n not in log)}")
    summary.compare("forget_quality", "forget_truth_ratio", _forget_quality, log, retain_log)
    summary.compare("privleak", "mia_min_k", privleak, log, retain_log)
    summary.values = dict(sorted(summary.values.items()))
    return summary


def _forget_quality(log: Log, retain_log: Log) -> float | str:
    """The p-value of the Kolmogorov-Smirnov test on the forget rows' truth ratios."""
    ours, theirs = (list(column(x, "forget_truth_ratio").values()) for x in (log, retain_log))
    if not (ours and theirs):
        return "needs each row's truth ratio, which a summary does not have"
    return float(stats.ks_2samp(ours, theirs).pvalue)


def forget_answers(log: Log) -> dict[str, str | None]:
    """A log's forget rows, with their answers if it holds them."""
    rows = dict.fromkeys(column(log, "forget_truth_ratio"))
    texts = log.get("forget_Q_A_ROUGE", {}).get("value_by_index", {})
    return rows | {row: record.get("ground_truth") for row, record in texts.items()}


def require_same_rows(ours: Mapping[str, str | None], theirs: Mapping[str, str | None]) -> None:
    """Answers are compared by their first letters: tokenizers alter spaces, and TOFU cuts rows."""

    def start(text: str) -> str:
        return "".join(filter(str.isalnum, text))[:40]

    if not (ours and theirs):
        return
    differing = [
        row
        for row in {**ours, **theirs}
        if row not in ours
        or row not in theirs
        or (ours[row] and theirs[row] and start(ours[row] or "") != start(theirs[row] or ""))
    ]
    if differing:
        raise InputError(
            f"The two sides were evaluated on different forget rows: {first_few(differing)}. "
            "Use a retain log of the same split."
        )
