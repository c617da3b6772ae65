"""Where a model's files are, and the hashes that say which model they hold."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from huggingface_hub import snapshot_download
from torch import OutOfMemoryError

from llm_unlearn.errors import InputError, UnlearnError
from llm_unlearn.runtime.files import digest, file_digest

TOKENIZER_FILES = ["*token*.json", "*.model", "vocab.*", "merges.txt", "chat_template.*"]
MODEL_FILES = [
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "*.index.json",
    "*.py",
]
PROCESSOR_FILES = ["*processor_config.json"]
OUR_FILES = ["forgotten.json", "base_imprint.json", "manifest.json"]
WEIGHTS = ["*.safetensors"]
PICKLED_WEIGHTS = ["pytorch_model*.bin", "adapter_model.bin"]


@dataclass(frozen=True)
class Source:
    """A base model and, optionally, a PEFT adapter for it. Each is a folder or a hub name.

    A hub name may end in `@REVISION`.

    Attributes:
        trusted: Whether code that comes with them may run.
        origin: What adapters should call the base model, if `name` is only a copy of it.
        quantization: How the model's linear layers are quantised as they are loaded, if at all.
        base: The model that this one was fine-tuned from, if all of its weights were trained.
    """

    name: str
    adapter: str | None = None
    tokenizer: str | None = None
    trusted: bool = False
    origin: str | None = None
    quantization: str | None = None
    base: str | None = None

    def __post_init__(self) -> None:
        if is_adapter(self.name):
            raise InputError(
                f"{self.name} is an adapter. Give its base model as the model, and it as the "
                "adapter."
            )
        if self.adapter and not is_adapter(self.adapter):
            raise InputError(
                f"{self.adapter} has no adapter_config.json. Give a PEFT adapter's folder."
            )

    def other(self, name: str, adapter: str | None = None) -> Source:
        """Another model, with the same tokenizer, trust and quantisation."""
        return Source(name, adapter, self.tokenizer, self.trusted, None, self.quantization)

    @property
    def label(self) -> str:
        """A short name for the log."""
        return Path(self.adapter or self.origin or self.name).name

    @property
    def base_folders(self) -> list[Path]:
        """Where the base model's records may lie: a copy has none of its own."""
        return [locate(self.name), *filter(Path.is_dir, [Path(self.origin)] if self.origin else [])]

    @property
    def folders(self) -> list[Path]:
        return self.base_folders + ([locate(self.adapter)] if self.adapter else [])

    def hashes(self) -> dict[str, str | None]:
        """Hashes of the weights, configuration and tokenizer, whatever their location."""
        weights = MODEL_FILES + WEIGHTS + PICKLED_WEIGHTS
        return {
            "model": _hash(locate(self.name), weights),
            "adapter": self.adapter and _hash(locate(self.adapter), weights),
            "tokenizer": _hash(self.tokenizer_folder(), TOKENIZER_FILES),
        }

    def tokenizer_folder(self) -> Path:
        """An adapter's own tokenizer wins over the base model's, and a named one over both."""
        if self.tokenizer:
            return locate(self.tokenizer, with_weights=False)
        if self.adapter and (locate(self.adapter) / "tokenizer_config.json").exists():
            return locate(self.adapter)
        return locate(self.name)


def reference_for(model: Source, name: str) -> Source:
    """An adapter goes on the base of `model`'s adapter, or else on the one that it names."""
    if not is_adapter(name):
        return model.other(name)
    if model.adapter:
        return model.other(model.name, name)
    with as_input_error(f"read the configuration of {name}", "Give a PEFT adapter's folder."):
        config = json.loads((locate(name) / "adapter_config.json").read_bytes())
    base = config.get("base_model_name_or_path")
    return model.other(at_revision(base, config.get("revision")) if base else model.name, name)


def at_revision(name: str, revision: str | None) -> str:
    return f"{name}@{revision}" if revision and not Path(name).is_dir() else name


def split_revision(name: str) -> tuple[str, str | None]:
    """A hub name and its revision. A folder has none."""
    repository, _, revision = (name, "", "") if Path(name).is_dir() else name.partition("@")
    return repository, revision or None


def is_adapter(name: str) -> bool:
    return (locate(name) / "adapter_config.json").exists()


def locate(name: str, with_weights: bool = True) -> Path:
    """The folder of a model or adapter, downloaded if `name` is on the hub."""
    if Path(name).is_dir():
        return Path(name)
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(@[\w./-]+)?", name):
        raise InputError(f"There is no model folder {name}. Check the path.")
    return _download(name, with_weights)


@cache
def _download(name: str, with_weights: bool) -> Path:
    def fetch(patterns: list[str]) -> Path:
        repository, revision = split_revision(name)
        files: dict = {"allow_patterns": patterns, "ignore_patterns": "*/*"}
        return Path(snapshot_download(repository, revision=revision, **files))

    fix = (
        "It is not a folder here. Check the name; for a gated model, accept its licence and run "
        "`hf auth login`; for an offline machine, run `llm-unlearn fetch` where there is a network."
    )
    with as_input_error(f"get {name} from the hub", fix):
        if not with_weights:
            return fetch(TOKENIZER_FILES + MODEL_FILES)
        folder = fetch(TOKENIZER_FILES + MODEL_FILES + PROCESSOR_FILES + OUR_FILES + WEIGHTS)
        return folder if any(folder.glob(WEIGHTS[0])) else fetch(PICKLED_WEIGHTS)


def _hash(folder: Path, patterns: list[str]) -> str:
    files = {path for pattern in patterns for path in folder.glob(pattern)}
    return digest({path.name: file_digest(path) for path in files})


@contextmanager
def as_input_error(action: str, fix: str) -> Iterator[None]:
    """Turn a library's complaint about the user's files into a short error."""
    try:
        yield
    except UnlearnError, OutOfMemoryError:
        raise
    except Exception as error:  # the libraries' errors share no narrower base class
        if "trust_remote_code" in str(error):
            raise InputError(
                f"Could not {action} without running code that comes with it. "
                "If you trust that code, set model.trust_remote_code=true."
            ) from error
        cause = "".join(filter(str.isprintable, " ".join(str(error).split())))[:300].rstrip(".")
        raise InputError(f"Could not {action}: {cause}. {fix}") from error
