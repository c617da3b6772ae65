"""What every command starts from: a recipe, and the model, rows and store that it names."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from llm_unlearn.commands.arguments import Arguments
from llm_unlearn.commands.request import read_request
from llm_unlearn.data.layouts import Columns
from llm_unlearn.data.readers import read_lines
from llm_unlearn.data.records import to_rows
from llm_unlearn.data.request import Request, commonplace
from llm_unlearn.data.rows import Row, wholes
from llm_unlearn.data.signatures import exact_hash
from llm_unlearn.data.sources import load_rows, records_of
from llm_unlearn.errors import InputError, first_few
from llm_unlearn.model.difference import split_checkpoint
from llm_unlearn.model.loader import ModelLoader
from llm_unlearn.model.saving import save_loaded
from llm_unlearn.model.source import Source, at_revision
from llm_unlearn.recipe.reading import Stated
from llm_unlearn.recipe.settings import Recipe
from llm_unlearn.runtime.distributed import shared_temporary_folder
from llm_unlearn.runtime.files import temporary_folder
from llm_unlearn.runtime.garbage import freeze_imports
from llm_unlearn.runtime.trackers import require_installed
from llm_unlearn.store.key import secret_key
from llm_unlearn.store.ledger import Ledger, has_record
from llm_unlearn.store.steps import Store


@dataclass
class Job:
    """One command's inputs, each read when it is first needed.

    Attributes:
        home: The folder for logs, and for `store` unless the recipe says otherwise.
        stated: The keys of the recipe that the user set.
        tables: Rows in memory, under the names that stand for them in the recipe.
        origin: The name of a model that was given loaded, and that the recipe knows by a copy.
        lacks_record: Whether that model's adapter has left its `forgotten.json` behind.
        keeps_downloads: Whether hub data sets stay in the cache.
        temporary: Removes temporary folders when the job ends.
    """

    recipe: Recipe
    home: Path
    stated: Stated = field(default_factory=Stated)
    tables: Mapping[str, Any] = field(default_factory=dict)
    origin: str | None = None
    lacks_record: bool = False
    keeps_downloads: bool = False
    temporary: ExitStack = field(default_factory=ExitStack)

    def __post_init__(self) -> None:
        require_installed(self.recipe.trackers)
        self.store = Store(Path(self.recipe.curvature.dir or self.home / "store"))
        self.columns = Columns(self.recipe.data.columns.model_dump(exclude_none=True))

    @cached_property
    def loader(self) -> ModelLoader:
        model = self.recipe.model
        if not model.name:
            raise InputError("There is no model. Give --model, or set model.name.")
        if model.revision and Path(model.name).is_dir():
            raise InputError(
                f"{model.name} is a folder, which has no revisions. Unset model.revision."
            )
        name, trust = at_revision(model.name, model.revision), model.trust_remote_code
        source = Source(
            name, model.adapter, model.tokenizer, trust, self.origin, model.quantization
        )
        return ModelLoader(self.recipe, source)

    @cached_property
    def split_loader(self) -> ModelLoader:
        """The job's model; with `model.base`, as that base and an adapter for the difference.

        If all weights are trained, the model stays whole, and only knows its base.
        """
        whole, base = self.loader, self.recipe.model.base
        if not base:
            return whole
        if whole.trains_all:
            return ModelLoader(self.recipe, replace(whole.source, base=base))
        folder = self.temporary.enter_context(temporary_folder())
        model, adapter = split_checkpoint(whole.source, whole.source.other(base), folder)
        tokenizer = str(whole.source.tokenizer_folder())
        source = Source(str(model), str(adapter), tokenizer, whole.source.trusted)
        return ModelLoader(self.recipe, source, whole)

    def trained(self, folder: Path) -> ModelLoader:
        """The loader of a result of training the job's model: an adapter, or all of its weights."""
        source = self.loader.source
        if self.loader.trains_all:
            return ModelLoader(self.recipe, replace(source.other(str(folder)), base=source.name))
        return ModelLoader(self.recipe, replace(source, adapter=str(folder)))

    @cached_property
    def ledger(self) -> Ledger:
        """The record of the requests that the model has been through."""
        return Ledger.read(self.loader.source.folders)

    def require_known_past(self) -> None:
        """Refuse to train on rows that may have been forgotten, where that cannot be told."""
        if self.recipe.data.check_earlier and not self.recipe.data.earlier:
            self.require_record()
            self.ledger.require_readable()

    def require_record(self) -> None:
        if self.lacks_record:
            raise InputError(
                "This adapter has forgotten rows before, but its record of them is not loaded with "
                "it, so they could be taught back. Give its folder as `adapter`."
            )

    @cached_property
    def request(self) -> Request:
        secret_key()  # on all processes at once, before any one of them needs it
        data, id_column = self.recipe.data, self.columns.name("id")
        secrets = self._named_secrets()
        return read_request(data, self.rows, self.loader.fitted, self.ledger, id_column, secrets)

    @cached_property
    def table(self) -> list[Row]:
        if not self.recipe.data.table:
            raise InputError("There are no rows. Give --data, or set data.table.")
        return self.rows(self.recipe.data.table)

    def rows(self, name: str) -> list[Row]:
        if name in self.tables:
            return to_rows(records_of(self.tables[name], name), name, self.columns)
        data = self.recipe.data
        return load_rows(name, data.source, self.columns, self.keeps_downloads, data.encoding)

    def holdout(self, name: str | None) -> list[Row]:
        """Read rows that were never trained on. Empty without a name."""
        if not name:
            return []
        rows, request = self.rows(name), self.request
        learned = wholes(request.forget + request.retain + request.earlier)
        trained = {exact_hash(row.said) for row in learned}
        repeats = [row for row in rows if exact_hash(row.said) in trained]
        phrases = commonplace(repeats, rows, learned) if 0 < len(repeats) < len(rows) else set()
        if seen := [row.id for row in repeats if row not in phrases]:
            raise InputError(
                f"The holdout rows {first_few(seen)} are also rows to forget or to keep. "
                "Give only rows that the model was never trained on."
            )
        return self.loader.fitted([row for row in rows if row not in phrases])

    def _named_secrets(self) -> Sequence[str]:
        if not (name := self.recipe.data.secrets):
            return []
        if name in self.tables:
            return list(map(str, self.tables[name]))
        if not (secrets := read_lines(Path(name), self.recipe.data.encoding)):
            raise InputError(f"{name} is empty. List one secret a line, or leave out --secrets.")
        return secrets


@contextmanager
def open_job(given: Arguments, home: Path | None) -> Iterator[Job]:
    """Yield a command's job. Without a `home`, it works in a temporary folder.

    A loaded model is copied to a temporary folder, so the caller's is never changed.
    """
    freeze_imports()
    with ExitStack() as folders:
        recipe, origin = given.recipe, getattr(given.loaded.get("model"), "name_or_path", None)
        if given.loaded:
            copies = _save_copies(given, folders.enter_context(temporary_folder()))
            recipe = recipe.model_copy(update={"model": recipe.model.model_copy(update=copies)})
        home = home or folders.enter_context(shared_temporary_folder())
        lacks_record = has_record(given.loaded.get("model"))
        yield Job(recipe, home, given.stated, given.tables, origin, lacks_record, temporary=folders)


def _save_copies(given: Arguments, folder: Path) -> dict[str, str]:
    """Save what was given loaded. Returns the `model` settings that name the copies."""
    settings, copies = given.recipe.model, {}
    if "tokenizer" in given.loaded:
        copies["tokenizer"] = folder / "tokenizer"
        given.loaded["tokenizer"].save_pretrained(copies["tokenizer"])
    if "model" in given.loaded:
        if not copies and not settings.tokenizer:
            raise InputError("A loaded model needs its tokenizer. Give `tokenizer`.")
        copies["name"], adapter = save_loaded(given.loaded["model"], folder)
        if adapter and settings.adapter:
            raise InputError("The model has an adapter already. Leave out `adapter`.")
        copies |= {"adapter": adapter} if adapter else {}
    return {key: str(path) for key, path in copies.items()}
