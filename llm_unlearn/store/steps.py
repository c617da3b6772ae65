"""A step is a folder of results: built whole or not at all, and rebuilt when its inputs change.

A folder counts as a result only through its manifest, which holds a fingerprint of its inputs and
code, and the hash of each file. It is built beside its place and renamed into it.
"""

import json
import shutil
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llm_unlearn.errors import InputError, first_few
from llm_unlearn.runtime import distributed
from llm_unlearn.runtime.files import digest, file_digest, flush, write_json
from llm_unlearn.runtime.memory import PeakMemory
from llm_unlearn.runtime.progress import log
from llm_unlearn.store.code import code_digest
from llm_unlearn.store.locks import locked
from llm_unlearn.store.manifest import MANIFEST, provenance, read_manifest

# Format 1 recorded no code, only this version. Its fine-tuned adapters and their checkpoints stay
# valid, since a test shows that fine-tuning still gives the same weights.
FORMAT_1_VERSION = "0.1.0.dev0"
VALID_FROM_FORMAT_1 = {"finetune", "retrain"}


@dataclass(frozen=True)
class Workspace:
    """Where a step works. `out` becomes the folder `name`, and `checkpoint` outlives a stop."""

    out: Path
    checkpoint: Path
    name: str


Build = Callable[[Workspace], None]


@dataclass
class Store:
    """Builds steps, and remembers the manifests of those that it has met.

    Attributes:
        cache: The folder for results that several commands or requests can reuse.
        allowed: The stages that may be built, or None for all. The others must be there already.
        before_building: Called when a step is about to be built.
    """

    cache: Path
    allowed: Collection[str] | None = None
    before_building: Callable[[], None] = lambda: None
    met: dict[Path, dict[str, Any]] = field(default_factory=dict)

    def ensure(
        self,
        stage: str,
        folder: Path,
        inputs: dict[str, Any],
        build: Build,
        destination: Callable[[Path, Path], Path] = lambda _, folder: folder,
        activity: str = "",
    ) -> Path:
        """Return a folder with the result for `inputs`. All processes call this, and `build`.

        Args:
            destination: Given the newly built folder and `folder`, returns where the new one goes.
            activity: What the log calls the step, if not by its folder's name.
        """
        folder, code = folder.resolve(), code_digest(build.__module__)
        valid = [digest([code, inputs])]
        valid += [digest([FORMAT_1_VERSION, inputs])] if stage in VALID_FROM_FORMAT_1 else []
        if self.met.get(folder, {}).get("fingerprint") in valid:
            return folder
        header = {"stage": stage, "fingerprint": valid[0], "code": code, "inputs": inputs}
        with locked(folder):
            if manifest := distributed.on_rank_zero(lambda: _intact_manifest(folder, valid)):
                said = f"{activity} was done before" if activity else f"{folder.name} is up to date"
                log.info("%s: %s", stage, said)
            elif self.allowed is not None and stage not in self.allowed:
                raise InputError(f"{folder} {_why_stale(folder, inputs)}. Add {stage} to --stages.")
            else:
                if activity:
                    log.info("%s: %s", stage, activity)
                elif read_manifest(folder):
                    log.info("%s: %s %s", stage, folder.name, _why_stale(folder, inputs))
                self.before_building()
                folder, manifest = _build(folder, header, valid, build, destination)
                log.info("%s: %s took %.0f s", stage, activity or folder.name, manifest["seconds"])
        self.met[folder] = manifest
        return folder

    def cached(
        self, stage: str, name: str, activity: str, inputs: dict[str, Any], build: Build
    ) -> Path:
        """`ensure` a step in the cache, under the hash of its inputs."""
        folder = self.cache / f"{name}-{digest(inputs)[:16]}"
        return self.ensure(stage, folder, inputs, build, activity=activity)

    def cached_json(
        self,
        stage: str,
        name: str,
        activity: str,
        inputs: dict[str, Any],
        compute: Callable[[], Any],
    ) -> Any:
        """Return the result of `compute`, which is kept in the cache as JSON."""

        def build(work: Workspace) -> None:
            result = compute()
            distributed.on_rank_zero(lambda: write_json(work.out / "result.json", result))

        build.__module__ = compute.__module__  # whose code decides the result
        folder = self.cached(stage, name, activity, inputs, build)
        return json.loads((folder / "result.json").read_bytes())


def require_replaceable(folder: Path, stage: str, valid: Collection[str] = ()) -> None:
    """Refuse a place that holds anything but a result of this stage, or a `valid` fingerprint."""
    if folder.is_file() or folder.is_mount() or folder == Path.cwd():
        raise InputError(f"{folder} cannot be replaced by a folder. Choose a new folder in it.")
    manifest = read_manifest(folder)
    made_by = manifest.get("stage", stage)
    if made_by != stage and manifest["fingerprint"] not in valid:
        raise InputError(f"{folder} holds the result of {made_by}. Choose another --out.")
    ours = {MANIFEST, *manifest["files"]} if "files" in manifest else set()
    if foreign := [name for name in _files(folder) if name not in ours]:
        raise InputError(
            f"{folder} holds files that this step did not write: {first_few(foreign, 3)}. "
            "Move them away, or choose another --out."
        )


def _build(
    folder: Path,
    header: dict[str, Any],
    valid: list[str],
    build: Build,
    destination: Callable[[Path, Path], Path],
) -> tuple[Path, dict[str, Any]]:
    work = distributed.on_rank_zero(lambda: _workspace(folder, header["stage"], valid))
    started = time.perf_counter()
    with PeakMemory() as peak:
        build(work)
    cost = {
        "seconds": round(time.perf_counter() - started, 2),
        "peak_memory_bytes": max(distributed.all_gather([peak.bytes])),
        "processes": distributed.world_size(),
        "device": distributed.device().type,
    }
    place = distributed.on_rank_zero(lambda: destination(work.out, folder))
    manifest = provenance() | header | cost
    manifest = distributed.on_rank_zero(lambda: _publish(work, place, manifest, valid))
    return place, manifest


def _files(folder: Path) -> dict[str, Path]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in paths}


def _intact_manifest(folder: Path, valid: list[str]) -> dict[str, Any]:
    """The folder's manifest if it has a valid fingerprint and its files are whole; else empty."""
    manifest = read_manifest(folder)
    intact = manifest.get("fingerprint") in valid and all(
        (folder / name).is_file() and file_digest(folder / name) == recorded
        for name, recorded in manifest["files"].items()
    )
    if intact:  # a job that was killed just as it finished may have left the old weights there
        shutil.rmtree(_partial(folder) / "replaced", ignore_errors=True)
    return manifest if intact else {}


def _partial(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


def _why_stale(folder: Path, inputs: dict[str, Any]) -> str:
    if not (before := read_manifest(folder).get("inputs")):
        return "is missing"
    old, new = ({**given, **given.get("model", {})} for given in (before, inputs))
    if changed := [key for key in new if digest(new[key]) != digest(old.get(key))]:
        return f"was made with another {', '.join(changed)}"
    return "is damaged, or was made by other code"


def _workspace(folder: Path, stage: str, valid: list[str]) -> Workspace:
    """An empty place to build in. Only a checkpoint of the same inputs is kept from before."""
    require_replaceable(folder, stage, valid)
    root = _partial(folder)
    checkpoints = [root / f"{fingerprint}.checkpoint" for fingerprint in valid]
    checkpoint = next(filter(Path.exists, checkpoints), checkpoints[0])
    work = Workspace(root / "out", checkpoint, folder.name)
    root.mkdir(exist_ok=True)
    for leftover in set(root.iterdir()) - {work.checkpoint}:
        shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
    work.out.mkdir()
    return work


def _publish(work: Workspace, folder: Path, manifest: dict[str, Any], valid: list[str]) -> dict:
    files = _files(work.out)
    for path in files.values():
        flush(path)
    manifest["files"] = {name: file_digest(path) for name, path in files.items()}
    write_json(work.out / MANIFEST, manifest)
    for path in files.values():  # safetensors ignores the umask, and lets only the owner read
        shutil.copymode(work.out / MANIFEST, path)
    require_replaceable(folder, manifest["stage"], valid)
    if folder.exists():
        folder.rename(work.out.with_name("replaced"))
    work.out.rename(folder)
    shutil.rmtree(work.out.parent)
    return manifest
