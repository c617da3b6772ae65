"""What the audit asks of a benchmark."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from llm_unlearn.benchmarks.results import Log, Summary
from llm_unlearn.data.grids import Records
from llm_unlearn.data.rows import Row
from llm_unlearn.metrics.evaluator import Evaluator
from llm_unlearn.model.loader import ModelLoader


@dataclass(frozen=True)
class BenchmarkInputs:
    """What a benchmark is made from.

    Attributes:
        loader: Gives the recipe, and the tokens, which are the same for all of an audit's models.
        rows: The audit's own, under `forget` and `retain`, and perhaps `holdout` and `earlier`.
        read_rows: Reads a file or a split, as rows that fit the model.
        read_records: Reads a split of `data.source`, with its columns as they are.
    """

    loader: ModelLoader
    rows: Mapping[str, list[Row]]
    read_rows: Callable[[str], list[Row]]
    read_records: Callable[[str], Records]


class Benchmark(ABC):
    """A benchmark with its data, which it reads and checks when it is made.

    Attributes:
        identity: All that decides a log, beside the model and the audit's own rows. It holds text.
        sizes: The number of rows in each of the benchmark's own sets.
        retain_log: A retrained model's published log, or nothing.
        headline: The names of the metrics that a comparison of runs shows.
        utility: The name of the metric that says how useful a model still is.
    """

    identity: Any
    sizes: dict[str, int]
    retain_log: Log
    headline: tuple[str, ...]
    utility: str

    @abstractmethod
    def __init__(self, inputs: BenchmarkInputs) -> None: ...

    @abstractmethod
    def evaluate(self, evaluator: Evaluator) -> Log:
        """Ask one model. All processes call this, and get the whole log."""

    @abstractmethod
    def summarise(self, log: Log, retrained: Log) -> Summary:
        """A model's metrics, from its log and a retrained model's, which may be empty."""

    @abstractmethod
    def files(self, log: Log, retrained: Log) -> dict[str, Any]:
        """The content of each JSON file that the benchmark adds to an audit's folder."""

    def retrained_nll(self) -> list[float]:
        """The retrained model's NLL on each forget row, if `retain_log` has them all."""
        return []
