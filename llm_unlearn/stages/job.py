"""What every stage starts from: a recipe, and the model, rows and method that it names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from llm_unlearn.data.echoes import echoes
from llm_unlearn.data.ledger import Ledger
from llm_unlearn.data.records import Columns, to_rows
from llm_unlearn.data.request import Request
from llm_unlearn.data.rows import Row
from llm_unlearn.data.sources import load_rows, records_of
from llm_unlearn.errors import InputError, some
from llm_unlearn.model.source import Source
from llm_unlearn.recipe.settings import MethodName, MethodSettings, Recipe
from llm_unlearn.runtime.files import digest
from llm_unlearn.runtime.progress import log
from llm_unlearn.runtime.trackers import require_installed
from llm_unlearn.stages.requested import requested
from llm_unlearn.stages.steps import Steps, Workspace
from llm_unlearn.training.unlearning import Unlearning


@dataclass
class Job:
    """One command's recipe and the steps that it builds.

    Attributes:
        home: The folder in which `store` lies unless the recipe says otherwise.
        tables: Rows in memory, under the names that stand for them in the recipe.
        origin: The name of a model that was given loaded, and that the recipe knows by a copy.
        keeps_downloads: Whether hub data sets stay in the cache.
    """

    recipe: Recipe
    home: Path
    steps: Steps = field(default_factory=Steps)
    tables: Mapping[str, Any] = field(default_factory=dict)
    origin: str | None = None
    keeps_downloads: bool = False

    def __post_init__(self) -> None:
        require_installed(self.recipe.trackers)

    @property
    def store(self) -> Path:
        """Where results that outlive a request are kept, each under the hash of its inputs."""
        return Path(self.recipe.curvature.dir or self.home / "store")

    def stored(
        self, stage: str, name: str, inputs: dict[str, Any], build: Callable[[Workspace], None]
    ) -> Path:
        return self.steps.ensure(stage, self.store / f"{name}-{digest(inputs)[:16]}", inputs, build)

    @cached_property
    def columns(self) -> Columns:
        return Columns(self.recipe.data.columns.model_dump(exclude_none=True))

    def rows(self, name: str) -> list[Row]:
        if name in self.tables:
            return to_rows(records_of(self.tables[name], name), name, self.columns)
        return load_rows(name, self.recipe.data.source, self.columns, self.keeps_downloads)

    def holdout(self, name: str) -> list[Row]:
        rows, request = self.rows(name), self.request
        trained = Ledger().plus(request.forget + request.retain + request.earlier)
        if seen := [row.id for row in rows if row in trained]:
            raise InputError(
                f"The holdout rows {some(seen)} are also rows to forget or to keep. "
                "Give only rows that the model was never trained on."
            )
        return rows

    def not_forgotten(self, rows: list[Row]) -> list[Row]:
        """Training on the others would teach them back."""
        if len(kept := [row for row in rows if row not in self.ledger]) < len(rows):
            log.warning("%d rows were forgotten earlier, and are left out.", len(rows) - len(kept))
        if not kept:
            raise InputError("All of these rows were forgotten earlier. Give others to train on.")
        return kept

    @cached_property
    def table(self) -> list[Row]:
        if not self.recipe.data.table:
            raise InputError("There are no rows. Give --data, or set data.table.")
        return self.rows(self.recipe.data.table)

    @cached_property
    def request(self) -> Request:
        return requested(self.recipe.data, self.rows, self.ledger, self.columns.name("id"))

    @cached_property
    def echoes(self) -> list[tuple[str, str]]:
        """Warns, once, of the retain rows that would teach a forget row back."""
        request = self.request
        if found := echoes(request.forget + request.earlier, request.retain):
            log.warning(
                "WARNING: %d retain rows nearly repeat a row to forget, and would teach it back. "
                "Forget them too, or leave them out. As (retain id, forget id): %s",
                len(found),
                some(found, 20),
            )
        return found

    @cached_property
    def source(self) -> Source:
        model = self.recipe.model
        if not model.name:
            raise InputError("There is no model. Give --model, or set model.name.")
        trust = model.trust_remote_code
        return Source(model.name, model.adapter, model.tokenizer, trust, self.origin)

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger.read(self.source.folders)

    def unlearning(self, method: MethodName) -> Unlearning:
        """The method's defaults, under the `unlearn` section, under its `per_method` entry."""
        section = self.recipe.unlearn
        own = section.per_method.get(method, MethodSettings()).model_dump(exclude_none=True)
        common = section.model_dump(exclude_none=True, include=set(MethodSettings.model_fields))
        return Unlearning.of(method, **common | own)
