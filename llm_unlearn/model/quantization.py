"""Bases that bitsandbytes has quantised, as ordinary linear layers that stay small.

bitsandbytes' own layers round their inputs, change their format on some CPUs, and get other LoRA
layers from peft. These compute exactly what the dequantised weights would.
"""

from collections.abc import Callable
from copy import copy
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D
lazy from bitsandbytes.functional import dequantize_4bit

from llm_unlearn.errors import InputError
from llm_unlearn.model.layers import oriented


def stored_method(config: Any) -> str | None:
    """The name of the library that has quantised a checkpoint, if one has."""
    settings = getattr(config, "quantization_config", None) or {}
    is_old = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    return "bitsandbytes" if is_old else settings.get("quant_method")


def require_readable(name: str, config: Any, quantization: str | None) -> None:
    method = stored_method(config)
    if method not in (None, "bitsandbytes"):
        raise InputError(
            f"{name} is quantised with {method}, which cannot be trained or edited here. Give the "
            "model that it was made from, with model.quantization=nf4 if memory is short, and "
            "quantise the result again."
        )
    if (method or quantization) and not find_spec("bitsandbytes"):
        raise InputError("A quantised model needs bitsandbytes. Run `pip install bitsandbytes`.")


def loading_options(config: Any, quantization: str | None) -> dict[str, Any]:
    """The arguments of `from_pretrained` that quantise a checkpoint, unless it is so already."""
    if not quantization or stored_method(config):
        return {}
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=quantization)
    return {"quantization_config": settings}


class QuantizedLinear(nn.Linear):
    """A frozen linear layer whose `weight` is dequantised whenever it is read."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.was_conv1d = getattr(layer, "source_cls", None) is Conv1D
        self.bias, self._dtype, self._packed = layer.bias, dtype, layer.weight.data
        if hasattr(layer.weight, "quant_state"):
            self._state = copy(layer.weight.quant_state)
            self._state.dtype = dtype
        else:  # in 8 bits, each line has one scale
            self._state = layer.weight.SCB[:, None] / 127

    @property
    def weight(self) -> nn.Parameter:  # type: ignore[override]
        if isinstance(self._state, Tensor):
            return nn.Parameter((self._packed * self._state).to(self._dtype), False)
        with torch._C.DisableTorchFunction():  # so that nothing upcasts the packed numbers
            return nn.Parameter(dequantize_4bit(self._packed, self._state), False)

    def forward(self, x: Tensor) -> Tensor:
        product = _Product.apply(x, self)
        return product.clone() if self.bias is None else product + self.bias


class _Product(torch.autograd.Function):
    """x Wᵀ, which dequantises W again in the backward pass instead of keeping it."""

    @staticmethod
    def forward(context: Any, x: Tensor, layer: QuantizedLinear) -> Tensor:
        context.layer = layer
        return F.linear(x, layer.weight)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream @ context.layer.weight.to(upstream), None


def adopt_layers(network: Any, dtype: torch.dtype) -> None:
    """Swap bitsandbytes' layers for `QuantizedLinear`, and let the network pass for a plain one."""
    if not (quantizer := getattr(network, "hf_quantizer", None)):
        return
    for name, layer in list(network.named_modules()):
        if isinstance(layer, nn.Linear) and type(layer).__module__.startswith("bitsandbytes"):
            network.set_submodule(name, QuantizedLinear(layer, dtype))
    quantizer.remove_quantization_config(network)
    network.is_loaded_in_4bit = network.is_loaded_in_8bit = False


def dequantize(network: Any, store: Callable[[Tensor], Tensor] = lambda weight: weight) -> None:
    """Swap each `QuantizedLinear` for a plain layer, whose weight first goes through `store`."""
    for name, layer in list(network.named_modules()):
        if isinstance(layer, QuantizedLinear):
            inputs, outputs = layer.in_features, layer.out_features
            with torch.device("meta"):
                dense = Conv1D(outputs, inputs) if layer.was_conv1d else nn.Linear(inputs, outputs)
            weight = oriented(dense, layer.weight.data).contiguous()
            dense.weight, dense.bias = nn.Parameter(store(weight)), layer.bias
            network.set_submodule(name, dense)
