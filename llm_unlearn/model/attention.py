"""Attention over packed rows, plugged in to transformers.

Every other layer of a transformer treats tokens one by one, so it can run on a line of tokens
with no padding and no repeated prefix. Attention alone unpacks the line into rows.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from llm_unlearn.data.batches import Batch

NAME = "sdpa_rows"


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    by_row: Any = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """`by_row`, which a caller gives to the network, or else plain SDPA."""
    lines = query, key, value
    if query.is_cpu and query.itemsize < 4:  # where half precision can be ten times slower
        lines = query.float(), key.float(), value.float()
    if by_row is None:
        output, _ = sdpa_attention_forward(module, *lines, attention_mask, **options)
    else:
        output = by_row(module, *lines, **options)
    return output.to(query.dtype), None


def within_rows(batch: Batch, module: nn.Module, *lines: Tensor, **options: Any) -> Tensor:
    """Causal attention within each row of `batch`.

    Args:
        lines: The query, key and value, each (1, heads, slots, head size).
    """
    if batch.ids.is_cpu:
        return _row_by_row(batch, module, *lines, **options)
    # Filler lies after a row's end, where causality already hides it, so no mask is needed.
    unpacked = (unpack(batch, line) for line in lines)
    rows, _ = sdpa_attention_forward(module, *unpacked, None, **options)
    return rows.flatten(0, 1).index_select(0, batch.places)[None]


def _row_by_row(batch: Batch, module: nn.Module, *lines: Tensor, **options: Any) -> Tensor:
    """On a CPU a call for each row costs less than the filler of a rectangle."""
    slots, lengths = batch.slots[batch.present], batch.present.sum(dim=1).tolist()
    parts = (line.transpose(1, 2).index_select(1, slots).split(lengths, dim=1) for line in lines)
    rows = [
        sdpa_attention_forward(module, *(part.transpose(1, 2) for part in row), None, **options)[0]
        for row in zip(*parts, strict=True)
    ]
    places = batch.present.flatten().cumsum(0)[batch.places] - 1
    return torch.cat(rows, dim=1).index_select(1, places)


def unpack(batch: Batch, line: Tensor) -> Tensor:
    """(1, heads, slots, head size) to (rows, heads, longest, head size)."""
    tokens = line[0].transpose(0, 1).index_select(0, batch.slots.flatten())
    return tokens.unflatten(0, batch.slots.shape).transpose(1, 2)


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, sdpa_mask)
