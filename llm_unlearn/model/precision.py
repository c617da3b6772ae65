"""Leaving half precision, for one tensor or for all that a block of code computes."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

HALF = (torch.bfloat16, torch.float16)


def widened(values: Tensor) -> Tensor:
    """In at least float32."""
    return values.float() if values.dtype in HALF else values


class InFloat32(TorchFunctionMode):
    """Widens half-precision arguments, one operation at a time, so that no weight stays copied."""

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def widen(value: Any) -> Any:
            if isinstance(value, Tensor):
                return widened(value)
            return torch.float32 if isinstance(value, torch.dtype) and value in HALF else value

        if function.__name__ != "__get__":  # such as a weight's shape
            args, kwargs = tree_map(widen, (args, kwargs))
        return function(*args, **kwargs or {})
