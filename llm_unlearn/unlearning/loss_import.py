"""Finding a loss by its name: `package.module:NAME` or `FILE.py:NAME`. Ours are found so too."""

import sys
from collections.abc import Callable
from importlib import import_module
from inspect import Parameter, signature
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor

from llm_unlearn.errors import InputError
from llm_unlearn.model.source import as_input_error
from llm_unlearn.runtime.files import file_digest


def import_loss(name: str) -> Callable[..., Tensor]:
    place, _, function = name.rpartition(":")
    with as_input_error(f"import {place}", "Give FILE.py:NAME or package.module:NAME."):
        module = _import_file(Path(place)) if place.endswith(".py") else import_module(place)
    if not callable(loss := getattr(module, function, None)):
        raise InputError(f"{place} has no function {function}. Correct the name.")
    return loss


def loss_defaults(loss: Callable[..., Tensor]) -> dict[str, Any]:
    """The settings that a loss takes after its batch and has defaults for."""
    _, *settings = signature(loss).parameters.values()
    return {each.name: each.default for each in settings if each.default is not Parameter.empty}


def takes(loss: Callable[..., Tensor], setting: str) -> bool:
    """Whether the loss can be called with a setting of this name."""
    try:
        signature(loss).bind_partial(None, **{setting: None})
    except TypeError:
        return False
    return True


def _import_file(path: Path) -> ModuleType:
    """Run the file once for each content that it has, and leave no bytecode beside it."""
    name = f"llm_unlearn_loss_{file_digest(path)[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path.resolve())
        try:
            exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
