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
from llm_unlearn.model import cpu_attention
from llm_unlearn.model.precision import upcast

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
    """Call the attention function `by_row` if the network was given one, and else plain SDPA."""
    if by_row is None:
        return _sdpa(module, query, key, value, mask=attention_mask, **options), None
    return by_row(module, query, key, value, **options), None


def _sdpa(module: nn.Module, *lines: Tensor, mask: Tensor | None = None, **options: Any) -> Tensor:
    dtype = lines[0].dtype
    if lines[0].is_cpu:  # where half precision can be ten times slower
        lines, mask = tuple(map(upcast, lines)), None if mask is None else upcast(mask)
    return sdpa_attention_forward(module, *lines, mask, **options)[0].to(dtype)


def within_rows(batch: Batch, module: nn.Module, *lines: Tensor, **options: Any) -> Tensor:
    """Causal attention within each row of `batch`.

    Args:
        lines: The query, key and value, each (1, heads, slots, head size).
    """
    query, key, value = lines
    plain = all(options.get(name) is None for name in ("position_bias", "softcap"))
    if query.is_cpu and plain and max(batch.lengths) <= cpu_attention.LONGEST_ROW:
        scale = options.get("scaling") or query.shape[-1] ** -0.5
        with torch.autocast("cpu", enabled=False):  # it chooses each product's precision itself
            return cpu_attention.chunked_attention(batch, query, key, value, scale)
    # Filler lies after a row's end, where causality already hides it, so no mask is needed.
    rows = _sdpa(module, *(unpack(batch, line) for line in lines), **options)
    return rows.flatten(0, 1).index_select(0, batch.places)[None]


def unpack(batch: Batch, line: Tensor) -> Tensor:
    """(1, heads, slots, head size) to (rows, heads, longest, head size)."""
    tokens = line.squeeze(0).transpose(0, 1).index_select(0, batch.slots.flatten())
    return tokens.unflatten(0, batch.slots.shape).transpose(1, 2)


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, sdpa_mask)
