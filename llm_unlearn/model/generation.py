"""Greedy decoding, batched and cached. A checkpoint's sampling settings play no part."""

from collections.abc import Sequence

import torch
from transformers import GenerationConfig

from llm_unlearn.model.forward import Model
from llm_unlearn.runtime import processes
from llm_unlearn.runtime.progress import progress

# Cached tokens in a batch, as a multiple of `batch_tokens`: they keep no activations.
CACHE_FACTOR = 4


def generate(
    model: Model, prompts: Sequence[Sequence[int]], stops: Sequence[int], most: int, label: str = ""
) -> list[list[int]]:
    """Each prompt's continuation, up to a stop token or `most` tokens, on every process."""
    order = sorted(range(len(prompts)), key=lambda row: len(prompts[row]))
    mine = order[processes.index() :: processes.count()]
    widest = max(map(len, prompts), default=0) + most
    size = max(1, CACHE_FACTOR * model.batch_tokens // widest) if model.packs_up_to else 1
    done: list[tuple[int, list[int]]] = []
    with progress(label, len(mine), "row") as bar:
        for start in range(0, len(mine), size):
            rows = mine[start : start + size]
            done += zip(
                rows, _continue(model, [prompts[r] for r in rows], stops, most), strict=True
            )
            bar.update(len(rows))
    return [tokens for _, tokens in sorted(processes.collect(done))]


def _continue(
    model: Model, prompts: list[Sequence[int]], stops: Sequence[int], most: int
) -> list[list[int]]:
    width = max(map(len, prompts))
    ids = [[stops[0]] * (width - len(prompt)) + list(prompt) for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    network = getattr(model.network, "get_base_model", lambda: model.network)()
    network.generation_config = GenerationConfig(
        do_sample=False, max_new_tokens=most, eos_token_id=list(stops), pad_token_id=stops[0]
    )
    lines = model.network.generate(
        input_ids=torch.tensor(ids, device=model.device),
        attention_mask=torch.tensor(mask, device=model.device),
    )[:, width:].tolist()
    return [line[: next((n for n, t in enumerate(line) if t in stops), most)] for line in lines]
