"""A network's weights spread over the processes, by PyTorch's FSDP2.

Each pass gathers one decoder layer at a time from all processes. So they must all make the same
passes, in the same order, and one with fewer rows makes filler passes.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from llm_unlearn.model.precision import InFloat32
from llm_unlearn.runtime import distributed


def plain_network(network: Any) -> Any:
    """The transformers model within a peft model."""
    return network.get_base_model() if hasattr(network, "get_base_model") else network


def units(network: Any) -> list[nn.Module]:
    """The parts that are gathered whole: each decoder layer, and lastly all that is left."""
    model = plain_network(network)
    return [*(m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)), model]


def is_sharded(network: Any) -> bool:
    return isinstance(plain_network(network), FSDPModule)


def shard(network: Any, dtype: torch.dtype, compute: torch.dtype) -> None:
    """Give each process its part of a network on the CPU, one decoder layer at a time.

    transformers maps a checkpoint's files into memory, so only a layer's weights are ever read.
    Every process keeps the whole of an adapter, and of frozen embeddings: gathering those in each
    pass would take more memory at the peak, and much time.

    Args:
        dtype: That of the parts, for the weights that have the network's own dtype.
        compute: That of the gathered layers.
    """
    model, stored, device = plain_network(network), network.dtype, distributed.device()
    # A reference to any other weight would keep the whole of it in memory.
    adapter = {
        p for name, p in network.named_parameters() if re.search(r"\.(default|fresh)\b", name)
    }
    kept = set(adapter)
    if not all(weight.requires_grad for weight in network.parameters()):
        adapter |= {weight for weight in network.parameters() if weight.requires_grad}  # biases
        kept = adapter | set(network.parameters()).difference(
            *(x.parameters() for x in units(network)[:-1])
        )

    def move(weights: Iterable[nn.Parameter]) -> None:
        for weight in weights:
            converts = weight.dtype == stored and weight not in adapter
            weight.data = weight.data.to(device, dtype if converts else None)

    move(kept)
    policy = MixedPrecisionPolicy(None if compute == dtype else compute, dtype, None, False)
    for unit in units(network):
        move(weight for weight in unit.parameters() if not isinstance(weight, DTensor))
        fully_shard(
            unit, mesh=_mesh(), reshard_after_forward=True, mp_policy=policy, ignored_params=kept
        )
    if network is not model and network.base_model is not model:
        network.base_model.forward = model.__call__  # peft's own call would skip FSDP's hooks


@cache
def _mesh() -> DeviceMesh:
    return init_device_mesh(distributed.device().type, (distributed.world_size(),))


@torch.no_grad()
def local(tensor: Tensor) -> Tensor:
    """This process's part of a tensor, which is all of one that is not sharded. It is no copy."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


@torch.no_grad()
def whole(tensor: Tensor) -> Tensor:
    """All of a tensor. If it is sharded, every process must call this."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def part_like(tensor: Tensor, like: Tensor) -> Tensor:
    """The part of a whole `tensor` that this process would hold if it were sharded as `like` is."""
    if isinstance(like, DTensor):
        tensor = distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)
    return local(tensor).to(like.device, like.dtype)


@contextmanager
def in_float32(network: Any) -> Iterator[None]:
    """`InFloat32`, but not while FSDP gathers and frees the weights."""
    mode = InFloat32()

    def pause(*_: Any) -> None:
        mode.is_paused = True

    def resume(*_: Any) -> None:
        mode.is_paused = False

    with ExitStack() as hooks:
        for unit in units(network) if is_sharded(network) else []:
            for register in (unit.register_forward_pre_hook, unit.register_forward_hook):
                hooks.enter_context(register(pause, prepend=True))
                hooks.enter_context(register(resume))
        with mode:
            yield


@contextmanager
def in_step(network: Any) -> Iterator[None]:
    """Within the block, the processes may make unequal numbers of passes without a gradient.

    Before each pass they vote. One that has left the block goes on with filler passes, for as long
    as another votes for more.
    """
    if not is_sharded(network):
        yield
        return
    model = plain_network(network)

    def votes(own: int) -> int:
        return int(distributed.all_reduce(torch.tensor([own], device=model.device)))

    def vote_for_more(*_: Any) -> None:
        votes(1)

    with model.register_forward_pre_hook(vote_for_more, prepend=True):
        yield
    while votes(0):
        model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=model.device), use_cache=False)
