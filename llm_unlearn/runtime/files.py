"""Files that appear whole or not at all, and the hashes that identify their contents."""

import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from llm_unlearn.runtime.signals import cleanup_on_sigterm


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block has finished writing it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield scratch
        flush(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """A temporary folder that is also removed on SIGTERM, since it may hold private weights."""
    with (
        tempfile.TemporaryDirectory() as folder,
        cleanup_on_sigterm(lambda: shutil.rmtree(folder, ignore_errors=True)),
    ):
        yield Path(folder)


def flush(path: Path) -> None:
    """Force a file to disk: network file systems report a full disk only now."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def digest(value: object) -> str:
    """SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def file_digest(path: Path) -> str:
    """SHA-256 of a file, which is read once for as long as it stays untouched."""
    stat = path.stat()
    return _file_digest(path.resolve(), (stat.st_ino, stat.st_size, stat.st_ctime_ns))


@cache
def _file_digest(path: Path, _version: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
