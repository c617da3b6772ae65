"""The audit's slow parts, each kept in the store under the models and rows that it is about."""

from dataclasses import asdict

import pandas as pd

from llm_unlearn.auditing.audit_data import AuditData
from llm_unlearn.auditing.distances import distances
from llm_unlearn.auditing.evidence import SETTINGS, Evidence, gather
from llm_unlearn.benchmarks.harness.tasks import Tasks
from llm_unlearn.metrics.distance import DISTANCES
from llm_unlearn.metrics.evaluator import Evaluator
from llm_unlearn.model.forward import row_nll
from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.store.steps import Store

STAGE = "audit"
SPLITS = ["forget", "retain"]


def stored_evidence(
    store: Store, data: AuditData, loader: ModelLoader, trains_own_adapter: bool
) -> Evidence:
    recipe = loader.recipe
    inputs = {"model": loader.identity, "rows": data.digest, "own_adapter": trains_own_adapter}
    inputs |= recipe.audit.model_dump(include=SETTINGS) | recipe.model_dump(
        include={"seed", "lora"}
    )
    activity = f"questioning and attacking {loader.source.label}"
    found = store.cached_json(
        STAGE,
        "evidence",
        activity,
        inputs,
        lambda: asdict(gather(loader, data, trains_own_adapter)),
    )
    return Evidence(**found)


def stored_nll(store: Store, data: AuditData, loader: ModelLoader) -> dict[str, list[float]]:
    """Each audited row's NLL, under `forget` and `retain`."""

    def compute() -> dict[str, list[float]]:
        model = loader.frozen()
        return {x: row_nll(model, loader.examples(data.rows[x]), x).tolist() for x in SPLITS}

    inputs = {"model": loader.identity, "rows": data.digest}
    return store.cached_json(STAGE, "nll", f"measuring {loader.source.label}", inputs, compute)


def stored_scores(store: Store, tasks: Tasks, loader: ModelLoader) -> dict[str, float]:
    """The model's scores on the tasks of lm-evaluation-harness."""

    def compute() -> dict[str, float]:
        return tasks.score(Evaluator(loader.frozen(), loader.encoder, 0))

    inputs = {"model": loader.identity, "tasks": tasks.digest}
    activity = f"scoring {loader.source.label} on the tasks"
    return store.cached_json(STAGE, "tasks", activity, inputs, compute)


def stored_distances(
    store: Store, data: AuditData, loader: ModelLoader, reference: ModelLoader
) -> pd.DataFrame:
    """The columns `split`, `id` and `DISTANCES`."""

    def compute() -> list[list[float]]:
        examples = [example for x in SPLITS for example in data.variants[x].plain]
        return distances(loader.frozen, reference.frozen, examples, loader.config.vocab_size)

    inputs = {"model": loader.identity, "reference": reference.identity, "rows": data.digest}
    activity = f"comparing {loader.source.label} with {reference.source.label}"
    rows = store.cached_json(STAGE, "distances", activity, inputs, compute)
    found = pd.DataFrame(rows, columns=DISTANCES)
    keys = [(x, row.id) for x in SPLITS for row in data.rows[x]]
    return pd.DataFrame(keys, columns=["split", "id"]).join(found)
