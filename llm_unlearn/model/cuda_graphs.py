"""The decoder's forward and backward pass as CUDA graphs, for small batches in training.

A step of a few short rows launches thousands of kernels, which takes Python several times as long
as the GPU takes to run them. A graph launches them all at once, but its shapes are fixed. So the
line of tokens is filled up to a round length, and a mask keeps its rows apart.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import ceil
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from llm_unlearn.data.batches import Batch, Layout
from llm_unlearn.model.forward import Model
from llm_unlearn.runtime.progress import warn_once

ROUND_TO = 256  # slots
MOST_SLOTS = 1536  # above this, the square mask costs more than the launches


def masked_line(batch: Batch, slots: int, dtype: torch.dtype) -> dict[str, Tensor]:
    """A decoder's inputs for a packed batch, filled up to `slots` and with a mask for its rows."""
    (rows, _), filler = batch.slots.shape, (0, slots - batch.ids.numel())
    # A row's slots rise with its tokens, and those past its end are 0, where a 0 changes nothing.
    in_row = batch.present.new_zeros(rows, slots, dtype=torch.int32)
    in_row.scatter_add_(1, batch.slots, batch.present.int())
    owners = F.pad(batch.places // batch.slots.shape[1], filler)
    hidden = ~in_row[owners].bool().tril()
    mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)
    return {
        "input_ids": F.pad(batch.ids, filler),
        "position_ids": F.pad(batch.positions, filler),
        "attention_mask": mask[None, None],
    }


class Graphs:
    """The graphs of one training run, one pair for each length. They share their memory.

    Args:
        parameters: Those in training. A replay adds to their gradients, in place.
    """

    def __init__(self, model: Model, parameters: Sequence[Tensor]) -> None:
        self.model, self.parameters = model, parameters
        self.decoder = model.network.get_decoder()
        self.is_on = model.uses_graphs
        self._passes: dict[int, Passes] = {}

    @contextmanager
    def replaying(self, batch: Batch) -> Iterator[None]:
        """Within the block, the decoder replays a graph for `batch` if there can be one.

        Its backward pass must come before the next replay.
        """
        slots = ROUND_TO * ceil(batch.ids.numel() / ROUND_TO)
        if not self.is_on or batch.layout is Layout.PADDED or slots > MOST_SLOTS:
            yield
            return
        inputs = masked_line(batch, slots, self.model.network.dtype)
        if passes := self._passes.get(slots) or self._captured(inputs):
            self._passes[slots] = passes
            self.decoder.forward = lambda *_, **__: passes.replay(inputs)
        try:
            yield
        finally:
            vars(self.decoder).pop("forward", None)

    def _captured(self, inputs: dict[str, Tensor]) -> Passes | None:
        pool = next((passes.forward.pool() for passes in self._passes.values()), None)
        passes = Passes(self, inputs)
        if not passes.is_capturable():
            warn_once("This model waits for the GPU within a pass, so it runs without CUDA graphs.")
            self.is_on = False
            return None
        passes.capture(pool)
        return passes


class Passes:
    """The graphs of the forward and the backward pass for one length, and their fixed tensors."""

    def __init__(self, graphs: Graphs, inputs: dict[str, Tensor]) -> None:
        self.model, self.decoder, self.parameters = graphs.model, graphs.decoder, graphs.parameters
        self.inputs = inputs
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()

    def is_capturable(self) -> bool:
        """Whether both passes run without waiting for the GPU. This also warms their kernels up."""
        stream, mode = torch.cuda.Stream(), torch.cuda.get_sync_debug_mode()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with warnings.catch_warnings(action="ignore"), torch.cuda.stream(stream):
                torch.cuda.set_sync_debug_mode("error")
                hidden = self._run().last_hidden_state
                self._gradients(hidden, torch.zeros_like(hidden))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            return False
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.current_stream().wait_stream(stream)
        return True

    def capture(self, pool: Any) -> None:
        with torch.cuda.graph(self.forward, pool, capture_error_mode="thread_local"):
            output = self._run()
        self.output_type, self.hidden = type(output), output.last_hidden_state.detach()
        self.upstream = torch.zeros_like(self.hidden)
        with torch.cuda.graph(
            self.backward, self.forward.pool(), capture_error_mode="thread_local"
        ):
            torch._foreach_add_(*self._gradients(output.last_hidden_state, self.upstream))

    def replay(self, inputs: dict[str, Tensor]) -> Any:
        """What the decoder would return. Its gradient replays the backward pass."""
        for name, tensor in inputs.items():
            self.inputs[name].copy_(tensor)
        self.forward.replay()
        hidden = self.hidden.clone().requires_grad_()
        hidden.register_hook(self._replay_backward)
        return self.output_type(last_hidden_state=hidden)

    def _replay_backward(self, upstream: Tensor) -> None:
        self.upstream.copy_(upstream)
        self.backward.replay()

    def _run(self) -> Any:
        with self.model.autocast():
            return self.decoder(**self.inputs, use_cache=False)

    def _gradients(self, hidden: Tensor, upstream: Tensor) -> tuple[list[Any], list[Tensor]]:
        """The parameters' gradients so far, and what this pass adds to them."""
        found = torch.autograd.grad(hidden, self.parameters, upstream, materialize_grads=True)
        return [parameter.grad for parameter in self.parameters], list(found)
