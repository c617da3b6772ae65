"""`audit`: a verdict on one model, with its metrics and a report."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from llm_unlearn.auditing.audit_data import AuditData
from llm_unlearn.auditing.evidence import SETTINGS
from llm_unlearn.auditing.result import AuditResult, audit_model
from llm_unlearn.auditing.stored import STAGE
from llm_unlearn.auditing.verdict import failures
from llm_unlearn.benchmarks.base import BenchmarkInputs
from llm_unlearn.benchmarks.harness.tasks import Tasks
from llm_unlearn.benchmarks.table import BENCHMARKS
from llm_unlearn.commands.job import Job
from llm_unlearn.data.grids import Records
from llm_unlearn.data.rows import Row, sample, sample_apart
from llm_unlearn.data.sources import load_records
from llm_unlearn.data.tables import write_table
from llm_unlearn.errors import InputError, OutcomeError
from llm_unlearn.model.format_check import require_known_format
from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.model.memory_plan import require_room
from llm_unlearn.reporting.page import write_report
from llm_unlearn.reporting.results import AUDIT
from llm_unlearn.runtime import distributed
from llm_unlearn.runtime.files import digest, write_json
from llm_unlearn.runtime.progress import log
from llm_unlearn.store.key import keyed_digest
from llm_unlearn.store.ledger import Ledger
from llm_unlearn.store.steps import Workspace


def audit(job: Job, reference_names: list[str], out: Path) -> dict[str, Any]:
    job.require_known_past()
    data = audit_data(job, job.loader)
    names = reference_names or list(filter(None, [job.recipe.retrain.model]))
    references = list(map(job.loader.reference, names))

    result = audit_step(job, data, job.loader, references, _model_before(job), out)

    if (failed := failures("The model", result)) and job.recipe.outcome.strict is not False:
        raise OutcomeError("\n".join(failed), result)
    return result


def audit_data(job: Job, loader: ModelLoader) -> AuditData:
    """Read and check the rows of the audit, its benchmark and its tasks."""
    settings, request, data = job.recipe.audit, job.request, job.recipe.data

    def read_rows(name: str) -> list[Row]:
        return loader.fitted(job.rows(name))

    def read_records(split: str) -> Records:
        if not data.source:
            raise InputError(
                f"audit.benchmark={settings.benchmark} needs the split {split}. "
                "Set data.source to the benchmark's data set on the hub, or to a copy in a folder."
            )
        return load_records(split, data.source, job.keeps_downloads, data.encoding)

    named = {"forget": settings.forget, "retain": settings.retain}
    rows = request.splits | {x: read_rows(name) for x, name in named.items() if name}
    if {row.text for row in rows["forget"]} != {row.text for row in request.forget}:
        raise InputError("audit.forget has other rows than data.forget. Give the same split.")
    rows |= {"holdout": job.holdout(settings.holdout)} if settings.holdout else {}
    rows |= {"earlier": request.earlier} if request.earlier else {}
    # A row that holds a secret must lose it, which is no damage.
    private = {row.text for row in request.retain} - {row.text for row in request.public_retain}
    rows["retain"] = [row for row in rows["retain"] if row.text not in private] or rows["retain"]
    # Damage would be understated on the rows that the curvature protects.
    protected = {row.text for row in sample(request.public_retain, job.recipe.curvature.rows)}
    avoided = [row for row in rows["retain"] if row.text in protected]
    chosen = set(sample_apart(rows["retain"], settings.retain_rows, "audit", avoided))
    rows["retain"] = [row for row in rows["retain"] if row in chosen]
    benchmark = BENCHMARKS[settings.benchmark](
        BenchmarkInputs(loader, rows, read_rows, read_records)
    )
    return AuditData(loader, request, rows, benchmark, Tasks(settings) if settings.tasks else None)


def audit_step(
    job: Job,
    data: AuditData,
    loader: ModelLoader,
    references: Sequence[ModelLoader],
    before: ModelLoader | None,
    out: Path,
) -> dict[str, Any]:
    """Have `out` hold the audit of `loader`'s model. Returns the content of `audit.json`."""
    recipe, record = job.recipe, Ledger.read(loader.source.folders[-1:]).last_request
    is_exact = record.get("method") == "retrain"  # which may well give a reference's very weights
    hashes = [each.weights_hash for each in (references if is_exact else (loader, *references))]
    if len(set(hashes)) < len(hashes) or (before and before.weights_hash == loader.weights_hash):
        raise InputError(
            "The same weights stand on both sides, so the audit would compare a model with itself. "
            "Give references that were retrained without the forget rows, each with its own seed, "
            "and as --before the model that was unlearned from."
        )

    def build(work: Workspace) -> None:
        require_room(loader, "an audit")
        for other in filter(None, [*references, before]):
            loader.require_comparable(other, data.rows["forget"] + data.rows["retain"])
        for reference in references:
            reference.frozen(merge=False)  # so that a broken one is refused before the slow work
        # Unlearning makes the rows look unknown in the right format, so ask the model before it.
        known = before or loader
        require_known_format(known, known.frozen(), data.rows["forget"], data.rows["retain"])
        result = audit_model(job.store, data, loader, references, before, record)
        distributed.on_rank_zero(lambda: _write(result, work.out))

    inputs = {
        "model": loader.identity,
        "retrained": [reference.identity for reference in references],
        "before": before and before.identity,
        "rows": data.digest,
        "record": keyed_digest(record),
        "retain_log": digest(data.benchmark.retain_log),
        "tasks": data.tasks and data.tasks.digest,
        **recipe.model_dump(include={"seed", "lora", "tolerance"}),
        **recipe.audit.model_dump(include=SETTINGS),
        "collapse": recipe.outcome.max_retain_shift,
    }
    return json.loads((job.store.ensure(STAGE, out, inputs, build) / AUDIT).read_bytes())


def _model_before(job: Job) -> ModelLoader | None:
    """The model before unlearning: the one named, or the one on record if it is still there."""
    if job.recipe.audit.before:
        return job.loader.reference(job.recipe.audit.before)
    if not (known := job.ledger.last_request.get("before")):
        return None
    try:
        source = replace(
            job.loader.source, name=known["name"], adapter=known["adapter"], origin=None
        )
        if (loader := ModelLoader(job.recipe, source)).weights_hash == known["hash"]:
            return loader
    except InputError:
        pass
    log.warning("The model before unlearning has moved or changed. Give it as --before.")
    return None


def _write(result: AuditResult, out: Path) -> None:
    for name, content in {AUDIT: result.summary, **result.files}.items():
        write_json(out / name, content)
    if result.distances is not None:
        write_table(result.distances, out / "distances.csv")
    write_report(out)
