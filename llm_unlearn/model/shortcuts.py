"""Savings in time and memory, each switched on only where the model gives the same numbers."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from llm_unlearn.data.batches import Layout, collate
from llm_unlearn.data.tokens import Example
from llm_unlearn.model import attention
from llm_unlearn.model.forward import Model, predict
from llm_unlearn.model.sharding import in_float32
from llm_unlearn.runtime.progress import warn_once

WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size", "window_size")

PROBE = [Example((5, 6, 7, 8, 9, 10), 2), Example((5, 6, 11, 12, 13), 3), Example((14, 15, 16), 1)]


def allow_packing(model: Model) -> None:
    """Pack rows if a trial shows that they stay apart, up to the attention window's length.

    State-space layers, convolutions and ALiBi mix tokens outside the attention function, and
    fail the trial. They run on padded rows.
    """
    network = model.network
    has_prompt = hasattr(network, "prompt_encoder")  # a soft one, which peft puts before each row
    if not has_prompt and network.is_backend_compatible() and _uses_sdpa(network):
        network.set_attn_implementation(attention.NAME)
        if _packed_equals_padded(model):
            config = network.config.get_text_config()
            windows = [getattr(config, name, None) for name in WINDOW_SETTINGS]
            model.packs_up_to = min(filter(None, windows), default=sys.maxsize)
            return
        network.set_attn_implementation("sdpa")
    warn_once(f"{network.config.model_type} cannot run packed rows. It pads them, which is slower.")


def run_long_rows_alone(model: Model) -> None:
    """With LongRoPE (Phi-3), one row past the original context changes the positions' encoding
    for all rows of its pass. So such a row gets a pass of its own."""
    rope = getattr(model.network.config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        original = rope["original_max_position_embeddings"]
        model.packs_up_to = min(model.packs_up_to, original)
        model.batch_tokens = min(model.batch_tokens, original)


def _uses_sdpa(network: Any) -> bool:
    """Whether PyTorch's attention can stand in for the model's. It cannot cap the scores."""
    capped = getattr(network.config.get_text_config(), "attn_logit_softcapping", None)
    return not capped and network.get_correct_attn_implementation(None) == "sdpa"


@torch.no_grad()
def _packed_equals_padded(model: Model) -> bool:
    """Compare the two layouts in float32: half precision alone can alter the logits by 10%."""
    try:
        with in_float32(model.network):
            padded, packed = (
                predict(model, collate(PROBE, layout, model.device)).logits
                for layout in (Layout.PADDED, Layout.SHARED)
            )
    except torch.OutOfMemoryError:
        raise
    except TypeError, ValueError, RuntimeError, IndexError:
        return False
    if packed.shape != padded.shape:
        return False
    rounds = padded.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return bool((packed - padded).norm() <= (5e-2 if rounds else 1e-4) * padded.norm())


@torch.no_grad()
def is_causal(model: Model) -> bool:
    """Whether the output at a token stays the same when a later one changes."""
    first, second = (
        predict(model, collate([Example((5, 6, later, 8), 1)], Layout.PADDED, model.device)).logits[
            0
        ]
        for later in (7, 9)
    )
    noise = 10 * torch.finfo(model.network.dtype).eps
    return not (first - second).norm() > noise * first.norm()


def recompute_activations(model: Model) -> None:
    """Gradient checkpointing. transformers' own needs training mode, which enables dropout."""
    for layer in model.network.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.forward = partial(_checkpointed, layer.forward)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
