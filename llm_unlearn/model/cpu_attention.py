"""Causal attention on a CPU, a few queries at a time.

PyTorch's kernel can be ten times slower in half precision than in float32, and it would compute a
shared prefix again for each row. Here the scores and their softmax are float32, and for long rows
the other five products are in the model's precision, as in a GPU's kernels.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from llm_unlearn.data.batches import Batch
from llm_unlearn.model.precision import upcast, upcast_dtype

# The attention weights are kept for the backward pass. Up to here they take about as much room as
# the other activations, at most.
LONGEST_ROW = 2048
# In half precision a kernel is compiled for each shape, which shorter rows do not repay.
HALF_FROM = 256
QUERIES = 96


@dataclass(frozen=True)
class Plan:
    """How a batch's queries are cut into chunks.

    Attributes:
        chunks: For each chunk, the slice of its queries and that of the keys they attend to.
        group_size: Query heads per key head. They are stacked as queries, so no key is copied.
        dtype: That of all products but the scores.
    """

    chunks: list[tuple[slice, slice]]
    group_size: int
    scale: float
    dtype: torch.dtype


def chunked_attention(
    batch: Batch, query: Tensor, key: Tensor, value: Tensor, scale: float
) -> Tensor:
    """From (1, heads, slots, head size) each to (1, slots, heads, head size)."""
    group_size = query.shape[1] // key.shape[1]
    dtype = upcast_dtype(query.dtype) if max(batch.lengths) < HALF_FROM else query.dtype
    plan = Plan(_cut(batch, group_size), group_size, scale, dtype)
    lines = query[0].unflatten(0, (-1, group_size)).transpose(1, 2).flatten(1, 2)
    keys, values = (line[0].index_select(1, batch.row_after_row) for line in (key, value))
    output = Attention.apply(lines, keys, values, plan)
    return output.unflatten(1, (-1, group_size)).transpose(0, 1).flatten(1, 2)[None]


def _cut(batch: Batch, group_size: int) -> list[tuple[slice, slice]]:
    chunks, first = [], 0
    for length, own in zip(batch.lengths, batch.own, strict=True):
        for start in own[::QUERIES]:
            stop = min(start + QUERIES, own.stop)
            seen = slice(first, first + length - (own.stop - stop))
            chunks.append((slice(start * group_size, stop * group_size), seen))
        first += length
    return chunks


class Attention(torch.autograd.Function):
    """softmax(scale · Q Kᵀ) V for each chunk. Each tensor is (key heads, lines, head size)."""

    @staticmethod
    def forward(context: Any, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        inputs, output, kept = (q, k, v), q.new_empty(*q.shape[:2], v.shape[2]), []
        q, k, v = upcast(q), upcast(k) * plan.scale, v.to(plan.dtype)
        later = q.new_full((QUERIES, QUERIES), -torch.inf).triu(1)
        later = later.repeat_interleave(plan.group_size, dim=0)
        for lines, seen in plan.chunks:
            scores = q[:, lines] @ k[:, seen].mT
            own = scores.shape[1] // plan.group_size
            scores[..., -own:].add_(later[: own * plan.group_size, :own])
            weights = scores.softmax(-1).to(plan.dtype)
            output[:, lines] = weights @ v[:, seen]
            if any(context.needs_input_grad):
                kept.append(weights)
        context.save_for_backward(*inputs, output, *kept)
        context.plan = plan
        return output

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        plan = context.plan
        saved = (part.to(plan.dtype) for part in context.saved_tensors)
        g, q, k, v, output, *kept = upstream.to(plan.dtype), *saved
        centres = (upcast(g) * output).sum(-1, keepdim=True).to(plan.dtype)
        dq = torch.empty_like(q)
        dk, dv = (torch.zeros_like(part, dtype=upcast_dtype(plan.dtype)) for part in (k, v))
        for (lines, seen), weights in zip(plan.chunks, kept, strict=True):
            dw = g[:, lines] @ v[:, seen].mT
            ds = dw.sub_(centres[:, lines]).mul_(weights)  # the softmax's gradient
            dq[:, lines] = ds @ k[:, seen]
            dk[:, seen].add_(ds.mT @ q[:, lines], alpha=plan.scale)
            dv[:, seen].add_(weights.mT @ g[:, lines])
        return dq.mul_(plan.scale), dk, dv, None
