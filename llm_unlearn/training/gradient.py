"""One step's gradient: the rows of its terms through the model, and each term's loss."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from statistics import fmean

import torch
from torch import Tensor

from llm_unlearn.data.batches import collate
from llm_unlearn.data.tokens import Example
from llm_unlearn.methods.answers import Answers, Unseen
from llm_unlearn.model.adapter import Adapter
from llm_unlearn.model.forward import Model, Prediction, my_batches, predict
from llm_unlearn.runtime import processes
from llm_unlearn.training.objectives import History, Term

FIGURES = ("loss", "nll", "shortfall", "damage")


@dataclass(frozen=True)
class Learner:
    """A model in training.

    Attributes:
        start: The adapter's weights before the first step.
        layer: The decoder layer whose output a loss reads.
    """

    model: Model
    adapter: Adapter
    start: Tensor
    layer: int | None = None

    @torch.enable_grad()
    def accumulate(self, terms: Sequence[Term], history: History) -> dict[str, float]:
        """Leave the next step's gradient, over all processes, in `adapter.gradient`.

        The rows of all terms share micro-batches. Returns each term's mean `FIGURES`.
        """
        step, weights = len(history), [term.weight(history) for term in terms]
        draws = [(which, row) for which, term in enumerate(terms) for row in term.batches[step]]
        totals = self.adapter.weights.new_zeros(len(terms), len(FIGURES))
        self.adapter.gradient.zero_()
        for members, batch in my_batches(self.model, [terms[w].examples[r] for w, r in draws]):
            prediction, losses = predict(self.model, batch, self.layer), []
            for which, term in enumerate(terms):
                if places := [at for at, member in enumerate(members) if draws[member][0] == which]:
                    rows = [draws[members[at]][1] for at in places]
                    figures = _figures(term, self._answers(prediction, places, term, rows, step))
                    shares = figures.sum(dim=1) / len(term.batches[step])
                    totals[which] += shares.detach()
                    losses.append(weights[which] * shares[0])
            del prediction  # so that the backward pass frees the logits, the largest tensor
            torch.stack(losses).sum().backward()
        processes.add_up(self.adapter.gradient)
        return {
            f"{term.name}_{kind}": value
            for term, values in zip(terms, processes.add_up(totals).tolist(), strict=True)
            for kind, value in zip(FIGURES, values, strict=True)
            if kind in _known(term)
        }

    def _answers(
        self, prediction: Prediction, places: list[int], term: Term, rows: list[int], step: int
    ) -> Answers:
        """What `term`'s loss sees of its `rows`, which lie at `places` in the prediction."""
        mean_tokens = fmean(len(term.examples[row].labels) for row in term.batches[step])
        answers = _view(prediction, places, mean_tokens)

        def of_rows(values: Tensor | None, otherwise: Tensor) -> Tensor:
            return otherwise if values is None else values[rows].to(otherwise, non_blocking=True)

        def unseen() -> Unseen:
            parts = zip(*(term.unseen[row] for row in rows), strict=True)
            return Unseen(*(torch.cat(part).to(self.model.device) for part in parts))

        def alternative() -> Answers:
            choices = [term.alternatives[row] for row in rows]
            turns = [sum(row in batch for batch in term.batches[:step]) + row for row in rows]
            others = [many[turn % len(many)] for many, turn in zip(choices, turns, strict=True)]
            return replace(self._now(others), start=partial(self._at_start, others))

        return replace(
            answers,
            start_nll=of_rows(term.start_nll, answers.start_nll),
            goal=of_rows(term.goal, answers.goal),
            unseen=unseen,
            start=partial(self._at_start, [term.examples[row] for row in rows]),
            alternative=alternative,
        )

    def _now(self, examples: list[Example]) -> Answers:
        batch = collate(examples, self.model.layout_for(examples), self.model.device)
        prediction = predict(self.model, batch, self.layer)
        return _view(prediction, list(range(len(examples))), len(batch.labels) / len(examples))

    @torch.no_grad()
    def _at_start(self, examples: list[Example]) -> Answers:
        with self.adapter.restored():
            self.adapter.weights.copy_(self.start)
            return self._now(examples)


def _view(prediction: Prediction, places: list[int], mean_tokens: float) -> Answers:
    """The rows at `places`, as if they had no goal and training had not begun."""
    batch, device = prediction.batch, prediction.logp.device
    spans = [batch.spans[place] for place in places]
    pairs = [(at, row) for row, span in enumerate(spans) for at in span]
    own, owners = torch.tensor(pairs).to(device, non_blocking=True).T

    def part(whole: Tensor | None) -> Tensor:
        assert whole is not None
        return whole if len(own) == len(whole) else whole[own]

    nll = prediction.nll.detach()[places]
    return Answers(
        part(prediction.logp),
        part(batch.labels),
        owners,
        mean_tokens,
        start_nll=nll,
        goal=torch.full_like(nll, torch.inf),
        logits=cache(lambda: part(prediction.logits)),
        hidden=partial(part, prediction.hidden),
    )


def _figures(term: Term, answers: Answers) -> Tensor:
    """(FIGURES, rows). The shortfall is the share of a row's way to its goal that is left."""
    loss, nll = term.loss(answers), answers.nll.detach()
    way = answers.goal - answers.start_nll
    shortfall = torch.where(way > 0, ((answers.goal - nll) / way).clamp(0, 1), 0)
    damage = (nll - answers.start_nll).clamp(min=0)
    gated = torch.where(nll < answers.goal, loss, loss.detach())
    return torch.stack([gated, nll, shortfall, damage])


def _known(term: Term) -> set[str]:
    needs = {"shortfall": term.goal, "damage": term.start_nll}
    return {kind for kind in FIGURES if needs.get(kind, ...) is not None}
