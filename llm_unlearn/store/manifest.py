"""`manifest.json`, which says how a folder was made and marks it as this package's."""

import json
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from llm_unlearn.errors import InputError
from llm_unlearn.version import __version__

FORMAT = 2
MANIFEST = "manifest.json"
LIBRARIES = ["torch", "transformers", "peft", "accelerate", "numpy", "pandas", "scipy"]


@cache
def provenance() -> dict[str, Any]:
    versions = {"llm-unlearn": __version__} | {name: version(name) for name in LIBRARIES}
    return {"llm_unlearn_format": FORMAT, "versions": versions}


def read_manifest(folder: Path) -> dict[str, Any]:
    """The manifest that this package wrote in `folder`; empty if there is none."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except FileNotFoundError, NotADirectoryError, ValueError:
        return {}
    if not isinstance(manifest, dict) or "llm_unlearn_format" not in manifest:
        return {}
    if manifest["llm_unlearn_format"] > FORMAT:
        raise InputError(f"{folder} was written by a later llm-unlearn. Upgrade to open it.")
    return manifest
