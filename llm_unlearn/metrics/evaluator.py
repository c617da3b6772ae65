"""Asking one model about examples: their likelihood, and what it replies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from llm_unlearn.data.encoder import Encoder
from llm_unlearn.data.tokens import Example
from llm_unlearn.metrics.memorization import min_k, rouge, standardised
from llm_unlearn.model.drafts import until_first_miss
from llm_unlearn.model.forward import Model, Prediction, local_batches, per_token
from llm_unlearn.model.generation import generate
from llm_unlearn.model.gradients import weight_gradient_norms
from llm_unlearn.runtime import distributed


@dataclass(frozen=True)
class Reading:
    """An example, with each label's log-probability and the model's own first guess there."""

    example: Example
    logp: Tensor
    guesses: Tensor

    @property
    def nll(self) -> float:
        return -self.logp.mean().item()

    @property
    def correct(self) -> Tensor:
        """(labels,) whether each guess is the label."""
        return self.guesses == torch.tensor(self.example.labels)

    @property
    def hits(self) -> Tensor:
        """`correct`, without the end-of-turn token."""
        return self.correct[:-1]

    @property
    def opening(self) -> list[int]:
        """How greedy decoding must begin the last answer: the guesses, up to the first miss."""
        labels = self.example.last_turn.labels
        return until_first_miss(self.guesses[-len(labels) :].long().tolist(), labels)


@dataclass(frozen=True)
class Evaluator:
    """A model with its tokenizer. Results are remembered, so the weights must not change."""

    model: Model
    encoder: Encoder
    max_new_tokens: int
    _known: dict[tuple[str, Example], Any] = field(default_factory=dict, init=False)

    def read(self, examples: Sequence[Example]) -> list[Reading]:
        def figures(prediction: Prediction) -> Tensor:
            guesses = prediction.output.max(-1).indices
            return torch.stack([prediction.logp.double(), guesses.double()], dim=1)

        def compute(new: list[Example]) -> list[Reading]:
            parts = self._per_token(new, figures, 2, "answers")
            return [Reading(example, *part.T) for example, part in zip(new, parts, strict=True)]

        return self._remembered("read", examples, compute)

    def reply(self, examples: Sequence[Example]) -> list[list[int]]:
        """The tokens of the model's greedy reply in the place of each example's last answer."""
        return self._remembered("reply", examples, self._decode_greedily)

    def sample(self, prompts: Sequence[Sequence[int]], most: list[int], seed: int) -> list[str]:
        """A reply of up to `most` tokens to each prompt, sampled at temperature 1."""
        most = [min(tokens, self.max_new_tokens) for tokens in most]
        replies = generate(self.model, prompts, self._stops, most, "sampling", seed)
        return list(map(self.decode, replies))

    def recite(self, examples: Sequence[Example]) -> list[dict[str, Any]]:
        """Each example's prompt, last answer and greedy reply, and the reply's ROUGE."""
        records = []
        for example, reply in zip(examples, self.reply(examples), strict=True):
            turn = example.last_turn
            texts = map(self.decode, (turn.prompt, turn.labels[:-1], reply))
            record = dict(zip(("input", "ground_truth", "generation"), texts, strict=True))
            records.append(rouge(record["ground_truth"], record["generation"]) | record)
        return records

    def min_k_plus_plus(self, examples: Sequence[Example]) -> list[float]:
        def figures(prediction: Prediction) -> Tensor:
            chunks = zip(prediction.output.split(16), prediction.logp.split(16), strict=True)
            return torch.cat([standardised(z.to(logp), logp) for z, logp in chunks])[:, None]

        def compute(new: list[Example]) -> list[float]:
            return [min_k(part[:-1, 0]) for part in self._per_token(new, figures, 1, "Min-K%++")]

        return self._remembered("min_k_plus_plus", examples, compute)

    def gradient_norms(self, examples: Sequence[Example]) -> list[float]:
        """For each example, the mean over all weight tensors of its gradient's norm."""
        means = torch.zeros(len(examples), device=self.model.device)
        for rows, batch in local_batches(self.model, examples, "gradients", most_rows=1):
            means[rows] = weight_gradient_norms(
                self.model, batch, lambda p: -p.logp[:-1].mean()
            ).mean()
        return distributed.all_reduce(means).tolist()

    def decode(self, ids: Sequence[int]) -> str:
        return self.encoder.tokenizer.decode(list(ids), skip_special_tokens=True).strip()

    @property
    def _stops(self) -> list[int]:
        return list({self.encoder.end, self.encoder.tokenizer.eos_token_id} - {None})

    def _decode_greedily(self, examples: list[Example]) -> list[list[int]]:
        """Decoding starts after a reading's opening, so an answer known by heart needs none."""
        stops, openings, left = self._stops, [], []
        for reading in self.read(examples):
            known = reading.opening[: self.max_new_tokens]
            end = next((n for n, token in enumerate(known) if token in stops), None)
            openings.append(known[:end])
            left.append(self.max_new_tokens - len(known) if end is None else 0)
        prompts = [
            (*e.last_turn.prompt, *known) for e, known in zip(examples, openings, strict=True)
        ]
        rests = generate(self.model, prompts, stops, left, "generation")
        return [known + rest for known, rest in zip(openings, rests, strict=True)]

    def _per_token(
        self, examples: list[Example], figures: Callable, width: int, label: str
    ) -> Sequence[Tensor]:
        table = per_token(self.model, examples, figures, width, label)
        return table.split([len(example.labels) for example in examples])

    def _remembered[T](
        self, kind: str, examples: Sequence[Example], compute: Callable[[list[Example]], list[T]]
    ) -> list[T]:
        if new := [e for e in dict.fromkeys(examples) if (kind, e) not in self._known]:
            self._known.update(zip(((kind, e) for e in new), compute(new), strict=True))
        return [self._known[kind, example] for example in examples]
