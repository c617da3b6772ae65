"""A model with its tokenizer, asked about rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from llm_unlearn.data.tokens import Encoder, Example
from llm_unlearn.metrics.memorization import min_k, rouge, standardised
from llm_unlearn.model.forward import Model, Prediction, my_batches, per_token, predict
from llm_unlearn.model.generation import generate
from llm_unlearn.runtime import processes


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
    def hits(self) -> Tensor:
        """Whether each guess is right, but for the end-of-turn token."""
        return (self.guesses == torch.tensor(self.example.labels))[:-1]

    @property
    def opening(self) -> list[int]:
        """How greedy decoding must begin the last answer: the guesses, up to the first miss."""
        labels = self.example.last_turn.labels
        guesses = self.guesses[-len(labels) :].long().tolist()
        misses = (n for n, label in enumerate(labels) if guesses[n] != label)
        return guesses[: next(misses, len(labels)) + 1]


@dataclass(frozen=True)
class Examiner:
    model: Model
    encoder: Encoder
    max_new_tokens: int

    def read(self, examples: Sequence[Example]) -> list[Reading]:
        def figures(prediction: Prediction) -> Tensor:
            guesses = prediction.output.max(-1).indices
            return torch.stack([prediction.logp.double(), guesses.double()], dim=1)

        rows = per_token(self.model, examples, figures, 2, "answers")
        parts = rows.split([len(example.labels) for example in examples])
        return [Reading(example, *part.T) for example, part in zip(examples, parts, strict=True)]

    def recite(self, readings: Sequence[Reading]) -> list[dict[str, Any]]:
        """What the model says after each prompt, and its ROUGE against the last answer.

        Decoding starts after a reading's opening, so an answer known by heart needs none.
        """
        stops = list({self.encoder.end, self.encoder.tokenizer.eos_token_id} - {None})
        turns = [reading.example.last_turn for reading in readings]
        openings, left = [], []
        for reading in readings:
            known = reading.opening[: self.max_new_tokens]
            end = next((n for n, token in enumerate(known) if token in stops), None)
            openings.append(known[:end])
            left.append(self.max_new_tokens - len(known) if end is None else 0)
        prompts = [(*turn.prompt, *known) for turn, known in zip(turns, openings, strict=True)]
        rests = generate(self.model, prompts, stops, left, "generation")
        records = []
        for turn, known, rest in zip(turns, openings, rests, strict=True):
            texts = map(self._decode, (turn.prompt, turn.labels[:-1], known + rest))
            record = dict(zip(("input", "ground_truth", "generation"), texts, strict=True))
            records.append(rouge(record["ground_truth"], record["generation"]) | record)
        return records

    @torch.enable_grad()
    def probe(self, examples: Sequence[Example]) -> tuple[list[float], list[float]]:
        """Each row's Min-K%++, and the mean over all weight tensors of its gradient's norm."""
        named = self.model.network.named_parameters()
        weights = [weight.requires_grad_() for name, weight in named if ".lora_" not in name]
        scores = torch.zeros(2, len(examples), device=self.model.device)
        for (row,), batch in my_batches(self.model, examples, "gradients", most_rows=1):
            prediction = predict(self.model, batch)
            logits, logp = prediction.logits[:-1], prediction.logp[:-1]
            scores[0, row] = min_k(standardised(logits.detach(), logp.detach()))
            parts = torch.autograd.grad(-logp.mean(), weights, allow_unused=True)
            scores[1, row] = torch.stack([g.float().norm() for g in parts if g is not None]).mean()
        min_k_plus_plus, norms = processes.add_up(scores).tolist()
        return min_k_plus_plus, norms

    def _decode(self, ids: Sequence[int]) -> str:
        return self.encoder.tokenizer.decode(list(ids), skip_special_tokens=True).strip()
