"""TOFU as the audit uses it. Its metrics are taken on the audit's own rows, whatever they are."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from llm_unlearn.benchmarks.base import Benchmark, BenchmarkInputs
from llm_unlearn.benchmarks.results import Log, Summary, column
from llm_unlearn.benchmarks.tofu.evaluation import evaluate, explain_gaps, reference_attack
from llm_unlearn.benchmarks.tofu.logs import read_log
from llm_unlearn.benchmarks.tofu.metrics import forget_answers, require_same_rows, summarise
from llm_unlearn.data.variants import row_variants
from llm_unlearn.metrics.evaluator import Evaluator


class Tofu(Benchmark):
    utility = "model_utility"
    headline = ("forget_quality", utility)

    def __init__(self, inputs: BenchmarkInputs) -> None:
        settings = inputs.loader.recipe.audit
        named = {"ra": settings.real_authors, "wf": settings.world_facts}
        own = {x: inputs.read_rows(name) for x, name in named.items() if name}
        sets = {**inputs.rows, **own}
        self._sets = {x: row_variants(rows, inputs.loader.examples) for x, rows in sets.items()}
        self._keeps_text = settings.write_tofu_eval
        self.identity = [{x: asdict(self._sets[x]) for x in own}, self._keeps_text]
        self.sizes = {x: len(rows) for x, rows in own.items()}
        self.retain_log = read_log(Path(settings.retain_log)) if settings.retain_log else {}
        require_same_rows({r.id: r.answer for r in sets["forget"]}, forget_answers(self.retain_log))

    def evaluate(self, evaluator: Evaluator) -> Log:
        return evaluate(evaluator, self._sets, self._keeps_text)

    def summarise(self, log: Log, retrained: Log) -> Summary:
        summary = summarise(log | reference_attack(log, retrained), retrained)
        explain_gaps(summary)
        return summary

    def files(self, log: Log, retrained: Log) -> dict[str, Any]:
        known = self.summarise(log, retrained).known
        log = log | reference_attack(log, retrained)
        whole = {name: log.get(name, {"agg_value": x}) for name, x in known.items()}
        return {"TOFU_SUMMARY.json": known} | (
            {"TOFU_EVAL.json": whole} if self._keeps_text else {}
        )

    def retrained_nll(self) -> list[float]:
        logged = column(self.retain_log, "forget_Q_A_Prob", "avg_loss")
        ids = self._sets["forget"].ids
        return [logged[row] for row in ids] if logged.keys() >= {*ids} else []
