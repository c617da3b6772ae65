"""The models and tables of one combination of a sweep, or of a whole run that has none."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from llm_unlearn.commands.audit import audit_data, audit_step
from llm_unlearn.commands.finetune import finetune_step
from llm_unlearn.commands.job import Job
from llm_unlearn.commands.measure import shifts
from llm_unlearn.commands.methods import runner_for
from llm_unlearn.commands.rank import ranking, score_rows
from llm_unlearn.commands.run_checks import check_run, is_audited
from llm_unlearn.commands.trials import (
    AFTER_TRAINING,
    NOT_IN_AN_AUDIT,
    Combination,
    Trial,
    naming,
)
from llm_unlearn.commands.unlearn import unlearn_step
from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.recipe.sweep import Settings, title
from llm_unlearn.store.run_folder import RunFolder
from llm_unlearn.unlearning.outcome import Outcome
from llm_unlearn.unlearning.runner import MethodRunner


def checked_parts(job: Job, planned: Sequence[Combination], stages: Sequence[str]) -> list[RunPart]:
    """Check every combination, before any of them does slow work."""
    parts, firsts = [], dict[Settings, Job]()
    for combination in planned:
        with naming(combination.settings):
            own = replace(job, recipe=combination.recipe, stated=combination.stated)
            first = firsts.setdefault(combination.without(AFTER_TRAINING), own)
            own.request = first.request
            parts.append(RunPart(own, first, combination, stages))
    return parts


class RunPart:
    """Each model and table is made when a stage first asks for it, after `start`.

    A step's folder is named after the swept keys that it reads, so parts share the other steps.

    Args:
        first: The job of the first part with the same model and rows, whose reading is reused.
    """

    def __init__(
        self, job: Job, first: Job, combination: Combination, stages: Sequence[str]
    ) -> None:
        self.job, self.recipe, self.out = job, job.recipe, job.home
        self.combination, self.trials, self._first = combination, combination.trials, first
        configs, self.header = check_run(job, stages)
        self.configs = dict(zip(job.recipe.run_methods, configs.values(), strict=True))
        self.outcomes: dict[str, Outcome] = {}

    def start(self, folder: RunFolder, stages: Sequence[str], chosen: Sequence[Trial]) -> None:
        """Allow these stages to build in the folder, for those of its trials that are chosen."""
        self._folder, self.trials = folder, [trial for trial in self.trials if trial in chosen]
        self.job.store.allowed, self.job.store.before_building = stages, folder.open

    def index_entry(self, trial: Trial) -> dict[str, Any]:
        """How the tables name a trial, and its folders within the run's."""
        method, seed = self.configs[trial.method].method, trial.seed
        return {
            "method": method,
            "settings": str(trial.settings),
            "seed": seed,
            "model": f"unlearned/{trial.unlearning.folder(method, seed)}",
            "audit": f"audits/{trial.settings.folder(method, seed)}",
        }

    @cached_property
    def original(self) -> ModelLoader:
        job = self.job
        if not self.recipe.finetune.enabled:
            return job.loader
        rows = job.request.retain + job.request.forget
        out = self.out / self.combination.without(AFTER_TRAINING).folder("original")
        return job.trained(finetune_step(job, rows, self.recipe.seed, out, "finetune"))

    @cached_property
    def retrained(self) -> list[ModelLoader]:
        """The retrained models, the reference first. Empty if the recipe has no way to get one."""
        job, settings = self.job, self.recipe.retrain
        if settings.model:
            return [job.loader.reference(settings.model)]
        seeds = [self.recipe.seed] if settings.seeds is None else settings.seeds
        training = self.combination.without(AFTER_TRAINING)
        outs = {seed: self.out / "retrained" / training.folder(seed=seed) for seed in seeds}
        return [
            job.trained(finetune_step(job, job.request.retain, seed, outs[seed], "retrain"))
            for seed in (seeds if self.recipe.finetune.enabled else [])
        ]

    @cached_property
    def runner(self) -> MethodRunner:
        job = self.job
        if self.recipe.finetune.enabled:
            return runner_for(job, self.original, finetunes=True)
        if job is self._first or job.loader.trains_all or not self.recipe.model.base:
            return runner_for(job, job.split_loader)
        split = self._first.split_loader.source  # taking the base out of a checkpoint is slow
        return runner_for(job, ModelLoader(self.recipe, split, job.loader))

    def unload(self) -> None:
        if "runner" in vars(self):
            self.runner.unload()

    @cached_property
    def unlearned(self) -> dict[Trial, ModelLoader]:
        loaders, job = {}, self.job
        merge = bool(self.recipe.model.base or job.loader.trains_all)
        for trial in self.trials:
            out, config = self.out / self.index_entry(trial)["model"], self.configs[trial.method]
            step = unlearn_step(job, self.runner, config, trial.seed, out, merge, self._make_room)
            self.outcomes[self._title(trial)] = step[1]
            loaders[trial] = job.loader.reference(str(out)) if merge else job.trained(out)
        self.unload()
        return loaders

    def scores(self) -> pd.DataFrame:
        return _stacked(self._scores, ["method", "settings"])

    def ranking(self) -> pd.DataFrame:
        tables = {key: ranking(self.job, table) for key, table in self._scores.items()}
        return _stacked(tables, ["method", "settings"])

    def shifts(self) -> pd.DataFrame:
        reference = next(iter(self.retrained), None)
        tables = {
            (*self._labels(trial), trial.seed): shifts(self.job, self.original, loader, reference)
            for trial, loader in self.unlearned.items()
        }
        return _stacked(tables, ["method", "settings", "seed"])

    def audits(self) -> dict[str, dict]:
        """The audit of the original and of each unlearned model, if the recipe asks for them."""
        if not self.recipe.audit.enabled:
            return {}
        unlearned, data = self.unlearned, audit_data(self.job, self.original)

        def audit(loader: ModelLoader, before: ModelLoader | None, folder: str) -> dict:
            return audit_step(self.job, data, loader, self.retrained, before, self.out / folder)

        settings = self.combination.without(NOT_IN_AN_AUDIT)
        folder = f"audits/{settings.folder('original')}"
        found = {title("original", settings): audit(self.original, None, folder)}
        for trial, loader in unlearned.items():
            entry = self.index_entry(trial)
            if is_audited(self.recipe, entry["method"], trial.seed):
                found[self._title(trial)] = audit(loader, self.original, entry["audit"])
        return found

    @cached_property
    def _scores(self) -> dict[tuple[str, str], pd.DataFrame]:
        configs = {self._labels(x): self.configs[x.method] for x in self.combination.trials}
        return {labels: score_rows(self.runner, config) for labels, config in configs.items()}

    def _labels(self, trial: Trial) -> tuple[str, str]:
        return self.configs[trial.method].method, str(trial.settings)

    def _title(self, trial: Trial) -> str:
        return title(*self._labels(trial), trial.seed)

    def _make_room(self, _new: Path, out: Path) -> Path:
        self._folder.set_aside_model(out)
        return out


def _stacked(tables: dict, labels: list[str]) -> pd.DataFrame:
    return pd.concat(tables, names=labels).reset_index(labels).reset_index(drop=True)
