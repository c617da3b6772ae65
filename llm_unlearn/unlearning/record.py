"""What an unlearning leaves in the model's encrypted record, for the audit to read."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llm_unlearn.data.rows import Row
from llm_unlearn.runtime.files import digest
from llm_unlearn.training.phases import History, Phase, rows_drawn
from llm_unlearn.unlearning.config import MethodConfig
from llm_unlearn.unlearning.runner import MethodRunner


def request_record(
    runner: MethodRunner, config: MethodConfig, phases: Sequence[Phase], history: History
) -> dict[str, Any]:
    """The method, the model that it started from, and the retain rows that it took care of."""
    source, retain = runner.loader.whole.source, runner.request.retain
    settings, rows = runner.origin
    seen = [retain[at] for at in rows_drawn(phases, history, "retain")]
    seen += runner.curvature_spec(config).rows if config.uses_retain_sample else []
    return {
        "method": config.method,
        "before": {
            "name": _absolute(source.origin or source.name),
            "adapter": source.adapter and _absolute(source.adapter),
            "hash": runner.loader.whole.weights_hash,
        },
        "origin": [settings, rows and max(rows - len(runner.request.forget), 0)],
        "seen": sorted(set(map(short_hash, seen))),
    }


def short_hash(row: Row) -> str:
    return digest(row.text)[:12]


def _absolute(name: str) -> str:
    """A hub name stays as it is."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name
