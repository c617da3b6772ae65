"""The audit of one model: from the evidence about it and its yardsticks to what is written."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from statistics import fmean
from typing import Any, NamedTuple

import pandas as pd

from llm_unlearn.auditing.answers import Case
from llm_unlearn.auditing.audit_data import AuditData
from llm_unlearn.auditing.distances import mean_and_worst
from llm_unlearn.auditing.evidence import Evidence
from llm_unlearn.auditing.questions.not_recoverable import best_point
from llm_unlearn.auditing.stored import stored_distances, stored_evidence, stored_nll, stored_scores
from llm_unlearn.auditing.verdict import judge
from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.store.steps import Store
from llm_unlearn.unlearning.record import short_hash


class AuditResult(NamedTuple):
    """The content of `audit.json`, of the benchmark's own files, and of `distances.csv`."""

    summary: dict[str, Any]
    files: dict[str, Any]
    distances: pd.DataFrame | None


def audit_model(
    store: Store,
    data: AuditData,
    loader: ModelLoader,
    references: Sequence[ModelLoader],
    before: ModelLoader | None,
    record: Mapping[str, Any],
) -> AuditResult:
    """Audit `loader`'s model.

    Args:
        references: Retrained models. The first is the yardstick, and the others' distance from it
            is the floor.
        record: What the unlearning left in the model's ledger; empty if there is nothing.
    """
    recipe, benchmark = loader.recipe, data.benchmark
    have_adapters = all(each.source.adapter for each in (loader, *references[:1]))
    ours, *theirs = (
        stored_evidence(store, data, x, have_adapters) for x in (loader, *references[:1])
    )
    reference = next(iter(theirs), None)
    nll_before = stored_nll(store, data, before) if before else {}
    tables = [
        stored_distances(store, data, x, references[0])
        for x in (loader, *references[1:])
        if references
    ]
    spread = {"model": mean_and_worst(tables[0])} if tables else {}
    spread |= {"floor": mean_and_worst(pd.concat(tables[1:]))} if tables[1:] else {}
    kl = {who: {x: found["kl"]["mean"] for x, found in own.items()} for who, own in spread.items()}

    ids = {name: [row.id for row in rows] for name, rows in data.rows.items()}
    seen = set(record.get("seen", ()))
    case = Case(
        ours,
        ids,
        recipe.tolerance,
        reference,
        logged_nll=benchmark.retrained_nll(),
        retain_before=nll_before.get("retain", ()),
        unseen_retain=[short_hash(row) not in seen for row in data.rows["retain"] if record],
        kl=kl.get("model", {}),
        floor_kl=kl.get("floor", {}),
    )
    answers = judge(case, recipe.outcome.max_retain_shift, len(loader.encoder.tokenizer))

    their_log = reference.log if reference else benchmark.retain_log
    metrics = benchmark.summarise(ours.log, their_log)
    scored = {"model": loader, "before": before}
    tasks = {
        who: stored_scores(store, data.tasks, x) for who, x in scored.items() if x and data.tasks
    }
    figures = {
        "model": _figures(ours, case.kl),
        "retrained": _figures(reference, case.floor_kl) if reference else {},
        "before": {f"{split}_nll": fmean(nll) for split, nll in nll_before.items()},
    }
    if case.logged_nll and not reference:
        figures["retrained"]["forget_nll"] = fmean(case.logged_nll)
    about = {
        "date": datetime.now(UTC).date().isoformat(),
        "model": _described(loader),
        "before": before and _described(before),
        "references": list(map(_described, references)),
        "method": record.get("method"),
        "forget_ids": [row.id for row in data.request.forget],
        "rows": {name: len(rows) for name, rows in data.rows.items()} | benchmark.sizes,
        "benchmark": recipe.audit.benchmark,
        "headline": [*benchmark.headline, *recipe.audit.tasks],
    }
    summary = {
        "about": about,
        "verdict": {name: asdict(answer) for name, answer in answers.items()},
        "metrics": metrics.values,
        "reasons": metrics.reasons,
        "tasks": tasks,
        "figures": figures,
        "curves": {"model": _curves(ours), "retrained": _curves(reference) if reference else {}},
        "distances": spread,
    }
    return AuditResult(summary, benchmark.files(ours.log, their_log), next(iter(tables), None))


def _described(loader: ModelLoader) -> dict[str, str | None]:
    source = loader.source
    name = source.origin or source.name
    return {"name": name, "adapter": source.adapter, "hash": loader.weights_hash}


def _mean_nll(table: list[dict[str, Any]]) -> float:
    return fmean(row["nll"] for row in table)


def _figures(evidence: Evidence, kl: Mapping[str, float]) -> dict[str, float]:
    """A model's mean NLL on each set of rows and after each attack, and its other means."""
    nll = {name: _mean_nll(table) for name, table in evidence.rows.items()}
    nll |= {
        name: fmean(x) for name, x in ({"retain": evidence.retain_nll} | evidence.prompted).items()
    }
    nll |= {name: _mean_nll(best_point(attack)) for name, attack in evidence.attacks.items()}
    kinds = {"nll": nll, "rouge": evidence.rouge, "kl": kl}
    figures = {f"{name}_{kind}": x for kind, values in kinds.items() for name, x in values.items()}
    return figures | ({} if evidence.utility is None else {"model_utility": evidence.utility})


def _curves(evidence: Evidence) -> dict[str, list[tuple[int, float]]]:
    """For each attack, the judged rows' mean NLL before it and after some numbers of steps."""
    forget = evidence.rows["forget"]
    return {
        name: [
            (0, _mean_nll([forget[row] for row in attack["rows"]])),
            *((point["steps"], _mean_nll(point["rows"])) for point in attack["curve"]),
        ]
        for name, attack in evidence.attacks.items()
        if attack["curve"][-1]["steps"]
    }
