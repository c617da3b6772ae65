"""A hash of the code behind a stored result, so that a result of other code is not reused."""

import ast
from functools import cache
from pathlib import Path

from llm_unlearn.runtime.files import digest, file_digest

PACKAGE = Path(__file__).resolve().parents[1]


@cache
def code_digest(module: str) -> str:
    """Hash one of this package's modules, and all of the package that it imports."""
    reached: set[Path] = set()
    waiting = _files_of(module)
    while waiting:
        if (path := waiting.pop()) not in reached:
            reached.add(path)
            waiting += _imported_by(path) if path.suffix == ".py" else []
    return digest({path.relative_to(PACKAGE).as_posix(): file_digest(path) for path in reached})


def _files_of(module: str) -> list[Path]:
    """A module's source and any template of the same name. Empty for any other name."""
    package, *parts = module.split(".")
    if package != PACKAGE.name or not parts:
        return []
    return list(PACKAGE.joinpath(*parts[:-1]).glob(f"{parts[-1]}.*"))


@cache
def _imported_by(path: Path) -> list[Path]:
    imports = (n for n in ast.parse(path.read_bytes()).body if isinstance(n, ast.ImportFrom))
    names = (f"{n.module}{end}" for n in imports for end in ["", *(f".{a.name}" for a in n.names)])
    return [file for name in names for file in _files_of(name)]
