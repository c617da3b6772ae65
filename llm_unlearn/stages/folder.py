"""The top of a run folder: its recipe, its manifest and its tables."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from llm_unlearn.errors import InputError, some
from llm_unlearn.model.loading import BATCH_TOKENS
from llm_unlearn.recipe.reading import dump_recipe
from llm_unlearn.recipe.settings import Recipe
from llm_unlearn.runtime import processes
from llm_unlearn.runtime.files import digest, write_json, write_text
from llm_unlearn.stages.steps import MANIFEST, locked, provenance, read_manifest

T = TypeVar("T")

# What is gathered from the steps, and would mislead if it outlived the recipe that made it.
SUMMARIES = [
    "ranking.csv",
    "scores.csv",
    "shifts.csv",
    "correlations.csv",
    "audits.json",
    "report.html",
]

# Settings that change no number.
INCIDENTAL: dict[str, Any] = {
    "checkpoint_seconds": True,
    "trackers": True,
    "model": {"batch_tokens", "gradient_checkpointing"},
    "outcome": {"strict"},
}


class RunFolder:
    """Several jobs of one sweep may hold the same folder open.

    Nothing in it changes before `open`, so a run that is refused leaves it as it was.
    """

    def __init__(self, path: Path, recipe: Recipe, hashes: dict[str, Any]) -> None:
        self.path, self._recipe, self._is_open = path, recipe, False
        fingerprint = digest([recipe.model_dump(exclude=INCIDENTAL), hashes])
        tokens = recipe.model.batch_tokens or BATCH_TOKENS[processes.device().type]
        self._header: dict[str, Any] = provenance() | hashes
        self._header |= {"fingerprint": fingerprint, "batch_tokens": tokens}
        processes.on_main(self._require_ours)

    def open(self) -> None:
        """Make it this recipe's folder."""
        if not self._is_open:
            with locked(self.path / MANIFEST):
                processes.on_main(self._adopt)
            self._is_open = True

    def add(self, write: Callable[[], T]) -> T:
        """Have the main process write one of the `SUMMARIES`."""
        self.open()
        return processes.on_main(write)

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
            processes.on_main(update)

    def _require_ours(self) -> None:
        if self.path.is_file():
            raise InputError(f"{self.path} is a file. Give a folder as --out.")
        held = sorted(entry.name for entry in self.path.glob("[!.]*"))
        if held and "steps" not in read_manifest(self.path):
            raise InputError(
                f"{self.path} is not a run folder, and holds {some(held, 3)}. "
                "Give a new or empty folder as --out."
            )
        made_in, ours = (
            manifest.get("weights", {}).get("model", {}).get("dtype")
            for manifest in (read_manifest(self.path), self._header)
        )
        if self._recipe.model.dtype == "auto" and made_in not in (None, ours):
            raise InputError(
                f"{self.path} was made in {made_in}, and this machine would choose {ours}. Set "
                f"model.dtype={made_in} to keep its results, or model.dtype={ours} to redo them."
            )

    def _adopt(self) -> None:
        if read_manifest(self.path).get("fingerprint") != self._header["fingerprint"]:
            for name in SUMMARIES:
                (self.path / name).unlink(missing_ok=True)
            write_json(self.path / MANIFEST, self._header | {"steps": {}})
        write_text(self.path / "recipe.yaml", dump_recipe(self._recipe))
