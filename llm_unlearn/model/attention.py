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
    attention_mask: Tensor | None,
    packed_rows: Batch | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Causal attention within each row of `packed_rows`; without it, plain SDPA.

    Args:
        query, key, value: (1, heads, slots, head size).
    """
    if packed_rows is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    slots = packed_rows.slots

    def unpack(line: Tensor) -> Tensor:
        tokens = line[0].transpose(0, 1).index_select(0, slots.flatten())
        return tokens.unflatten(0, slots.shape).transpose(1, 2)

    # Filler lies after a row's end, where causality already hides it, so no mask is needed.
    rows, _ = sdpa_attention_forward(
        module, unpack(query), unpack(key), unpack(value), None, **options
    )
    return rows.flatten(0, 1).index_select(0, packed_rows.places)[None], None


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, sdpa_mask)
