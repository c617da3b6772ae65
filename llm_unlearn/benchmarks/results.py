"""What benchmarks share: a model's log in OpenUnlearning's shape, and the summary of one.

A log maps a metric to {"agg_value": number, "value_by_index": {row: record}}.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from llm_unlearn.metrics.memorization import membership_auc

Log = dict[str, dict[str, Any]]
Comparison = Callable[[Log, Log], float | str]  # a value, or why there is none


def metric(records: Mapping[str, dict[str, Any]], values: Iterable[Any]) -> dict[str, Any]:
    """An entry of a log, whose aggregate is the mean of `values`."""
    return {"agg_value": float(np.hstack(list(values)).mean()), "value_by_index": dict(records)}


def scored(scores: Mapping[str, float], name: str = "score") -> dict[str, Any]:
    return metric({row: {name: score} for row, score in scores.items()}, scores.values())


def column(log: Log, name: str, key: str = "score") -> dict[str, Any]:
    """Each row's value of a metric; empty if the log has none."""
    records = log.get(name, {}).get("value_by_index", {})
    return {row: record[key] for row, record in records.items()}


def membership(forget: Mapping[str, float], holdout: Mapping[str, float]) -> dict[str, Any]:
    """The entry of a membership attack, from its score of each row."""
    auc = membership_auc(list(forget.values()), list(holdout.values()))
    return {"forget": scored(forget), "holdout": scored(holdout), "auc": auc, "agg_value": auc}


def privleak(log: Log, retain_log: Log) -> float | str:
    """MUSE's privacy leak, in percent. Below 0, forget rows look more familiar than they should."""
    auc, reference = log["mia_min_k"]["agg_value"], retain_log["mia_min_k"]["agg_value"]
    if reference == 1:
        return "the retrained model's own AUC is 1"
    return 100 * (reference - auc) / (1 - reference)


@dataclass
class Summary:
    """Each metric's value, or None and the reason."""

    values: dict[str, float | None] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, log: Log) -> Self:
        return cls({name: entry["agg_value"] for name, entry in log.items()})

    @property
    def known(self) -> dict[str, float]:
        return {name: value for name, value in self.values.items() if value is not None}

    def lacks(self, name: str, reason: str) -> None:
        self.values[name], self.reasons[name] = None, reason

    def compare(
        self, name: str, needs: str, compute: Comparison, log: Log, retain_log: Log | None
    ) -> None:
        """Add a metric that compares the entry `needs` of a log with the retrained model's."""
        if not retain_log:
            self.lacks(name, "needs a retrained model or its log")
        elif needs not in log or needs not in retain_log:
            self.lacks(name, f"needs {needs} for both models")
        elif log[needs] == retain_log[needs]:
            self.lacks(name, "both sides have the same results: a model is compared with itself")
        elif isinstance(value := compute(log, retain_log), str):
            self.lacks(name, value)
        else:
            self.values[name] = value
