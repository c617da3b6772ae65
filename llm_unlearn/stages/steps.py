"""A step's folder: built once, whole or not at all, and rebuilt when its inputs change.

A folder counts as a result only through its manifest, which holds the fingerprint of its inputs
and the hash of each file. It is built beside its place and renamed into it.
"""

import json
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from llm_unlearn.errors import InputError, some
from llm_unlearn.runtime import processes
from llm_unlearn.runtime.files import digest, file_digest, flush, write_json
from llm_unlearn.runtime.memory import PeakMemory
from llm_unlearn.runtime.progress import log
from llm_unlearn.version import __version__

FORMAT = 1
MANIFEST = "manifest.json"
LIBRARIES = ["torch", "transformers", "peft", "accelerate", "numpy", "pandas", "scipy"]


@dataclass(frozen=True)
class Workspace:
    """Where a step works. `out` becomes its folder; `checkpoint` outlives an interruption."""

    out: Path
    checkpoint: Path


@dataclass
class Steps:
    """Builds steps, and remembers those that it has met.

    Attributes:
        allowed: The stages that may be built, or None for all. The others must be there already.
        before_building: Called when a step is about to be built.
    """

    allowed: Collection[str] | None = None
    before_building: Callable[[], None] = lambda: None
    met: dict[Path, dict[str, Any]] = field(default_factory=dict)

    def ensure(
        self, stage: str, folder: Path, inputs: dict[str, Any], build: Callable[[Workspace], None]
    ) -> Path:
        """Have `folder` hold the result for `inputs`. All processes call this, and `build`."""
        folder = folder.resolve()
        fingerprint = digest([__version__, inputs])
        if self.met.get(folder, {}).get("fingerprint") == fingerprint:
            return folder
        with locked(folder):
            manifest = processes.on_main(lambda: _current(folder, fingerprint))
            if manifest:
                log.info("%s: %s is up to date", stage, folder.name)
            elif self.allowed is not None and stage not in self.allowed:
                raise InputError(f"{folder} {_why_not(folder, inputs)}. Add {stage} to --stages.")
            else:
                if folder.exists() and read_manifest(folder):
                    log.info("%s: %s %s", stage, folder.name, _why_not(folder, inputs))
                self.before_building()
                header = {"stage": stage, "fingerprint": fingerprint, "inputs": inputs}
                manifest = _build(folder, header, build)
        self.met[folder] = manifest
        return folder


def _build(folder: Path, header: dict[str, Any], build: Callable[[Workspace], None]) -> dict:
    work = processes.on_main(lambda: _workspace(folder, header))
    started = time.perf_counter()
    with PeakMemory() as peak:
        build(work)
    cost = {
        "seconds": round(time.perf_counter() - started, 2),
        "peak_memory_bytes": max(processes.collect([peak.bytes])),
        "processes": processes.count(),
        "device": processes.device().type,
    }
    manifest = processes.on_main(lambda: _publish(work, folder, provenance() | header | cost))
    log.info("%s: %s took %.0f s", header["stage"], folder.name, cost["seconds"])
    return manifest


@cache
def provenance() -> dict[str, Any]:
    versions = {"llm-unlearn": __version__} | {name: version(name) for name in LIBRARIES}
    return {"llm_unlearn_format": FORMAT, "versions": versions}


def read_manifest(folder: Path) -> dict[str, Any]:
    """The manifest that this package wrote in `folder`; empty if there is none."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    if not isinstance(manifest, dict) or "llm_unlearn_format" not in manifest:
        return {}
    if manifest["llm_unlearn_format"] > FORMAT:
        raise InputError(f"{folder} was written by a later llm-unlearn. Upgrade to open it.")
    return manifest


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other jobs away from `path`. The system frees the lock of a job that is killed."""

    def acquire() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_name(f".{path.name}.lock"), fallback_to_soft=False)
        try:
            held.enter_context(lock.acquire(timeout=3))
        except Timeout:
            log.info("Waiting for another job that is writing %s", path)
            held.enter_context(lock.acquire())
        except (OSError, NotImplementedError) as error:
            raise InputError(
                f"Cannot take a lock in {path.parent}: {error}. Put --out and curvature.dir on a "
                "writable disk with file locks (on Lustre, one mounted with `flock`)."
            ) from error

    with ExitStack() as held:
        processes.on_main(acquire)
        yield


def _files(folder: Path) -> dict[str, Path]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in paths}


def _current(folder: Path, fingerprint: str) -> dict[str, Any]:
    manifest = read_manifest(folder)
    intact = manifest.get("fingerprint") == fingerprint and all(
        (folder / name).is_file() and file_digest(folder / name) == recorded
        for name, recorded in manifest["files"].items()
    )
    if intact:  # a job that was killed just as it finished may have left the old weights there
        shutil.rmtree(_partial(folder) / "replaced", ignore_errors=True)
    return manifest if intact else {}


def _partial(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


def _why_not(folder: Path, inputs: dict[str, Any]) -> str:
    if not (before := read_manifest(folder).get("inputs")):
        return "is missing"
    old, new = ({**given, **given.get("model", {})} for given in (before, inputs))
    changed = [key for key in new if digest(new[key]) != digest(old.get(key))]
    return f"was made with another {', '.join(changed)}" if changed else "is stale"


def require_replaceable(folder: Path, stage: str, fingerprint: str | None = None) -> None:
    """Refuse a place that holds anything but a result of this stage, or with this fingerprint."""
    if folder.is_file() or folder.is_mount() or folder == Path.cwd():
        raise InputError(f"{folder} cannot be replaced by a folder. Choose a new folder in it.")
    manifest = read_manifest(folder)
    made_by = manifest.get("stage", stage)
    if made_by != stage and manifest["fingerprint"] != fingerprint:
        raise InputError(f"{folder} holds the result of {made_by}. Choose another --out.")
    ours = {MANIFEST, *manifest["files"]} if "files" in manifest else set()
    if foreign := [name for name in _files(folder) if name not in ours]:
        raise InputError(
            f"{folder} holds files that this step did not write: {some(foreign, 3)}. "
            "Move them away, or choose another --out."
        )


def _workspace(folder: Path, header: dict[str, Any]) -> Workspace:
    """An empty place to build in. Only a checkpoint of the same inputs is kept from before."""
    require_replaceable(folder, header["stage"], header["fingerprint"])
    root = _partial(folder)
    work = Workspace(root / "out", root / f"{header['fingerprint']}.checkpoint")
    root.mkdir(exist_ok=True)
    for leftover in set(root.iterdir()) - {work.checkpoint}:
        shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
    work.out.mkdir()
    return work


def _publish(work: Workspace, folder: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    files = _files(work.out)
    for path in files.values():
        flush(path)
    manifest["files"] = {name: file_digest(path) for name, path in files.items()}
    write_json(work.out / MANIFEST, manifest)
    require_replaceable(folder, manifest["stage"], manifest["fingerprint"])
    if folder.exists():
        folder.rename(work.out.with_name("replaced"))
    work.out.rename(folder)
    shutil.rmtree(work.out.parent)
    return manifest
