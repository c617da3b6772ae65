"""The top of a run folder: its recipe, its manifest and its tables."""

from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

from llm_unlearn.data.selection import saved_text
from llm_unlearn.errors import InputError, first_few
from llm_unlearn.recipe.reading import dump_recipe, load_recipe
from llm_unlearn.recipe.settings import Recipe
from llm_unlearn.runtime import distributed
from llm_unlearn.runtime.files import write_json, write_text
from llm_unlearn.runtime.progress import log
from llm_unlearn.store.key import hidden, keyed_digest
from llm_unlearn.store.locks import locked
from llm_unlearn.store.manifest import MANIFEST, provenance, read_manifest

# What is gathered from the steps, and would mislead if it outlived the recipe that made it.
SUMMARIES = [
    "ranking.csv",
    "scores.csv",
    "shifts.csv",
    "correlations.csv",
    "audits.json",
    "report.html",
]
# The folders that belong to one request.
OF_THE_REQUEST = ["unlearned", "audits"]

# Settings that change no number, or that only say where to find what is hashed anyway.
INCIDENTAL: dict[str, Any] = {
    "checkpoint_seconds": True,
    "trackers": True,
    "monitor": True,
    "model": {"batch_tokens", "gradient_checkpointing", "cuda_graphs", "shard"},
    "data": {"forget_where", "forget_containing"},
    "outcome": {"strict"},
}


class RunFolder:
    """Several jobs of one sweep may hold the same folder open.

    Nothing in it changes before `open`, so a run that is refused leaves it as it was.

    Args:
        inputs: For each combination of the sweep, the plain hash of each split's rows, and what
            the manifest says of them, with the hashes of the starting `weights`.
        trials: Each trial's `method`, `settings` and `seed`, and its `model` and `audit` folders.
    """

    def __init__(
        self, path: Path, recipe: Recipe, inputs: list[tuple[dict, dict]], trials: list[dict]
    ) -> None:
        self.path, self._recipe, self._trials, self._is_open = path, recipe, trials, False
        requests = [keyed_digest([rows, header["weights"]["model"]]) for rows, header in inputs]
        weights = [header["weights"] for _, header in inputs]
        fingerprint = keyed_digest([recipe.model_dump(exclude=INCIDENTAL), *requests, *weights])
        self._header: dict[str, Any] = (
            provenance() | inputs[0][1] | {"request": requests[0], "fingerprint": fingerprint}
        )
        if recipe.sweep:
            self._header |= {"requests": sorted(set(requests)), "trials": trials}
        distributed.on_rank_zero(self._require_ours)

    def open(self) -> None:
        """Make it this recipe's folder."""
        if not self._is_open:
            with locked(self.path / MANIFEST):
                distributed.on_rank_zero(self._adopt)
            self._is_open = True

    def add[T](self, write: Callable[[], T]) -> T:
        """Have the first process write one of the `SUMMARIES`."""
        self.open()
        return distributed.on_rank_zero(write)

    def record(self, steps: dict[Path, dict[str, Any]]) -> None:
        """Add steps' manifests to the run's."""

        def update() -> None:
            manifest = read_manifest(self.path)
            for folder, step in steps.items():
                inside = folder.is_relative_to(self.path)
                name = (folder.relative_to(self.path) if inside else folder).as_posix()
                manifest["steps"][name] = {k: v for k, v in step.items() if k not in provenance()}
            write_json(self.path / MANIFEST, manifest)

        self.open()
        with locked(self.path / MANIFEST):
            distributed.on_rank_zero(update)

    def set_aside_model(self, model: Path) -> None:
        """Keep an unlearned model that is about to be redone, together with its audits."""
        audits = [
            self.path / x["audit"] for x in self._trials if Path(x["model"]).name == model.name
        ]
        self._set_aside([folder for folder in [model, *audits] if folder.exists()])

    def _set_aside(self, folders: list[Path]) -> None:
        """Move results that no longer belong to the run into a new folder under `superseded`."""
        if not folders:
            return
        places = (self.path / "superseded" / str(number) for number in count(1))
        place = next(place for place in places if not place.exists())
        for folder in folders:
            target = place / folder.relative_to(self.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            folder.rename(target)
        log.warning("Earlier results were moved to %s.", place)

    def _require_ours(self) -> None:
        if self.path.is_file():
            raise InputError(f"{self.path} is a file. Give a folder as --out.")
        held = sorted(entry.name for entry in self.path.glob("[!.]*"))
        if held and "steps" not in read_manifest(self.path):
            raise InputError(
                f"{self.path} is not a run folder, and holds {first_few(held, 3)}. "
                "Give a new or empty folder as --out."
            )
        made_in, ours = (
            manifest.get("weights", {}).get("model", {}).get("dtype")
            for manifest in (read_manifest(self.path), self._header)
        )
        is_auto = self._recipe.model.dtype == "auto" and "model.dtype" not in self._recipe.sweep
        if is_auto and made_in not in (None, ours):
            raise InputError(
                f"{self.path} was made in {made_in}, and this machine would choose {ours}. Set "
                f"model.dtype={made_in} to keep its results, or model.dtype={ours} to redo them."
            )

    def _adopt(self) -> None:
        old = read_manifest(self.path)
        if old.get("llm_unlearn_format") == 1:  # whose `data` are the plain hashes
            old["request"] = keyed_digest([old["data"], old["weights"]["model"]])
            saved = load_recipe(self.path / "recipe.yaml")
            if (old["request"], saved) == (self._header["request"], self._recipe):
                old["fingerprint"] = self._header["fingerprint"]
        if _requests(old).isdisjoint(_requests(self._header)):
            self._set_aside([f for name in OF_THE_REQUEST for f in self.path.glob(f"{name}/[!.]*")])
        if old.get("fingerprint") != self._header["fingerprint"]:
            for name in SUMMARIES:
                (self.path / name).unlink(missing_ok=True)
            old["steps"] = {}
        write_json(self.path / MANIFEST, self._header | {"steps": old["steps"]})
        write_text(self.path / "recipe.yaml", dump_recipe(_with_request_hidden(self._recipe)))


def _requests(manifest: dict[str, Any]) -> set[str | None]:
    """A sweep over the model or the rows has several."""
    return set(manifest.get("requests", [manifest.get("request")]))


def _with_request_hidden(recipe: Recipe) -> Recipe:
    """With keyed hashes in the place of the values that select the rows to forget."""
    data = recipe.data
    choice = {
        "forget_where": {name: list(map(hidden, x)) for name, x in data.forget_where.items()},
        "forget_containing": [saved_text(text, hidden) for text in data.forget_containing],
    }
    return recipe.model_copy(update={"data": data.model_copy(update=choice)})
