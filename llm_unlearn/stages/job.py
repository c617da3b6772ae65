"""What every stage starts from: a recipe, and the model, rows and method that it names."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from llm_unlearn.data.rows import Request, Row
from llm_unlearn.data.sources import load_rows
from llm_unlearn.data.splits import complement
from llm_unlearn.errors import InputError
from llm_unlearn.methods.losses import METHODS
from llm_unlearn.model.source import Source
from llm_unlearn.recipe.settings import MethodName, MethodSettings, Recipe
from llm_unlearn.runtime.files import digest
from llm_unlearn.stages.steps import Steps, Workspace
from llm_unlearn.training.objectives import Unlearning


@dataclass
class Job:
    """One command's recipe and the steps that it builds.

    Attributes:
        home: The folder in which `store` lies unless the recipe says otherwise.
    """

    recipe: Recipe
    home: Path
    steps: Steps = field(default_factory=Steps)

    @property
    def store(self) -> Path:
        """Where results that outlive a request are kept, each under the hash of its inputs."""
        return Path(self.recipe.curvature.dir or self.home / "store")

    def stored(
        self, stage: str, name: str, inputs: dict[str, Any], build: Callable[[Workspace], None]
    ) -> Path:
        return self.steps.ensure(stage, self.store / f"{name}-{digest(inputs)[:16]}", inputs, build)

    def rows(self, name: str) -> list[Row]:
        return load_rows(name, self.recipe.data.source)

    @cached_property
    def request(self) -> Request:
        data = self.recipe.data
        if not data.forget:
            raise InputError("There are no rows to forget. Give --forget, or set data.forget.")
        if not (retain := data.retain or complement(data.forget)):
            raise InputError("There are no rows to keep. Give --retain, or set data.retain.")
        return Request(self.rows(data.forget), self.rows(retain))

    @cached_property
    def source(self) -> Source:
        model = self.recipe.model
        if not model.name:
            raise InputError("There is no model. Give --model, or set model.name.")
        return Source(model.name, model.adapter, model.tokenizer)

    def unlearning(self, method: MethodName) -> Unlearning:
        """The method's defaults, under the `unlearn` section, under its `per_method` entry."""
        section, defaults = self.recipe.unlearn, METHODS[method].defaults
        values = {
            **defaults,
            **section.model_dump(exclude_none=True),
            **section.per_method.get(method, MethodSettings()).model_dump(exclude_none=True),
        }
        common = {name: values[name] for name in ("epochs", "lr", "batch_size", "forget_weight")}
        return Unlearning(method, **common, loss_settings={n: values[n] for n in defaults})
