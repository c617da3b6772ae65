"""Greedy decoding and sampling, batched and cached. A checkpoint's own settings play no part."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, takewhile
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationConfig

from llm_unlearn.data.batches import Batch, Layout, collate, micro_batches
from llm_unlearn.data.tokens import Example
from llm_unlearn.model.attention import unpack, within_rows
from llm_unlearn.model.drafts import drafts, until_first_miss
from llm_unlearn.model.forward import Model, context_of, run_line
from llm_unlearn.model.sharding import in_step, plain_network
from llm_unlearn.runtime import distributed
from llm_unlearn.runtime.progress import progress

# Cached tokens, as a multiple of `batch_tokens`: they keep no activations.
CACHE_FACTOR = 12
STEP_TOKENS = 12  # a step takes nearly as long for one token as for these

Tokens = Sequence[int]
Choose = Callable[[Tensor, Sequence[int], Sequence[int]], list[int]]


def generate(
    model: Model,
    prompts: Sequence[Tokens],
    stops: Tokens,
    most: Sequence[int],
    label: str = "",
    seed: int | None = None,
) -> list[list[int]]:
    """Each prompt's continuation, up to a stop token or its `most` tokens, on every process.

    Args:
        seed: Sample at temperature 1, and not greedily. The samples do not depend on the batches.
    """

    def choose(logits: Tensor, rows: Sequence[int], lengths: Sequence[int]) -> list[int]:
        """The next token of `rows`, which have said `lengths` tokens so far."""
        if seed is None:
            return logits.argmax(-1).tolist()
        draws = [Random(f"{seed} {row} {n}").random() for row, n in zip(rows, lengths, strict=True)]
        totals = logits.softmax(-1, dtype=torch.float32).cumsum(-1)
        return torch.searchsorted(totals, totals.new_tensor(draws)[:, None] * totals[:, -1:])[
            :, 0
        ].tolist()

    if context := context_of(model.network.config):
        most = [min(n, context - len(prompt)) for n, prompt in zip(most, prompts, strict=True)]
    order = sorted(range(len(prompts)), key=lambda row: tuple(prompts[row]))
    mine = order[distributed.rank() :: distributed.world_size()]
    said: dict[int, list[int]] = {row: [] for row in mine}
    rows = [row for row in mine if most[row] > 0]
    widest = max((len(prompts[row]) + most[row] for row in rows), default=0)
    with (
        torch.inference_mode(not model.is_sharded),  # FSDP reuses its tensors in training
        torch.no_grad(),
        model.autocast(),  # for the filler passes too
        in_step(model.network),
        progress(label, len(rows), "row") as bar,
    ):
        if widest > model.packs_up_to:
            for row in rows:
                said[row] = _alone(model, prompts[row], stops, most[row], choose, row)
                bar.update()
        elif rows:
            for _ in _together(model, prompts, stops, most, rows, widest, said, choose):
                bar.update()
    return [tokens for _, tokens in sorted(distributed.all_gather(list(said.items())))]


def _alone(
    model: Model, prompt: Tokens, stops: Tokens, most: int, choose: Choose, row: int
) -> list[int]:
    """Decode one row by transformers' own loop, for a model that cannot be packed."""

    def only_the_chosen(ids: Tensor, logits: Tensor) -> Tensor:
        chosen = choose(logits, [row], [ids.shape[1] - len(prompt)])
        return F.one_hot(ids.new_tensor(chosen), logits.shape[1]).to(logits)

    network = plain_network(model.network)
    network.generation_config = GenerationConfig(
        do_sample=False, max_new_tokens=most, eos_token_id=list(stops), pad_token_id=stops[0]
    )
    ids = torch.tensor([prompt], device=model.device)
    with model.autocast():
        line = model.network.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            logits_processor=[only_the_chosen],
            synced_gpus=False,
        )
    return [token for token in line[0, len(prompt) :].tolist() if token not in stops]


def _together(
    model: Model,
    prompts: Sequence[Tokens],
    stops: Tokens,
    most: Sequence[int],
    waiting: list[int],
    widest: int,
    said: dict[int, list[int]],
    choose: Choose,
) -> Iterator[int]:
    """Fill `said`, and yield each row as it ends. Waiting rows take the places of finished ones.

    When few rows are left, a step also checks a draft of each one's next tokens.
    """
    room = min(len(waiting), max(1, CACHE_FACTOR * model.batch_tokens // widest))
    cache, active = Cache(model, room, widest), list[int]()
    while waiting or active:
        guesses: list[list[int]] = [[] for _ in active]
        left = (most[row] - len(said[row]) for row in active)
        if active and (tokens := min(STEP_TOKENS // len(active), *left)) > 1:
            guesses = drafts([[*prompts[row], *said[row]] for row in active], tokens - 1)
        logits = cache.extend(
            [[said[row][-1], *guess] for row, guess in zip(active, guesses, strict=True)],
            [len(prompts[row]) + len(said[row]) - 1 for row in active],
        )
        if len(active) <= room * 3 // 4:
            joining, waiting = waiting[: room - len(active)], waiting[room - len(active) :]
            logits += cache.admit([prompts[row] for row in joining], first=len(active))
            active, guesses = active + joining, guesses + [[] for _ in joining]
        lengths = [len(said[row]) for row in active]
        new = _checked(guesses, torch.cat(logits), active, lengths, choose)
        for place in reversed(range(len(active))):
            row = active[place]
            said[row] += (kept := list(takewhile(lambda token: token not in stops, new[place])))
            if len(kept) < len(new[place]) or len(said[row]) == most[row]:
                cache.move(len(active) - 1, place)
                active[place] = active[-1]
                active.pop()
                yield row


def _checked(
    guesses: list[list[int]], logits: Tensor, rows: list[int], lengths: list[int], choose: Choose
) -> list[list[int]]:
    """Each row's next tokens: the right start of its guess, and the model's own choice after that.

    Args:
        logits: For each row, those before its guess and those after each token of it.
        lengths: How many tokens each row has said.
    """
    asked = [
        (row, length + n)
        for row, length, guess in zip(rows, lengths, guesses, strict=True)
        for n in range(len(guess) + 1)
    ]
    chosen = iter(choose(logits, *zip(*asked, strict=True)))
    return [until_first_miss(list(islice(chosen, len(guess) + 1)), guess) for guess in guesses]


class Cache:
    """Each attention layer's keys and values, with a place for each row in progress."""

    def __init__(self, model: Model, rows: int, width: int) -> None:
        self.model, self.rows, self.width = model, rows, width
        self.layers: dict[nn.Module, list[Tensor]] = {}

    def admit(self, prompts: Sequence[Tokens], first: int) -> list[Tensor]:
        """Read prompts into the places from `first` on. Returns their next logits, in parts."""
        model, parts = self.model, []
        examples = [Example((*prompt, 0), len(prompt)) for prompt in prompts]
        for run in micro_batches(examples, range(len(examples)), Layout.SHARED, model.batch_tokens):
            batch = collate([examples[row] for row in run], Layout.SHARED, model.device)
            by_row = partial(self._fill, batch, first + run[0])
            logits = run_line(model, batch.ids, batch.positions, by_row, batch.predictors).logits
            parts.append(logits[0])
        return parts

    def extend(self, tokens: list[list[int]], starts: list[int]) -> list[Tensor]:
        """Write equally many tokens into each of the first places, over any from `starts` on.

        Returns the logits after each token, in parts.
        """
        if not tokens:
            return []
        positions = [list(range(start, start + len(tokens[0]))) for start in starts]
        ids, at = torch.tensor([tokens, positions], device=self.model.device)
        keys = torch.arange(max(starts) + len(tokens[0]), device=at.device)
        by_row = partial(self._attend, at, keys <= at[:, None, :, None])
        return [run_line(self.model, ids.view(1, -1), at.view(1, -1), by_row, 0).logits[0]]

    def move(self, source: int, target: int) -> None:
        for stores in self.layers.values() if source != target else []:
            for store in stores:
                store[target] = store[source]

    def _fill(self, batch: Batch, first: int, module: Any, *lines: Tensor, **more: Any) -> Tensor:
        if module not in self.layers:
            self.layers[module] = [
                line.new_zeros(self.rows, line.shape[1], self.width, line.shape[3])
                for line in lines[1:]
            ]
        rows, longest = batch.slots.shape
        for store, line in zip(self.layers[module], lines[1:], strict=True):
            store[first : first + rows, :, :longest] = unpack(batch, line)
        return within_rows(batch, module, *lines, **more)

    def _attend(
        self, at: Tensor, visible: Tensor, module: Any, query: Tensor, *new: Tensor, **more: Any
    ) -> Tensor:
        def by_row(line: Tensor) -> Tensor:  # (rows, tokens, heads, head size)
            return line[0].transpose(0, 1).unflatten(0, at.shape)

        (rows, tokens), seen = at.shape, []
        for store, line in zip(self.layers[module], new, strict=True):
            store[torch.arange(rows, device=at.device)[:, None], :, at] = by_row(line)
            seen.append(store[:rows, :, : visible.shape[-1]])
        # The heads that share a key stand as several queries of it, so that no key is copied.
        sharing = query.shape[1] // seen[0].shape[1]
        queries = by_row(query).transpose(1, 2).reshape(rows, -1, sharing * tokens, query.shape[3])
        output = F.scaled_dot_product_attention(
            queries, seen[0], seen[1], visible.repeat(1, 1, sharing, 1), scale=more.get("scaling")
        )
        heads = output.reshape(rows, -1, tokens, output.shape[3])
        return heads.transpose(1, 2).flatten(0, 1)[None]
