"""Recipes from YAML files that extend one another, and from `key=value` overrides."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import filterfalse
from operator import attrgetter
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor

from llm_unlearn.data.splits import is_split
from llm_unlearn.errors import InputError, suggest
from llm_unlearn.recipe.settings import (
    METHOD_NAMES,
    Location,
    MethodSettings,
    Recipe,
    expanded,
    is_own_loss,
)

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the recipes and their data inside the package; a checkout, beside it.
SHIPPED = (PACKAGE / "shipped" if (PACKAGE / "shipped").is_dir() else PACKAGE.parent) / "recipes"

MOST_ANCESTORS = 32
MOST_BYTES = 2**20
SAVED_KEYS = {"checkpoint_seconds", "trackers", "retrain", "protect", "outcome", "tolerance"}
NOT_ROWS = {
    "data.source",
    "data.secrets",
    "data.chat_template",
    "audit.before",
    "audit.task_folder",
}
ALWAYS_PATHS = {"curvature.dir", "data.secrets", "data.chat_template", "audit.task_folder"}

Overrides = Sequence[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Stated:
    """The dotted keys that the user gave a value, as against those inherited or at their default.

    Attributes:
        in_file: Those in the named recipe file itself. None if `run` saved it, with every key.
        in_overrides: Those on the command line, or in a function's arguments.
        file_methods: The shipped methods that the file would run without the overrides.
    """

    in_file: frozenset[str] = frozenset()
    in_overrides: frozenset[str] = frozenset()
    file_methods: Sequence[str] = ()


def load_recipe(name: str | Path | None = None, *overrides: Overrides) -> Recipe:
    """A file or shipped recipe (None for the defaults), with each set of overrides on top."""
    return load_stated_recipe(name, *overrides)[0]


def load_stated_recipe(name: str | Path | None, *overrides: Overrides) -> tuple[Recipe, Stated]:
    """`load_recipe`, and which keys the user stated."""
    files = _read(_find(str(name), Path()), []) if name else []
    layers = []
    for each in overrides:
        pairs = _paths_as_text(each).items() if isinstance(each, Mapping) else map(_parse, each)
        for key, value in pairs:
            change = _layer({key: value})
            if "unlearn.method" in _leaves(change):  # or a recipe's list of methods would win
                change = {"methods": None} | change
            layers.append(change)
    changes = _layered(layers)
    recipe = _validated(_layered([*files, changes]) | {"sweep": _sweep([*files, *layers])})
    _require_named_by_user(recipe, files, changes)
    own = files[-1] if files and not _was_saved(files[-1]) else {}
    in_file = _leaves(own).keys() & _leaves(_merged(own, changes))
    unchanged = _leaves(_layered(files))
    methods = [unchanged.get("unlearn.method"), *unchanged.get("methods", ())]
    shipped = [method for method in methods if method in METHOD_NAMES]
    return recipe, Stated(frozenset(in_file), frozenset(_leaves(changes)), shipped)


def with_values(recipe: Recipe, values: Mapping[str, Any]) -> Recipe:
    """The recipe with these values under their dotted keys, and without its sweep."""
    return _validated(_merged(recipe.model_dump(exclude_unset=True, exclude={"sweep"}), values))


def require_one_choice_of_methods(recipe: Recipe, stated: Stated) -> None:
    """For a whole run, refuse a file's `unlearn.method` that an inherited `methods` overrules."""
    inherits_list = recipe.methods and "methods" not in stated.in_file | stated.in_overrides
    if inherits_list and "unlearn.method" in stated.in_file:
        raise InputError(
            "unlearn.method has no effect on a run, since the recipe inherits a list of `methods`. "
            f"Write `methods: [{recipe.unlearn.method}]`."
        )


def dump_recipe(recipe: Recipe) -> str:
    """YAML with every key, whose paths hold from any working directory."""
    values = _anchored(recipe.model_dump(), Path.cwd())
    if "lora.enabled" in recipe.sweep and "lr" not in recipe.finetune.model_fields_set:
        del values["finetune"]["lr"]  # whose default differs between the combinations
    yaml, text = YAML(), io.StringIO()
    yaml.width = 4096
    yaml.dump(values, text)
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


LOCATIONS = {key for key, field in keys() if Location in field.metadata}  # which may hold paths


def _find(name: str, folder: Path) -> Path:
    for path in (folder / name, SHIPPED / f"{name}.yaml"):
        if path.is_file():
            return path.resolve()
    nearest = suggest(name, shipped_recipes())
    raise InputError(f"There is no recipe file or shipped recipe {name}. {nearest}")


def _read(path: Path, children: list[Path]) -> list[dict[str, Any]]:
    """The values in a recipe file and in those that it extends, the oldest ancestor first."""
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
    inherited = _read(_find(str(parent), path.parent), [*children, path]) if parent else []
    values = _anchored(_layer(values), path.parent)
    if _was_saved(values):  # `run`'s leniency is not meant for the other commands
        strict = _leaves(values).get("outcome.strict") or None
        values = _merged(values, {"outcome.strict": strict})
    return [*inherited, values]


def _validated(values: dict[str, Any]) -> Recipe:
    try:
        return Recipe.model_validate(values)
    except ValidationError as error:
        raise InputError(" ".join(map(_describe, error.errors()[:3]))) from None


def _layer(values: Mapping[str, Any]) -> dict[str, Any]:
    """A file's or an override's values in sections. A sweep over the method is `methods`."""
    layer = _merged({}, values)
    if methods := _swept(layer).get("unlearn.method"):
        return _merged(layer, {"methods": methods, "sweep.unlearn.method": None})
    return layer


def _swept(layer: dict[str, Any]) -> dict[str, Any]:
    """The values to try, under their dotted keys."""
    if not isinstance(sweep := layer.get("sweep") or {}, dict):
        raise InputError("A sweep gives each key a list. Write sweep: {unlearn.lr: [1e-4, 2e-4]}.")
    return _leaves(sweep)


def _sweep(layers: list[dict[str, Any]]) -> dict[str, Any]:
    """The layers' sweep. A later layer that gives a swept key one value takes it out."""
    sweep: dict[str, Any] = {}
    for layer in layers:
        open_keys = {key: values for key, values in sweep.items() if key not in _leaves(layer)}
        sweep = _swept(_merged(_merged({}, {"sweep": open_keys}), layer))
    return sweep


def _was_saved(values: dict[str, Any]) -> bool:
    """Whether a recipe is one that `run` wrote into its folder, which has every section."""
    return values.keys() >= SAVED_KEYS


def _leaves(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Every value that is not null, under its dotted key."""
    found: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            found |= _leaves(value, f"{prefix}{name}.")
        elif value is not None:
            found[f"{prefix}{name}"] = value
    return found


def _require_named_by_user(recipe: Recipe, files: list[dict], changes: dict[str, Any]) -> None:
    """A run folder may come from anyone, so the recipe saved in it cannot make code run."""
    own = _leaves(_layered([*filterfalse(_was_saved, files), changes]))
    named = [own.get("unlearn.method"), *own.get("methods", ())]
    for method in filter(is_own_loss, [recipe.unlearn.method, *recipe.run_methods]):
        if method not in named:
            key = "unlearn.method" if method == recipe.unlearn.method else "methods"
            raise InputError(
                f"The recipe was saved by a run, and names the code {method!r}. If you trust that "
                f"code, name it yourself in an override of {key}."
            )
    for key in ("model.trust_remote_code", "audit.task_folder"):
        if attrgetter(key)(recipe) and key not in own:
            raise InputError(
                f"The recipe was saved by a run, and sets {key}, which lets code run. If you trust "
                "that code, set the key yourself in an override."
            )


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


def _paths_as_text(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _paths_as_text(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_paths_as_text, value))
    return str(value) if isinstance(value, Path) else value


def _parse(override: str) -> tuple[str, Any]:
    key, equals, value = override.partition("=")
    if not equals:
        raise InputError(f"{override!r} is not an override. Write key=value, as in seed=1.")
    if re.match(r"""(?![\[{"'])(.*\s)?#""", value):  # a command line has no comments
        return key, value
    if key == "data.prompt_format" and "{" in value and value[0] not in "\"'":  # no mapping
        return key, value
    return key, _yaml(value, f"The value of {key}")


def _merged(base: dict[str, Any], changes: Mapping[Any, Any], depth: int = 0) -> dict[str, Any]:
    """`base` with `changes`, whose keys may be dotted. Sections merge; other values replace."""
    if depth > 6:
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


def _layered(layers: list[dict[str, Any]]) -> dict[str, Any]:
    return reduce(_merged, layers, dict[str, Any]())


def _anchored(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Make paths absolute. What is not in `folder` stays: it may be a hub name or a split."""
    for key in LOCATIONS:
        head, _, name = key.partition(".")
        section = values.get(head)
        if isinstance(section, dict) and isinstance(section.get(name), str):
            section[name] = _anchored_path(key, section[name], folder)
    for key, tried in _swept(values).items():
        for at, value in enumerate(tried if isinstance(tried, list) else []):
            if isinstance(value, str) and key in LOCATIONS:
                tried[at] = _anchored_path(key, value, folder)
    if isinstance(values.get("methods"), list):
        values["methods"] = [_anchored_loss(method, folder) for method in values["methods"]]
    if isinstance(values.get("unlearn"), dict) and "method" in values["unlearn"]:
        values["unlearn"]["method"] = _anchored_loss(values["unlearn"]["method"], folder)
    return values


def _anchored_path(key: str, value: str, folder: Path) -> str:
    return str((folder / expanded(value)).resolve()) if _is_path(key, value, folder) else value


def _anchored_loss(method: Any, folder: Path) -> Any:
    file, _, name = str(method).rpartition(":")
    return f"{(folder / expanded(file)).resolve()}:{name}" if file.endswith(".py") else method


def _is_path(key: str, value: str, folder: Path) -> bool:
    if key.startswith(("data.", "audit.", "unlearn.holdout")) and key not in NOT_ROWS:
        return not is_split(value)
    return key in ALWAYS_PATHS or value.startswith((".", "~/")) or (folder / value).exists()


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
    if not key:
        return error["msg"].removeprefix("Value error, ")
    quote = " Put it in quotes." if error["type"] == "string_type" else ""
    return f"{key}: {error['msg']}.{quote}"
