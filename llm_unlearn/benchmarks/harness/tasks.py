"""The tasks that `audit.tasks` names: found and checked first, and then scored on any model."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
lazy from lm_eval.evaluator import evaluate
lazy from lm_eval.models.utils import normalize_gen_kwargs
lazy from lm_eval.tasks import TaskManager

from llm_unlearn.errors import InputError, suggest
from llm_unlearn.metrics.evaluator import Evaluator
from llm_unlearn.model.source import as_input_error
from llm_unlearn.recipe.settings import AuditSettings
from llm_unlearn.runtime.files import file_digest
from llm_unlearn.store.key import keyed_digest
lazy from llm_unlearn.benchmarks.harness.language_model import LanguageModel

PYTHON_SEED, OTHER_SEED = 0, 1234  # those of the `lm_eval` command


class Tasks:
    """Some tasks with their data, which is downloaded when this is made."""

    def __init__(self, settings: AuditSettings) -> None:
        if find_spec("lm_eval") is None:
            raise InputError(
                "audit.tasks needs lm-evaluation-harness. Run `pip install 'llm-unlearn[tasks]'`."
            )
        self.names, self.limit = settings.tasks, settings.task_limit
        self.folder = Path(settings.task_folder) if settings.task_folder else None
        manager = _manager_of(self.names, self.folder)
        fix = "Check the tasks' files, and that their data can be downloaded or is in the cache."
        with as_input_error("load audit.tasks", fix), _seeded():
            self._loaded = manager.load(list(self.names))
        for name, task in self._loaded["tasks"].items():
            _require_supported(name, task)

    @cached_property
    def digest(self) -> str:
        """A hash of all that decides the scores, beside the model."""
        paths = sorted(self.folder.rglob("*")) if self.folder else []
        files = [file_digest(path) for path in paths if path.is_file() and path.suffix != ".pyc"]
        with _seeded():
            questions = {name: list(task.eval_docs) for name, task in self._loaded["tasks"].items()}
        return keyed_digest([self.names, self.limit, files, questions, version("lm_eval")])

    def score(self, evaluator: Evaluator) -> dict[str, float]:
        """Each task's and group's metrics, under names like `mmlu/acc`. All processes call this."""
        for task in self._loaded["tasks"].values():
            task.set_fewshot_seed(OTHER_SEED)  # so that every model sees the same solved examples
        with _seeded():
            model = LanguageModel(evaluator)
            found = evaluate(model, self._loaded, self.limit, bootstrap_iters=0, log_samples=False)
        return {
            f"{task}/{metric.removesuffix(',none')}": float(value)
            for task, metrics in found["results"].items()
            for metric, value in metrics.items()  # a metric's key is `NAME,FILTER`
            if "," in metric and isinstance(value, int | float | np.number) and math.isfinite(value)
        }


def _manager_of(names: list[str], folder: Path | None) -> Any:
    """An index that has all of `names`. The harness would also take a file's path for a name."""
    if folder:
        if not folder.is_dir():
            raise InputError(f"There is no folder {folder}. Correct audit.task_folder.")
        own = TaskManager(include_path=folder, include_defaults=False)
        if set(names) <= set(own.all_subtasks):
            return own
    manager = TaskManager(include_path=folder) if folder else _shipped_tasks()
    if unknown := [name for name in names if name not in manager.all_tasks]:
        nearest = suggest(unknown[0], manager.all_tasks)
        raise InputError(f"audit.tasks: the harness has no task {unknown[0]}. {nearest}")
    return manager


@cache
def _shipped_tasks() -> Any:
    """The index of the harness's own tasks, which takes seconds to build."""
    return TaskManager()


def _require_supported(name: str, task: Any) -> None:
    decoding = normalize_gen_kwargs(task.get_config("generation_kwargs") or {})
    faults = {
        "runs code that the model writes": getattr(task, "UNSAFE_CODE", False),
        "needs images or sound": getattr(task, "MULTIMODAL", False),
        "does not decode greedily": decoding["do_sample"] or decoding.get("num_beams", 1) > 1,
    }
    if fault := next((text for text, applies in faults.items() if applies), None):
        raise InputError(
            f"The task {name} {fault}. Take it out of audit.tasks, and run the `lm_eval` command "
            "on the exported model."
        )


@contextmanager
def _seeded() -> Iterator[None]:
    """Some tasks shuffle with the global generators, and every process must ask the same."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(PYTHON_SEED)
    np.random.seed(OTHER_SEED)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
