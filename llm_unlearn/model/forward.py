"""The one forward pass. Training, scoring, measuring and the audit all go through `predict`."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from llm_unlearn.data.batches import Batch, Layout, collate, micro_batches, shard
from llm_unlearn.data.tokens import Example
from llm_unlearn.errors import NumericalError
from llm_unlearn.model.attention import within_rows
from llm_unlearn.model.precision import upcast, upcast_dtype
from llm_unlearn.model.sharding import is_sharded
from llm_unlearn.runtime import distributed
from llm_unlearn.runtime.progress import progress, warn_once

CHUNK = {"cpu": 16, "cuda": 1024}  # labels whose logits are in float32 at a time


@dataclass
class Model:
    """A causal language model, and how it may be run.

    Attributes:
        network: The transformers or peft model, with dropout off.
        batch_tokens: Tokens in one micro-batch.
        packs_up_to: Rows of at most this many tokens may be packed; 0 if the model forbids it.
        weights: Tensors to use in place of the network's parameters of the same names. This is
            how a reference model shares the frozen weights of the model in training.
        mixed_precision: Whether float32 weights other than LoRA's are multiplied in bfloat16.
        uses_graphs: Whether training may replay CUDA graphs.
    """

    network: Any
    batch_tokens: int
    packs_up_to: int = 0
    weights: dict[str, Tensor] | None = None
    mixed_precision: bool = False
    uses_graphs: bool = False

    def __call__(self, **inputs: Any) -> Any:
        with self.autocast():
            if self.weights is None:
                return self.network(**inputs)
            return torch.func.functional_call(self.network, self.weights, kwargs=inputs)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.mixed_precision, False)

    @property
    def device(self) -> torch.device:
        return self.network.device

    @property
    def is_sharded(self) -> bool:
        return is_sharded(self.network)

    @property
    def dtype(self) -> torch.dtype:
        """The precision of the layers' products."""
        return torch.bfloat16 if self.mixed_precision else self.network.dtype

    def layout_for(self, examples: Sequence[Example], share: bool = True) -> Layout:
        if any(len(example.ids) > self.packs_up_to for example in examples):
            if self.packs_up_to:
                warn_once(
                    f"Rows longer than the model's window of {self.packs_up_to} tokens cannot "
                    "be packed. They are padded, which is slower."
                )
            return Layout.PADDED
        return Layout.SHARED if share else Layout.PACKED


def context_of(config: Any) -> int | None:
    """The most tokens in a row, if the model has such a limit."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)


@dataclass(frozen=True)
class Prediction:
    """The model's output on the scored tokens of a batch, in at least float32.

    Attributes:
        output: (labels, vocabulary) the `logits`, still in the model's precision.
        logp: (labels,) the log-probability of each label.
        hidden: (labels, size) one layer's output, if it was asked for.
    """

    batch: Batch
    output: Tensor
    logp: Tensor
    hidden: Tensor | None = None

    @cached_property
    def logits(self) -> Tensor:
        return upcast(self.output)

    def row_sums(self, per_label: Tensor) -> Tensor:
        rows = len(self.batch.slots)
        return per_label.new_zeros(rows).index_add(0, self.batch.owners, per_label)

    @property
    def tokens(self) -> Tensor:
        """(rows,) the number of scored tokens."""
        return self.row_sums(torch.ones_like(self.logp))

    @property
    def nll(self) -> Tensor:
        """(rows,) the mean NLL of the scored tokens, in nats."""
        return -self.row_sums(self.logp) / self.tokens


class LabelLogp(torch.autograd.Function):
    """log_softmax(logits) at the labels, with no float32 copy of the whole and no one-hot."""

    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor) -> Tensor:
        context.save_for_backward(logits, labels)
        logp = logits.new_empty(labels.shape, dtype=upcast_dtype(logits.dtype))
        for part, at, out in _in_chunks(torch.log_softmax, logits, labels, logp):
            torch.gather(part, 1, at, out=out)
        return logp

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None]:
        logits, labels = context.saved_tensors
        gradient = torch.empty_like(logits)
        for part, at, by, out in _in_chunks(torch.softmax, logits, labels, upstream, gradient):
            out.copy_(part.mul_(-by).scatter_add_(1, at, by))
        return gradient, None


def _in_chunks(softmax: Callable, logits: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """`softmax` of a few lines at a time. They reuse one buffer: new ones fragment the heap."""
    size = CHUNK[logits.device.type]
    before, after = logits.new_empty(2, *logits[:size].shape, dtype=upcast_dtype(logits.dtype))
    for part, *rest in zip(*(tensor.split(size) for tensor in (logits, *others)), strict=True):
        yield softmax(before[: len(part)].copy_(part), -1, out=after[: len(part)]), *rest


def predict(model: Model, batch: Batch, layer: int | None = None) -> Prediction:
    """With `layer`, also the output of the decoder layer with that index."""
    options = {"output_hidden_states": layer is not None}
    if batch.layout is Layout.PADDED:
        output = model(
            input_ids=batch.ids, attention_mask=batch.present, use_cache=False, **options
        )
        own = output.logits[:, -batch.ids.shape[1] :]  # after any soft prompt
        logits = own.flatten(0, 1)[batch.predictors]
    else:
        by_row = partial(within_rows, batch)
        output = run_line(model, batch.ids, batch.positions, by_row, batch.predictors, **options)
        logits = output.logits.squeeze(0)
    logp = LabelLogp.apply(logits, batch.labels[:, None])[:, 0]
    if layer is None:
        return Prediction(batch, logits, logp)
    hidden = output.hidden_states[layer + 1].flatten(0, 1)[batch.predictors]
    return Prediction(batch, logits, logp, upcast(hidden))


def run_line(
    model: Model, ids: Tensor, positions: Tensor, by_row: Callable, keep: Tensor | int, **more: Any
) -> Any:
    """Run (1, slots) tokens with `by_row` as the attention, and the head on the slots in `keep`."""
    return model(
        input_ids=ids,
        position_ids=positions,
        attention_mask=torch.ones_like(ids),  # or transformers builds a square one
        by_row=by_row,
        logits_to_keep=keep,
        use_cache=False,
        **more,
    )


def local_batches(
    model: Model,
    examples: Sequence[Example],
    label: str = "",
    share: bool = True,
    most_rows: int = sys.maxsize,
    every_row: bool = False,
) -> Iterator[tuple[list[int], Batch]]:
    """This process's micro-batches, each with the positions of its rows in `examples`.

    With a sharded model, all processes get equally many. A filler has no positions and holds the
    first example: it must be run as any other, and its result dropped.

    Args:
        label: Shows a progress bar.
        share: Whether rows may share a prefix, which adds up their gradients there. If not, a
            batch is half the size, to leave room for what is gathered from each row's.
        every_row: Whether every process gets all of the rows, and not its share.
    """
    layout = model.layout_for(examples, share)
    me, parts = (0, 1) if every_row else (distributed.rank(), distributed.world_size())
    tokens = model.batch_tokens if share else model.batch_tokens // 2

    def runs_of(part: int) -> list[list[int]]:
        rows = shard(examples, layout, part, parts)
        return list(micro_batches(examples, rows, layout, tokens, most_rows))

    runs = runs_of(me)
    if model.is_sharded:
        runs += [[]] * (max(len(runs_of(part)) for part in range(parts)) - len(runs))
    with progress(label, sum(map(len, runs)), "row") as bar:
        for rows in runs:
            yield rows, collate([examples[row] for row in rows or [0]], layout, model.device)
            bar.update(len(rows))


@dataclass(frozen=True)
class TokenScores:
    """The log-probabilities of the scored tokens of many rows.

    Attributes:
        logp: (labels,) the log-probability of each scored token, row after row.
        tokens: (rows,) how many each row has.
    """

    logp: Tensor
    tokens: Tensor

    def row_means(self, per_label: Tensor) -> Tensor:
        return torch.segment_reduce(per_label.double(), "mean", lengths=self.tokens)

    @property
    def nll(self) -> Tensor:
        return -self.row_means(self.logp)


@torch.no_grad()
def per_token(
    model: Model,
    examples: Sequence[Example],
    figures: Callable[[Prediction], Tensor],
    width: int,
    label: str = "",
) -> Tensor:
    """(labels, width) `figures` of all `examples`, row after row, on every process's CPU."""
    starts = [0, *accumulate(len(example.labels) for example in examples)]
    found = torch.zeros(starts[-1], width, dtype=torch.float64, device=model.device)
    for rows, batch in local_batches(model, examples, label):
        places = [at for row in rows for at in range(starts[row], starts[row + 1])]
        found[places] = figures(predict(model, batch))[: len(places)].double()
    if not distributed.all_reduce(found).isfinite().all():
        raise NumericalError(
            "The model gave a non-finite NLL. Check its weights, or set model.dtype=float32."
        )
    return found.cpu()


def score_tokens(model: Model, examples: Sequence[Example], label: str = "") -> TokenScores:
    logp = per_token(model, examples, lambda prediction: prediction.logp[:, None], 1, label)
    return TokenScores(logp[:, 0], torch.tensor([len(example.labels) for example in examples]))


def row_nll(model: Model, examples: Sequence[Example], label: str = "") -> Tensor:
    """(rows,) each example's mean NLL."""
    return score_tokens(model, examples, label).nll
