"""The NLL at which each forget row looks unseen, by the best judge at hand."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from llm_unlearn.data.rows import Row, rows_digest
from llm_unlearn.data.tokens import Example
from llm_unlearn.methods.answers import Unseen
from llm_unlearn.model.forward import Model, row_nll
from llm_unlearn.model.source import reference_for
from llm_unlearn.runtime.progress import log
from llm_unlearn.stages.job import Job
from llm_unlearn.stages.subject import Subject
from llm_unlearn.training.goals import aimed_at, nll_of, sparing_the_close, unseen_by, without_floor

# Fine-tuning makes a model surer of itself, and so more wrong than its base on rows it never saw.
ABOVE_BASE = 1.3
LEAST_GAP = 0.2  # nats; a judge that is nearer to the model than this knows the rows too


class Goals:
    """With `to_be_adapted`, the subject stands for an adapter that is yet to be trained on it."""

    def __init__(self, job: Job, subject: Subject, to_be_adapted: bool = False) -> None:
        self.job, self.subject, self.settings = job, subject, job.recipe.unlearn
        self.judge, self.to_be_adapted = "", to_be_adapted

    @cached_property
    def holdout(self) -> list[Row]:
        """The audit's serve only where nothing else does, since it would then judge by them."""
        judged = self.teacher or self.to_be_adapted
        name = self.settings.holdout or (not judged and self.job.recipe.audit.holdout)
        return self.job.holdout(name) if name else []

    @cached_property
    def teacher(self) -> Subject | None:
        """A model that never saw the rows: the one named, else an adapter's base."""
        source, recipe = self.subject.source, self.job.recipe
        if self.settings.reference:
            return Subject(recipe, reference_for(source, self.settings.reference))
        base = replace(source, adapter=None, tokenizer=str(source.tokenizer_folder()))
        return Subject(recipe, base) if source.adapter else None

    @property
    def identity(self) -> list[Any]:
        teacher = self.teacher and self.teacher.identity
        return [teacher, rows_digest(self.holdout), self.settings.forget_rise]

    def check(self) -> None:
        self.subject.examples(self.holdout)
        if self.teacher:
            self.subject.require_comparable(self.teacher, self.job.request.forget)

    @cached_property
    def taught(self) -> list[Unseen]:
        """The teacher's view of the forget rows; empty without one."""
        if not self.teacher:
            return []
        return unseen_by(self.teacher.frozen(), self.teacher.examples(self.job.request.forget))

    def find(
        self,
        model: Model,
        forget: Sequence[Example],
        start: Tensor,
        full_stop: int | None,
        with_rivals: bool,
    ) -> tuple[Tensor, list[Unseen]]:
        """Each row's goal and, if a loss reads it, what an unseen row's tokens look like."""
        spared = partial(sparing_the_close, examples=forget, stop=full_stop)
        candidates = {}
        if self.taught and self.settings.reference:
            candidates["the reference model"] = nll_of(self.taught)
        if self.holdout:
            nll = row_nll(model, self.subject.examples(self.holdout), "holdout rows")
            candidates["the holdout rows"] = nll.mean().expand_as(start)
        taught = self.taught and (nll_of(self.taught) - start).mean() > LEAST_GAP
        if taught and not self.settings.reference:
            # Fine-tuning on any rows teaches how an answer closes.
            candidates["the base model"] = ABOVE_BASE * nll_of(spared(self.taught))
        rise = self.settings.forget_rise
        candidates[f"a rise of {rise:g} nats"] = start + rise
        self.judge, goal = next(iter(candidates.items()))
        log.info("The forget rows' goal is a mean NLL of %.2f, by %s", goal.mean(), self.judge)
        if not with_rivals:
            return goal, []
        if taught:
            return goal, aimed_at(spared(self.taught), torch.maximum(goal, start))
        return goal, spared(without_floor(unseen_by(model, forget)))
