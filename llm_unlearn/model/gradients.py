"""Backward passes that keep rows apart: each linear layer's signals, and each row's gradient."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from llm_unlearn.data.batches import Batch, Layout, collate
from llm_unlearn.data.tokens import Example
from llm_unlearn.model.adapter import Adapter
from llm_unlearn.model.forward import Model, Prediction, local_batches, predict
from llm_unlearn.model.layers import ROUTED, DenseLayer, Layer
from llm_unlearn.model.sharding import units
from llm_unlearn.model.shortcuts import PROBE
from llm_unlearn.runtime import distributed
from llm_unlearn.runtime.memory import free_bytes

# Gradients in hand at once, whatever the number of rows.
BATCH_GRADIENT_BYTES = {"cpu": 2**27, "cuda": 2**31}

# Gradients that `gradient_blocks` holds at once.
BLOCK_BYTES = {"cpu": 2**30, "cuda": 2**33}

Observer = Callable[[Layer, Tensor, Tensor], None]


@torch.enable_grad()
def observe(
    model: Model,
    layers: Sequence[Layer],
    batch: Batch,
    loss: Callable[[Prediction], Tensor],
    observer: Observer,
) -> None:
    """Show `observer` each layer's (slots, in) input and (slots, out) gradient of `loss`.

    They are shown during the backward pass, in the model's precision, and no parameter's gradient
    is computed.
    """
    roots = []

    def mark_root(_module: Any, _inputs: Any, embeddings: Tensor) -> Tensor:
        roots.append(embeddings.detach().requires_grad_())
        return roots[-1].clone()  # some models scale the embeddings in place

    def tap(layer: Layer, _module: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        held = [inputs[0].detach().flatten(0, -2)]  # so that it is freed once it is shown
        # A view would lose its hook if the model went on to change it in place.
        owner = output if output._base is None else output._base
        owner.register_hook(lambda g: observer(layer, held.pop().to(g), g.flatten(0, -2)))

    with ExitStack() as hooks:
        hooks.enter_context(model.network.get_input_embeddings().register_forward_hook(mark_root))
        for layer in layers:
            hooks.enter_context(layer.module.register_forward_hook(partial(tap, layer)))
        total = loss(predict(model, batch))
    torch.autograd.grad(total, roots)


@torch.enable_grad()
def weight_gradient_norms(
    model: Model, batch: Batch, loss: Callable[[Prediction], Tensor]
) -> Tensor:
    """The norm of each weight tensor's gradient, but for LoRA's. No gradient is kept."""
    norms, watched = [], set()

    def measure(weight: Any) -> None:
        norms.append(weight.grad.float().norm())
        weight.grad = None

    def watch(unit: Any, _inputs: Any) -> None:
        """Only now does a sharded layer have the weights that its gradient goes to."""
        for weight in unit.parameters():
            if weight.requires_grad and weight not in watched:
                watched.add(weight)
                hooks.enter_context(weight.register_post_accumulate_grad_hook(measure))

    with ExitStack() as hooks:
        for name, weight in model.network.named_parameters():  # which may be in training
            hooks.callback(setattr, weight, "grad", weight.grad)
            hooks.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(".lora_" not in name).grad = None
        for unit in {model.network, *units(model.network)}:
            hooks.enter_context(unit.register_forward_pre_hook(watch))
        loss(predict(model, batch)).backward()
    return torch.stack(norms)


@torch.no_grad()
def keep_token_layers(model: Model, adapter: Adapter) -> None:
    """Narrow `adapter.layers` to those that see every token once, so that rows can be told apart.

    That leaves out the output head, experts and a vision tower.
    """
    batch, calls = collate(PROBE[:1], Layout.PADDED, model.device), defaultdict(list)

    def note(name: str, _module: Any, inputs: tuple[Tensor]) -> None:
        calls[name].append(inputs[0].shape[:-1].numel())

    with ExitStack() as hooks:
        for layer in adapter.layers:
            if not (
                layer.module is model.network.get_output_embeddings() or ROUTED.search(layer.name)
            ):
                hooks.enter_context(
                    layer.module.register_forward_pre_hook(partial(note, layer.name))
                )
        predict(model, batch)
    adapter.layers = [layer for layer in adapter.layers if calls[layer.name] == [batch.ids.numel()]]


@torch.no_grad()
def input_owners(model: Model, adapter: Adapter) -> dict[str, str]:
    """For each layer, the first layer that reads the same tensor: q for k and v, gate for up."""
    seen: list[tuple[Tensor, str]] = []
    owners = {layer.name: layer.name for layer in adapter.layers}

    def note(name: str, _module: Any, inputs: tuple[Tensor]) -> None:
        seen.append((inputs[0], name))
        owners[name] = next(owner for tensor, owner in seen if tensor is inputs[0])

    with ExitStack() as hooks:
        for layer in adapter.layers:
            hooks.enter_context(layer.module.register_forward_pre_hook(partial(note, layer.name)))
        predict(model, collate(PROBE[:1], Layout.PADDED, model.device))
    return owners


def row_gradients(
    model: Model, adapter: Adapter, examples: Sequence[Example], label: str = ""
) -> Iterator[tuple[list[int], Tensor]]:
    """This process's rows, a few at a time, with the (rows, weights) gradient of each's NLL.

    The tensor is reused, so each yield overwrites the one before.
    """
    room = BATCH_GRADIENT_BYTES[model.device.type] // (adapter.size * adapter.like.itemsize)
    most_rows = max(1, min(room, len(examples)))
    buffer = adapter.like.new_empty(most_rows, adapter.size)
    for rows, batch in local_batches(model, examples, label, share=False, most_rows=most_rows):
        gradients = buffer[: len(batch.slots)].zero_()
        observe(
            model, adapter.layers, batch, lambda p: p.nll.sum(), partial(_add, gradients, batch)
        )
        if rows:
            yield rows, gradients


def _add(gradients: Tensor, batch: Batch, layer: Layer, x: Tensor, g: Tensor) -> None:
    """∂/∂A = scale · (g B)ᵀ x and ∂/∂B = scale · gᵀ (x Aᵀ), each over one row's tokens."""

    def by_row(signal: Tensor) -> Tensor:
        return signal.index_select(0, batch.slots.flatten()).unflatten(0, batch.slots.shape)

    if isinstance(layer, DenseLayer):  # ∂/∂W = gᵀx
        layer.within(gradients).add_((by_row(g) * batch.present[..., None]).mT @ by_row(x))
        return
    narrow_g, narrow_x = (
        by_row(narrow) * batch.present[..., None]
        for narrow in (g @ layer.b.to(g), x @ layer.a.to(x).T)
    )
    gradients[:, layer.a_span].add_((narrow_g.mT @ by_row(x)).flatten(1), alpha=layer.scale)
    gradients[:, layer.b_span].add_((by_row(g).mT @ narrow_x).flatten(1), alpha=layer.scale)


def gradient_blocks(
    model: Model, adapter: Adapter, examples: Sequence[Example], dtype: torch.dtype | None = None
) -> Iterator[tuple[slice, Tensor]]:
    """The (rows, weights) gradients of all `examples` on every process, a block at a time.

    Each block overwrites the one before.
    """
    room = min(BLOCK_BYTES[model.device.type], free_bytes() // 4)
    width, dtype = adapter.size, dtype or adapter.like.dtype
    size = max(1, min(len(examples), room // (width * dtype.itemsize)))
    buffer = adapter.like.new_empty(size, width, dtype=dtype)
    for start in range(0, len(examples), size):
        span = slice(start, min(start + size, len(examples)))
        yield span, _filled(buffer[: span.stop - start], model, adapter, examples[span])


def _filled(block: Tensor, model: Model, adapter: Adapter, examples: Sequence[Example]) -> Tensor:
    block.zero_()
    for rows, gradients in row_gradients(model, adapter, examples, "gradients"):
        block[rows] = gradients.to(block)
    return distributed.all_reduce(block)
