"""The benchmarks under their names, and their metrics of a model that is in memory."""

from typing import Protocol

from llm_unlearn.benchmarks.base import Benchmark
from llm_unlearn.benchmarks.harness.tasks import Tasks
from llm_unlearn.benchmarks.muse import Muse
from llm_unlearn.benchmarks.tofu.benchmark import Tofu
from llm_unlearn.metrics.evaluator import Evaluator

BENCHMARKS: dict[str, type[Benchmark]] = {"tofu": Tofu, "muse": Muse}


class Measures(Protocol):
    """What a model is measured on. The audit's `AuditData` is one."""

    benchmark: Benchmark
    tasks: Tasks | None


def summary_metrics(evaluator: Evaluator, data: Measures) -> dict[str, float]:
    """The benchmark's metrics and the tasks' scores. Nothing is stored. All processes call this.

    A metric that compares with a retrained model is there only with `audit.retain_log`.
    """
    benchmark = data.benchmark
    metrics = benchmark.summarise(benchmark.evaluate(evaluator), benchmark.retain_log).known
    return metrics | (data.tasks.score(evaluator) if data.tasks else {})
