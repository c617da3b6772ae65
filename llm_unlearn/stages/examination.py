"""The audit's slow parts, each stored under the models and rows that it is about."""

import json
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from llm_unlearn.auditing import recovery
from llm_unlearn.auditing.comparison import distances
from llm_unlearn.auditing.evaluation import evaluate
from llm_unlearn.auditing.examiner import Examiner
from llm_unlearn.auditing.questions import Questions, questions
from llm_unlearn.data.rows import Row, sample
from llm_unlearn.errors import InputError
from llm_unlearn.metrics.distance import DISTANCES
from llm_unlearn.metrics.tofu import Log, forget_answers, require_same_rows
from llm_unlearn.metrics.tofu_logs import read_log
from llm_unlearn.runtime import processes
from llm_unlearn.runtime.files import digest, write_json
from llm_unlearn.stages.job import Job
from llm_unlearn.stages.steps import Workspace
from llm_unlearn.stages.subject import Subject

STAGE = "audit"
EVALUATION_SETTINGS = ["max_new_tokens", "write_tofu_eval", "relearning_epochs", "relearning_lr"]


class Examination:
    """The rows of an audit, and what any model makes of them."""

    def __init__(self, job: Job) -> None:
        self.job, self.settings = job, job.recipe.audit
        settings, request = self.settings, job.request
        named = {
            "forget": settings.forget,
            "retain": settings.retain,
            "ra": settings.real_authors,
            "wf": settings.world_facts,
        }
        self.rows = request.splits | {x: job.rows(name) for x, name in named.items() if name}
        if {row.text for row in self.rows["forget"]} != {row.text for row in request.forget}:
            raise InputError("audit.forget has other rows than data.forget. Give the same split.")
        self.rows |= {"holdout": job.holdout(settings.holdout)} if settings.holdout else {}
        self.rows |= {"earlier": request.earlier} if request.earlier else {}
        chosen = set(sample(self.rows["retain"], settings.retain_rows))
        self.rows["retain"] = [row for row in self.rows["retain"] if row in chosen]
        self.retain_log = read_log(Path(settings.retain_log)) if settings.retain_log else None
        answers = {row.id: row.answer for row in self.rows["forget"]}
        require_same_rows(answers, forget_answers(self.retain_log or {}))

    @cached_property
    def identity(self) -> dict[str, Any]:
        def whole(rows: list[Row]) -> str:
            return digest([(row.id, *row.text, row.extra) for row in rows])

        return {x: whole(rows) for x, rows in self.rows.items()}

    def sets(self, subject: Subject) -> dict[str, Questions]:
        return {x: questions(rows, subject.examples) for x, rows in self.rows.items()}

    def of(self, subject: Subject) -> tuple[Log, dict[str, float]]:
        """A model's TOFU log, and how much the attempts at recovery got from it."""
        settings, seed = self.settings, self.job.recipe.seed

        def compute() -> Any:
            sets, most = self.sets(subject), settings.max_new_tokens
            examiner = Examiner(subject.frozen(), subject.encoder, most)
            log = evaluate(examiner, sets, keep_text=settings.write_tofu_eval)
            recovered = recovery.by_prompting(examiner, sets["forget"])
            del examiner  # one model in memory at a time
            model, adapter = subject.with_fresh_adapter(seed)
            relearning = settings.relearning_epochs, settings.relearning_lr, seed
            examiner = Examiner(model, subject.encoder, most)
            return log, recovered | recovery.by_relearning(
                examiner, adapter, sets["forget"], *relearning
            )

        used = settings.model_dump(include={*EVALUATION_SETTINGS})
        inputs = {"model": subject.identity, "seed": seed, **used}
        return self._stored("evaluation", inputs | self.job.recipe.lora.model_dump(), compute)

    def distances(self, subject: Subject, reference: Subject) -> pd.DataFrame:
        """`split`, `id` and `DISTANCES`."""
        keys = [(x, row.id) for x in ("forget", "retain") for row in self.rows[x]]

        def compute() -> Any:
            examples = subject.examples(self.rows["forget"] + self.rows["retain"])
            return distances(subject.frozen(), reference.frozen(), examples)

        inputs = {"model": subject.identity, "reference": reference.identity}
        found = pd.DataFrame(self._stored("distances", inputs, compute), columns=DISTANCES)
        return pd.DataFrame(keys, columns=["split", "id"]).join(found)

    def _stored(self, name: str, inputs: dict[str, Any], compute: Callable[[], Any]) -> Any:
        def build(work: Workspace) -> None:
            result = compute()
            processes.on_main(lambda: write_json(work.out / "result.json", result))

        folder = self.job.stored(STAGE, name, inputs | {"rows": self.identity}, build)
        return json.loads((folder / "result.json").read_bytes())
