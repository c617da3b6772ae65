"""LoRA adapters: adding one, and its layers' A and B matrices."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from llm_unlearn.errors import InputError, first_few
from llm_unlearn.model.forward import Model
from llm_unlearn.model.layers import ROUTED, LoraLayer, Shape
from llm_unlearn.model.source import as_input_error
from llm_unlearn.model.trainable import Trainable
from llm_unlearn.runtime import distributed


def add_lora(network: Any, rank: int, alpha: float, targets: str | Sequence[str], seed: int) -> Any:
    """Add a fresh adapter, which changes nothing yet (B = 0). The seed alone decides A.

    An adapter that the network has already stays active, and is frozen.
    """
    names = [name for name, _ in network.named_modules()]
    if targets == "all-linear":
        targets = _token_layers(network)
    else:
        targets = [targets] if isinstance(targets, str) else list(targets)
        if absent := [t for t in targets if not any(f".{n}".endswith(f".{t}") for n in names)]:
            raise InputError(f"The model has no layer {first_few(absent)}. Correct lora.targets.")
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,
        target_modules=targets,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in network.modules()),
    )
    with (
        torch.random.fork_rng(devices=[]),
        as_input_error("add an adapter", "Correct lora.targets."),
    ):
        torch.default_generator.manual_seed(seed)
        if isinstance(network, PeftModel):
            network.add_adapter("fresh", config)
            network.base_model.set_adapter(["default", "fresh"])
            network.set_requires_grad("default", False)
        else:
            network = get_peft_model(network, config)
    if adapts_embeddings(network):
        raise InputError(
            "lora.targets names the embeddings or the output head, which may share their weights, "
            "so that merging one would alter the other. Leave them out."
        )
    return network


def _token_layers(network: Any) -> str:
    """peft's "all-linear" or, where that would take in more, a pattern for the text's own layers.

    It leaves out experts and their routers, a vision tower, and those layers of a state-space
    mixer whose weights it reads directly.
    """
    model = network.get_base_model() if isinstance(network, PeftModel) else network
    modules, head = dict(model.named_modules()), model.get_output_embeddings()
    of_text = set(model.get_decoder().modules())
    linear = [
        name
        for name, module in modules.items()
        if isinstance(module, torch.nn.Linear | Conv1D | LoraLinear)
        and module is not head
        and not re.search(r"\.(lora_|base_layer)", name)
    ]

    def is_own(name: str) -> bool:
        parent, _, last = name.rpartition(".")
        is_read_directly = hasattr(modules[parent], "conv1d") and not last.startswith("in_proj")
        return modules[name] in of_text and not (is_read_directly or ROUTED.search(name))

    own = list(filter(is_own, linear))
    if len(own) == len(linear) and not any(map(ROUTED.search, modules)):
        return "all-linear"
    return "|".join(dict.fromkeys(re.sub(r"\d+", r"\\d+", re.escape(name)) for name in own))


def can_merge(network: Any) -> bool:
    return not (merge_obstacle(network) or adapts_embeddings(network))


def merge_obstacle(network: Any) -> str | None:
    """What the adapter has that its base has no weights for, if anything."""
    config = network.active_peft_config
    if config.is_prompt_learning:
        return "A soft prompt"
    if getattr(config, "layer_replication", None):
        return "An adapter that repeats layers"
    layers = (module for module in network.modules() if type(module) is LoraLinear)
    if any(any(layer.lora_bias.values()) and layer.base_layer.bias is None for layer in layers):
        return "A bias on a layer that has none"
    return None


def adapts_embeddings(network: Any) -> bool:
    """Whether the embeddings or the head have LoRA. They may share their weights."""
    ends = network.get_input_embeddings(), network.get_output_embeddings()
    return any(hasattr(end, "base_layer") for end in ends)


def lora_shapes(network: Any) -> list[Shape]:
    return [_shape(module) for module in network.modules() if type(module) is LoraLinear]


def _shape(layer: Any) -> Shape:
    inputs, outputs = layer.in_features, layer.out_features
    return Shape(inputs, outputs, layer.r["default"] * (inputs + outputs))


def has_lora_layers(network: Any) -> bool:
    """Whether a linear layer other than the output head or an expert's is adapted."""
    head = network.get_output_embeddings()
    layers = ((name, m) for name, m in network.named_modules() if type(m) is LoraLinear)
    return any(module is not head and not ROUTED.search(name) for name, module in layers)


def is_plain_lora(network: Any) -> bool:
    """Whether all that is trained is of the form W + scale · B A, on linear layers."""
    plain = sum(shape.weights for shape in lora_shapes(network))
    return plain == sum(p.numel() for p in network.parameters() if p.requires_grad)


def require_lora_layers(network: Any) -> None:
    if not has_lora_layers(network):
        raise InputError(
            "The curvature needs a LoRA adapter on linear layers. Merge this one with `llm-unlearn "
            "export`, and give that model with --base. Unlearning with --method npo, simnpo or "
            "graddiff works without the curvature."
        )


class Adapter(Trainable):
    """A peft adapter in training.

    Attributes:
        layers: Its linear layers, until `keep_token_layers` narrows them.
    """

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        spans, at = {}, 0
        for name, parameter in self.parameters.items():
            spans[parameter] = slice(at, at := at + self.parts[name].numel())
        self.layers: list[Any] = self._find_layers(network, spans)
        self._every_layer = self.layers

    def _find_layers(self, network: Any, spans: dict[Any, slice]) -> list[Any]:
        fuse_lora_layers(network)
        layers = []
        for name, module in network.named_modules():
            if type(module) is LoraLinear:
                a, b = module.lora_A["default"].weight, module.lora_B["default"].weight
                factors = a.detach(), b.detach(), module.scaling["default"]
                layers.append(LoraLayer(name, module, _shape(module), *factors, spans[a], spans[b]))
        return layers

    @contextmanager
    def scaled(self, model: Model, share: float) -> Iterator[Model]:
        """Yield the model with only a share of what it has learned. At 0 it is the base model."""
        if share:
            weights = {n: share * part for n, part in self.parts.items() if ".lora_B." in n}
            yield replace(model, weights=weights)
        else:
            with model.network.disable_adapter():
                yield model

    def differences(self, layers: Sequence[Any]) -> dict[str, tuple[Tensor, Tensor | None]]:
        """For this process's `own_part` of the layers, A and B with B A = W − the base's W."""
        own = distributed.own_part(layers)
        return {layer.name: (layer.a, layer.scale * layer.b) for layer in own}

    def add_to_a(self, layers: Sequence[Any], changes: dict[str, Tensor]) -> None:
        """Change the A of `differences`, on all processes. Each gives its own layers' changes."""
        flat = self.like.new_zeros(self.size)
        for layer in layers:
            if layer.name in changes:
                flat[layer.a_span] = changes[layer.name].flatten()
        self.add(distributed.all_reduce(flat))

    def learned_size(self) -> float:
        """The root mean square of the weights that started at zero, the B matrices."""
        return torch.cat([layer.b.flatten() for layer in self.layers]).square().mean().sqrt().item()

    def mask_of_a(self) -> Tensor:
        """(weights,) True at the A matrices, or at the weight of a layer that has no others."""
        mask = self.like.new_zeros(self.size, dtype=torch.bool)
        for layer in self.layers:
            mask[layer.spans[0]] = True
        return mask

    def reset(self, seed: int) -> None:
        """Start afresh, with the weights that `add_lora` gives for this seed."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            for layer in self._every_layer:
                # peft builds two linear layers, and then draws A once more.
                a, _ = (torch.nn.Linear(w.shape[1], len(w), bias=False) for w in (layer.a, layer.b))
                a.reset_parameters()
                layer.a.copy_(a.weight.detach())
                layer.b.zero_()

    def swap_fresh_factors(self, seed: int) -> None:
        """Where B = 0, make A zero and B random: the same function, but now A has a gradient."""
        generator = torch.Generator().manual_seed(seed)
        for layer in self.layers:
            if not layer.b.any():
                layer.a.zero_()
                layer.b.copy_(torch.randn(layer.b.shape, generator=generator) / len(layer.b) ** 0.5)


def base_weights(network: Any) -> dict[str, Tensor]:
    """A peft model's weights without its adapter, under the names that the base model has."""
    return {
        re.sub(r"\.(base_layer|original_module)\b", "", name): tensor
        for name, tensor in network.get_base_model().state_dict().items()
        if not re.search(r"\.default(\.|$)", name)
    }


def fuse_lora_layers(network: Any, dtype: torch.dtype | None = None) -> None:
    """Give plain LoRA layers a faster forward pass.

    Args:
        dtype: For a model that is not trained, round A and B to this once and not in every pass.
    """
    for module in filter(is_plain_layer, network.modules()):
        module.forward = partial(_fused_forward, module)
        module.lora_A.to(dtype)
        module.lora_B.to(dtype)


def is_plain_layer(module: Any) -> bool:
    if type(module) is not LoraLinear:
        return False
    return not module.lora_variant and not any(module.lora_bias.values())


def _fused_forward(module: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Compute what peft does under autocast, but add each adapter's part in place.

    For a disabled or merged adapter, or further arguments, peft's own forward pass runs instead.
    """
    if args or kwargs or module.disable_adapters or module.merged:
        return LoraLinear.forward(module, x, *args, **kwargs)
    tokens = x.flatten(0, -2)
    out = module.base_layer(tokens)
    for name in filter(module.lora_A.__contains__, module.active_adapters):
        a, b = (factor[name].weight.to(out.dtype) for factor in (module.lora_A, module.lora_B))
        out.addmm_(tokens @ a.T, b.T, alpha=module.scaling[name])
    return out.unflatten(0, x.shape[:-1])
