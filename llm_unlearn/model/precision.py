"""Upcasting half precision to float32, for one tensor or for a whole block of code."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def upcast_dtype(dtype: torch.dtype) -> torch.dtype:
    """Float32 in place of half precision."""
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype


def upcast(values: Tensor) -> Tensor:
    return values.to(upcast_dtype(values.dtype))


class InFloat32(TorchFunctionMode):
    """Upcasts half-precision arguments, one operation at a time, so that no weight stays copied."""

    is_paused = False

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not self.is_paused and function.__name__ != "__get__":  # such as a weight's shape
            args, kwargs = _upcast_nested((args, kwargs))
        return function(*args, **kwargs or {})


def _upcast_nested(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_upcast_nested, value))
    if type(value) is dict:
        return {name: _upcast_nested(item) for name, item in value.items()}
    if isinstance(value, Tensor):
        return upcast(value)
    return upcast_dtype(value) if isinstance(value, torch.dtype) else value
