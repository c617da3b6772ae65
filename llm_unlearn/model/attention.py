"""Attention over packed rows, plugged in to transformers.

Every other layer of a transformer treats tokens one by one, so it can run on a line of tokens
with no padding and no repeated prefix. Attention alone unpacks the line into rows.
"""

from typing import Any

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
    # Filler lies after a row's end, where causality already hides it, so no mask is needed.
    unpacked = (unpack(batch, line) for line in lines)
    rows, _ = sdpa_attention_forward(module, *unpacked, None, **options)
    return rows.flatten(0, 1).index_select(0, batch.places)[None]


def unpack(batch: Batch, line: Tensor) -> Tensor:
    """(1, heads, slots, head size) to (rows, heads, longest, head size)."""
    tokens = line[0].transpose(0, 1).index_select(0, batch.slots.flatten())
    return tokens.unflatten(0, batch.slots.shape).transpose(1, 2)


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, sdpa_mask)
