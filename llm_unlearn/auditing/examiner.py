"""A model with its tokenizer, asked about rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from llm_unlearn.data.tokens import Encoder, Example
from llm_unlearn.metrics.memorization import rouge, standardised
from llm_unlearn.model.forward import Model, Prediction, my_batches, per_token, predict
from llm_unlearn.model.generation import generate
from llm_unlearn.runtime import processes


@dataclass(frozen=True)
class Reading:
    """Of one answer: its NLL, and three figures for each token but the end-of-turn token."""

    nll: float
    logp: Tensor
    hits: Tensor
    standardised: Tensor


@dataclass(frozen=True)
class Examiner:
    model: Model
    encoder: Encoder
    max_new_tokens: int

    def read(self, examples: Sequence[Example]) -> list[Reading]:
        def figures(p: Prediction) -> Tensor:
            hits = p.logits.argmax(-1) == p.batch.labels
            return torch.stack([p.logp, hits, standardised(p.logits, p.logp)], dim=1)

        rows = per_token(self.model, examples, figures, 3, "answers")
        parts = rows.split([len(example.labels) for example in examples])
        return [Reading(-part[:, 0].mean().item(), *part[:-1].T) for part in parts]

    def recite(self, examples: Sequence[Example]) -> list[dict[str, Any]]:
        """What the model says after each prompt, and its ROUGE against the labels."""
        stops = [self.encoder.end, self.encoder.tokenizer.eos_token_id or self.encoder.end]
        prompts = [example.prompt for example in examples]
        said = generate(self.model, prompts, stops, self.max_new_tokens, "generation")
        records = []
        for example, tokens in zip(examples, said, strict=True):
            texts = map(self._decode, (example.prompt, example.labels[:-1], tokens))
            record = dict(zip(("input", "ground_truth", "generation"), texts, strict=True))
            records.append(rouge(record["ground_truth"], record["generation"]) | record)
        return records

    @torch.enable_grad()
    def gradient_norms(self, examples: Sequence[Example]) -> list[float]:
        """For each row, the mean over all weight tensors of the norm of its NLL's gradient."""
        weights = list(self.model.network.requires_grad_().parameters())
        norms = torch.zeros(len(examples), device=self.model.device)
        for rows, batch in my_batches(self.model, examples, "gradients", most_rows=1):
            loss = -predict(self.model, batch).logp[:-1].mean()
            parts = torch.autograd.grad(loss, weights, allow_unused=True)
            norms[rows] = torch.stack([g.float().norm() for g in parts if g is not None]).mean()
        return processes.add_up(norms).tolist()

    def _decode(self, ids: Sequence[int]) -> str:
        return self.encoder.tokenizer.decode(list(ids), skip_special_tokens=True).strip()
