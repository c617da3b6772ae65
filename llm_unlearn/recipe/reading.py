"""Recipes from YAML files that extend one another, and from `key=value` overrides."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor

from llm_unlearn.data.splits import is_split
from llm_unlearn.errors import InputError, suggest
from llm_unlearn.recipe.settings import Location, MethodSettings, Recipe, expanded

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the recipes and their data inside the package; a checkout, beside it.
SHIPPED = (PACKAGE / "shipped" if (PACKAGE / "shipped").is_dir() else PACKAGE.parent) / "recipes"

MOST_ANCESTORS = 32
MOST_BYTES = 2**20

Overrides = Sequence[str] | Mapping[str, Any]


def load_recipe(name: str | Path | None = None, *overrides: Overrides) -> Recipe:
    """A file or shipped recipe (None for the defaults), with each set of overrides on top."""
    values = _read(_find(str(name), Path()), []) if name else {}
    for changes in overrides:
        pairs = changes.items() if isinstance(changes, Mapping) else map(_parse, changes)
        for key, value in pairs:
            values = _merged(values, {key: str(value) if isinstance(value, Path) else value})
            if key == "unlearn.method":  # or a recipe's list of methods would silently win
                values.pop("methods", None)
    try:
        return Recipe.model_validate(values)
    except ValidationError as error:
        raise InputError(" ".join(map(_describe, error.errors()[:3]))) from None


def dump_recipe(recipe: Recipe) -> str:
    """YAML with every key, whose paths hold from any working directory."""
    yaml = YAML()
    yaml.width = 4096
    text = io.StringIO()
    yaml.dump(_anchored(recipe.model_dump(), Path.cwd()), text)
    return text.getvalue()


def shipped_recipes() -> list[str]:
    paths = (path.relative_to(SHIPPED).with_suffix("") for path in SHIPPED.rglob("*.yaml"))
    return sorted(path.as_posix() for path in paths if path.parts[0] != "accelerate")


def keys(section: type[BaseModel] = Recipe, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from keys(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


def _find(name: str, folder: Path) -> Path:
    for path in (folder / name, SHIPPED / f"{name}.yaml"):
        if path.is_file():
            return path.resolve()
    nearest = suggest(name, shipped_recipes())
    raise InputError(f"There is no recipe file or shipped recipe {name}. {nearest}")


def _read(path: Path, children: list[Path]) -> dict[str, Any]:
    if path in children or len(children) > MOST_ANCESTORS:
        raise InputError(
            f"{path} extends itself, or lies over {MOST_ANCESTORS} recipes deep. Cut the chain."
        )
    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path} is over 1 MiB, which no recipe needs. Give a YAML recipe.")
    values = _yaml(path.read_bytes(), str(path)) or {}
    if not isinstance(values, dict):
        raise InputError(f"{path} is not a recipe. Write `key: value` lines.")
    parent = values.pop("extends", None)
    inherited = _read(_find(str(parent), path.parent), [*children, path]) if parent else {}
    return _merged(inherited, _anchored(_merged({}, values), path.parent))


class Literally(SafeConstructor):
    """Leaves dates and `007` as text, which a key that needs a number still reads as one."""

    def whole_number(self, node: Any) -> int | str:
        return int(node.value) if re.fullmatch(r"0|-?[1-9]\d{0,30}", node.value) else node.value


Literally.add_constructor("tag:yaml.org,2002:int", Literally.whole_number)
Literally.add_constructor("tag:yaml.org,2002:timestamp", Literally.construct_yaml_str)


def _yaml(text: str | bytes, origin: str) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = Literally
    try:
        return yaml.load(text)
    except (YAMLError, RecursionError) as error:
        problem = " ".join(str(error).split())[:240]
        raise InputError(f"{origin} is not valid YAML: {problem}. Mend or quote it.") from None


def _parse(override: str) -> tuple[str, Any]:
    key, equals, value = override.partition("=")
    if not equals:
        raise InputError(f"{override!r} is not an override. Write key=value, as in seed=1.")
    if re.match(r"""(?![\[{"'])(.*\s)?#""", value):  # a command line has no comments
        return key, value
    return key, _yaml(value, f"The value of {key}")


def _merged(base: dict[str, Any], changes: Mapping[Any, Any], depth: int = 0) -> dict[str, Any]:
    """`base` with `changes`, whose keys may be dotted. Sections merge; other values replace."""
    if depth > 4:
        raise InputError("The recipe nests deeper than any key. Check its indentation.")
    result = dict(base)
    for key, value in changes.items():
        head, dot, rest = str(key).partition(".")
        value = {rest: value} if dot else value
        if head == "forget_where":  # a choice of rows is one value, and its keys are the user's
            value = value or {}
        elif isinstance(value, Mapping):
            old = result.get(head)
            value = _merged(old if isinstance(old, dict) else {}, value, depth + 1)
        result[head] = value
    return result


def _anchored(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Make paths absolute. What is not in `folder` stays: it may be a hub name or a split."""
    for key, field in keys():
        head, _, name = key.partition(".")
        section = values.get(head)
        if Location in field.metadata and isinstance(section, dict):
            value = section.get(name)
            if isinstance(value, str) and _is_path(key, value, folder):
                section[name] = str((folder / expanded(value)).resolve())
    return values


def _is_path(key: str, value: str, folder: Path) -> bool:
    if key.startswith(("data.", "audit.", "unlearn.holdout")) and key != "data.source":
        return not is_split(value)
    return key == "curvature.dir" or value.startswith((".", "~/")) or (folder / value).exists()


def _describe(error: Any) -> str:
    key = ".".join(part for part in error["loc"] if isinstance(part, str) and part != "[key]")
    if error["type"] == "extra_forbidden":
        value = error["input"]
        while isinstance(value, dict) and value:
            name, value = next(iter(value.items()))
            key += f".{name}"
        known = [name for name, _ in keys()]
        if key.startswith("unlearn.per_method."):
            known = [name for name, _ in keys(MethodSettings, key.rpartition(".")[0] + ".")]
        return f"Unknown key {key}. {suggest(key, known)}"
    quote = " Put it in quotes." if error["type"] == "string_type" else ""
    return f"{key}: {error['msg']}.{quote}"
