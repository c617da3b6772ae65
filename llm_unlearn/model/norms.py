"""RMS norms in fewer passes than transformers makes, with no float32 copy kept for the gradient."""

from functools import partial
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from llm_unlearn.model.precision import widened


@torch.no_grad()
def fuse_norms(network: Any) -> None:
    """Replace each norm that a trial shows to be weight · x / rms(x). Gemma's is not."""
    generator = torch.Generator().manual_seed(0)
    for module in filter(_may_be_plain, network.modules()):
        fused = partial(_norm, module)
        x = torch.randn(2, len(module.weight), generator=generator).to(module.weight)
        expected = module(x)
        if (fused(x) - expected).norm() <= 4 * torch.finfo(x.dtype).eps * expected.norm():
            module.forward = fused


def _may_be_plain(module: Any) -> bool:
    return (
        type(module).__name__.endswith("RMSNorm")
        and hasattr(module, "variance_epsilon")
        and len(signature(module.forward).parameters) == 1
        and [(name, p.ndim) for name, p in module.named_parameters()] == [("weight", 1)]
    )


def _norm(module: Any, x: Tensor) -> Tensor:
    weight = module.weight.to(x.dtype)  # it is float32 if it is trained
    if x.is_cpu:  # where PyTorch has no fused kernel
        return Norm.apply(x, weight, module.variance_epsilon)
    return F.rms_norm(x, weight.shape, weight, module.variance_epsilon)


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        wide = widened(x)
        factor = (wide.norm(dim=-1, keepdim=True).square() / x.shape[-1] + epsilon).rsqrt()
        unit = (wide * factor).to(x.dtype)
        context.save_for_backward(unit, weight, factor.to(x.dtype))
        return unit * weight

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        unit, weight, factor = context.saved_tensors
        g = upstream * weight
        along = (g * unit).mean(-1, keepdim=True)
        own = (upstream * unit).sum_to_size(weight.shape) if context.needs_input_grad[1] else None
        return g.addcmul_(unit, along, value=-1).mul_(factor), own, None
