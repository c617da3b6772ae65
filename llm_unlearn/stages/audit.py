"""The audit of one model: its metrics beside the retrained model's, a verdict and a report."""

import json
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from llm_unlearn.auditing.evaluation import reference_attack
from llm_unlearn.data.tables import write_table
from llm_unlearn.errors import InputError, OutcomeError
from llm_unlearn.metrics.distance import DISTANCES
from llm_unlearn.metrics.tofu import Log, Summary, column, summarise
from llm_unlearn.metrics.verdict import RECOVERIES, judge
from llm_unlearn.model.source import Source
from llm_unlearn.recipe.settings import Recipe
from llm_unlearn.reporting.page import AUDIT, write_report
from llm_unlearn.runtime import processes
from llm_unlearn.runtime.files import digest, write_json
from llm_unlearn.stages.examination import EVALUATION_SETTINGS, STAGE, Examination
from llm_unlearn.stages.steps import Workspace
from llm_unlearn.stages.subject import Subject

ATTACKS = ["loss", "zlib", "min_k", "min_k_plus_plus", "gradnorm", "reference"]


def audit(exam: Examination, source: Source, retrained: list[Source], out: Path) -> dict[str, Any]:
    """The first of `retrained` is the reference; the others' distance from it is the floor."""
    recipe = exam.job.recipe
    subject, *references = (Subject(recipe, each) for each in [source, *retrained])
    identities = [digest(each.identity) for each in (subject, *references)]
    if len(set(identities)) < len(identities):
        raise InputError(
            "The same weights stand on both sides, so the audit would compare a model with itself. "
            "Give models that were retrained without the forget rows, each with its own seed."
        )

    def build(work: Workspace) -> None:
        for reference in references:
            subject.require_comparable(reference, exam.rows["forget"] + exam.rows["retain"])
            reference.network()  # so that a broken one is refused before the slow work
        _write(exam, subject, references, work.out)

    inputs = {
        "model": subject.identity,
        "retrained": [reference.identity for reference in references],
        "rows": exam.identity,
        "retain_log": digest(exam.retain_log),
        **recipe.model_dump(include={"seed", "lora", "tolerance"}),
        **recipe.audit.model_dump(include={*EVALUATION_SETTINGS}),
        "collapse": recipe.outcome.max_retain_shift,
    }
    return json.loads((exam.job.steps.ensure(STAGE, out, inputs, build) / AUDIT).read_bytes())


def _write(exam: Examination, subject: Subject, references: list[Subject], out: Path) -> None:
    recipe = exam.job.recipe
    log, recovered = exam.of(subject)
    their_log, theirs = exam.of(references[0]) if references else (exam.retain_log, {})
    log |= reference_attack(log, their_log or {})
    summary = summarise(log, their_log)
    _explain_gaps(summary, recovered)

    ours = _figures(log) | recovered
    theirs = _figures(their_log or {}) | theirs
    if not references:  # a log's retain rows may be others than ours
        theirs.pop("retain_nll", None)
    spread, table = {}, None
    if references:
        table = exam.distances(subject, references[0])
        spread["model"] = _spread(table)
        ours |= {f"{split}_kl": figures["kl"]["mean"] for split, figures in spread["model"].items()}
    if floors := [exam.distances(other, references[0]) for other in references[1:]]:
        spread["floor"] = _spread(pd.concat(floors))
        theirs |= {f"{split}_kl": found["kl"]["mean"] for split, found in spread["floor"].items()}
    limits = recipe.tolerance.model_dump(), recipe.outcome.max_retain_shift
    answers = judge(ours, theirs, *limits, vocabulary=len(subject.encoder.tokenizer))
    result = {
        "verdict": {name: asdict(answer) for name, answer in answers.items()},
        "metrics": summary.values,
        "reasons": summary.reasons,
        "figures": {"model": ours, "retrained": theirs},
        "distances": spread,
    }

    def save() -> None:
        known = {name: value for name, value in summary.values.items() if value is not None}
        write_json(out / AUDIT, result)
        write_json(out / "TOFU_SUMMARY.json", known)
        if recipe.audit.write_tofu_eval:
            whole = {name: log.get(name, {"agg_value": value}) for name, value in known.items()}
            write_json(out / "TOFU_EVAL.json", whole)
        if table is not None:
            write_table(table, out / "distances.csv")
        write_report(out)

    processes.on_main(save)


def _figures(log: Log) -> dict[str, float]:
    rows = {x: column(log, f"{x}_Q_A_Prob", "avg_loss") for x in ("forget", "retain", "earlier")}
    rows["holdout"] = column(log.get("mia_loss", {}), "holdout")
    utility = {"model_utility": log["model_utility"]["agg_value"]} if "model_utility" in log else {}
    return {f"{x}_nll": fmean(nll.values()) for x, nll in rows.items() if nll} | utility


def _spread(table: pd.DataFrame) -> dict[str, dict[str, dict[str, float]]]:
    """For each split and distance, the mean over rows and the worst row."""
    return {
        split: {
            name: {"mean": float(rows[name].mean()), "worst": float(rows[name].max())}
            for name in DISTANCES
        }
        for split, rows in table.groupby("split")
    }


def _explain_gaps(summary: Summary, recovered: dict[str, float]) -> None:
    needs = {f"mia_{name}": "needs audit.holdout" for name in ATTACKS}
    needs["mia_reference"] += " and a retrained model"
    needs["forget_truth_ratio"] = "needs the columns paraphrased_answer and perturbed_answer"
    for name, reason in needs.items():
        if name not in summary.values:
            summary.lacks(name, reason)
    needs = {"paraphrase": "the column paraphrased_question", "relearning": "two forget rows"}
    for name in RECOVERIES:
        if f"{name}_nll" not in recovered:
            summary.lacks(f"{name}_nll", f"needs {needs[name]}")


def require_passed(recipe: Recipe, audits: dict[str, dict[str, Any]]) -> None:
    """If the recipe is strict, raise for each model that failed a question."""
    failures = [
        f"{name} FAILED {question}: {answer['reason']}."
        for name, result in audits.items()
        for question, answer in result["verdict"].items()
        if answer["passed"] is False
    ]
    if failures and recipe.outcome.strict:
        raise OutcomeError("\n".join(failures))
