"""One step's gradient: the rows of its terms through the model, and each term's loss."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from statistics import fmean

import torch
from torch import Tensor

from llm_unlearn.data.batches import Batch, collate
from llm_unlearn.data.tokens import Example
from llm_unlearn.errors import InputError
from llm_unlearn.methods.loss_batch import LossBatch, TeacherTargets
from llm_unlearn.model.cuda_graphs import Graphs
from llm_unlearn.model.forward import Model, Prediction, local_batches, predict
from llm_unlearn.model.trainable import Trainable
from llm_unlearn.runtime import distributed
from llm_unlearn.training.phases import Figures, History, Term

FIGURES = ("loss", "nll", "shortfall", "damage")


@torch.enable_grad()
def backward(
    model: Model,
    weights: Trainable,
    terms: Sequence[Term],
    history: History,
    reference: Callable[[], Model],
    layer: int | None = None,
    graphs: Graphs | None = None,
) -> Figures:
    """Leave the gradient of the step after `history`, over all processes, in the parameters.

    The rows of all terms share micro-batches, unless the model is sharded: a loss may make further
    passes, which all processes must then make at once.

    Args:
        layer: The decoder layer whose output a loss reads, if any does.

    Returns:
        Each term's mean `FIGURES`, under names such as `forget_nll`.
    """
    step = len(history)
    by_term = [[(which, row) for row in term.batches[step]] for which, term in enumerate(terms)]
    totals = weights.like.new_zeros(len(terms), len(FIGURES))
    weights.optimizer.zero_grad(set_to_none=False)

    def add_micro_batch(members: list[tuple[int, int]], batch: Batch, counts: bool) -> None:
        with graphs.replaying(batch) if graphs and layer is None else nullcontext():
            prediction, losses = predict(model, batch, layer), []
        for which, term in enumerate(terms):
            if places := [at for at, member in enumerate(members) if member[0] == which]:
                rows = [members[at][1] for at in places]
                mean_tokens = fmean(len(term.examples[row].labels) for row in term.batches[step])
                part = _select(prediction, places, mean_tokens)
                part = _with_term_data(part, term, rows, step, model, reference, layer)
                shares = _figures(term, part).sum(dim=1) * (counts / len(term.batches[step]))
                totals[which] += shares.detach()
                losses.append(term.weight(history) * shares[0])
        del prediction, part  # so that the backward pass frees the logits, the largest tensor
        torch.stack(losses).sum().backward()

    for group in by_term if model.is_sharded else [list(chain(*by_term))]:
        for places, batch in local_batches(model, [terms[w].examples[r] for w, r in group]):
            add_micro_batch([group[at] for at in places or [0]], batch, counts=bool(places))
    weights.all_reduce_gradients()
    return {
        f"{term.name}_{kind}": value
        for term, values in zip(terms, distributed.all_reduce(totals).tolist(), strict=True)
        for kind, value in zip(FIGURES, values, strict=True)
        if kind in _known_figures(term)
    }


def _select(prediction: Prediction, places: list[int], mean_tokens: float) -> LossBatch:
    """The prediction's rows at `places`, as if they had no goal and training had not begun."""
    batch, device = prediction.batch, prediction.logp.device
    spans = [batch.spans[place] for place in places]
    pairs = [(at, row) for row, span in enumerate(spans) for at in span]
    own, owners = torch.tensor(pairs).to(device, non_blocking=True).T

    def part(whole: Tensor) -> Tensor:
        return whole if len(own) == len(whole) else whole[own]

    nll = prediction.nll.detach()[places]
    selected = LossBatch(
        part(prediction.logp),
        part(batch.labels),
        owners,
        mean_tokens,
        start_nll=nll,
        goal=torch.full_like(nll, torch.inf),
        logits=cache(lambda: part(prediction.logits)),
    )
    hidden = prediction.hidden
    return selected if hidden is None else replace(selected, hidden=partial(part, hidden))


def _with_term_data(
    batch: LossBatch,
    term: Term,
    rows: list[int],
    step: int,
    model: Model,
    reference: Callable[[], Model],
    layer: int | None,
) -> LossBatch:
    """Add what `term` knows of its `rows`, and the means to run other models and answers."""

    def of_rows(values: Tensor | None, otherwise: Tensor) -> Tensor:
        return otherwise if values is None else values[rows].to(otherwise, non_blocking=True)

    def teacher() -> TeacherTargets:
        parts = zip(*(term.teacher[row] for row in rows), strict=True)
        return TeacherTargets(*(torch.cat(part).to(model.device) for part in parts))

    def alternative() -> LossBatch:
        choices = [term.alternatives[row] for row in rows]
        turns = [sum(row in drawn for drawn in term.batches[:step]) + row for row in rows]
        others = [many[turn % len(many)] for many, turn in zip(choices, turns, strict=True)]
        return replace(_run(model, others, layer), reference=partial(frozen, others))

    frozen = torch.no_grad()(lambda examples: _run(reference(), examples, layer))
    return replace(
        batch,
        start_nll=of_rows(term.start_nll, batch.start_nll),
        goal=of_rows(term.goal, batch.goal),
        reference=partial(frozen, [term.examples[row] for row in rows]),
        teacher=teacher if term.teacher else batch.teacher,
        alternative=alternative if term.alternatives else batch.alternative,
    )


def _run(model: Model, examples: list[Example], layer: int | None) -> LossBatch:
    batch = collate(examples, model.layout_for(examples), model.device)
    places = list(range(len(examples)))
    return _select(predict(model, batch, layer), places, len(batch.labels) / len(examples))


def _figures(term: Term, batch: LossBatch) -> Tensor:
    """(FIGURES, rows). The shortfall is the share of a row's way to its goal that is left."""
    loss, nll = term.loss(batch), batch.nll.detach()
    if not (isinstance(loss, Tensor) and loss.shape == nll.shape and loss.requires_grad):
        raise InputError(
            f"The {term.name} loss must return a tensor with one value a row and a gradient, "
            "as batch.nll is. Do not average or detach it."
        )
    way = batch.goal - batch.start_nll
    shortfall = torch.where(way > 0, ((batch.goal - nll) / way).clamp(0, 1), 0)
    damage = (nll - batch.start_nll).clamp(min=0)
    gated = torch.where(nll < batch.goal, loss, loss.detach())
    return torch.stack([gated, nll, shortfall, damage])


def _known_figures(term: Term) -> set[str]:
    needs = {"shortfall": term.goal, "damage": term.start_nll}
    return {kind for kind in FIGURES if needs.get(kind, ...) is not None}
