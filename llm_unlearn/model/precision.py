"""Leaving half precision, for one tensor or for all that a block of code computes."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map


def wide(dtype: torch.dtype) -> torch.dtype:
    """Float32 in place of half precision."""
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype


def widened(values: Tensor) -> Tensor:
    return values.to(wide(values.dtype))


class InFloat32(TorchFunctionMode):
    """Widens half-precision arguments, one operation at a time, so that no weight stays copied."""

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def widen(value: Any) -> Any:
            if isinstance(value, Tensor):
                return widened(value)
            return wide(value) if isinstance(value, torch.dtype) else value

        if function.__name__ != "__get__":  # such as a weight's shape
            args, kwargs = tree_map(widen, (args, kwargs))
        return function(*args, **kwargs or {})
